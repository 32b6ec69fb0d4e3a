"""Keeping compiled code from running while there are hooks, which it would skip in silence."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_LOCK, _STANCE = threading.RLock(), ExitStack()  # reentrant: collecting a hooked model leaves `uncompiled`
_users: set[object] = set()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Inside, what `torch.compile` made runs as plain Python. That is one setting for the whole process."""
    user = object()
    try:
        with _LOCK:
            if not _users:
                _STANCE.enter_context(torch.compiler.set_stance("force_eager"))
            _users.add(user)
        yield
    finally:
        with _LOCK:
            _users.discard(user)
            if not _users:
                _STANCE.close()
