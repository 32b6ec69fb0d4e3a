"""The explorer's state and its messages, for a notebook and for the server alike.

A change is taken in at once, on the thread that brings it. The model runs on another, and the newest request wins.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from ictlens.core.errors import InputError
from ictlens.viz.explorer.controls import Controls, as_json
from ictlens.viz.explorer.parts import Part, Reading, Superseded, explained
from ictlens.viz.explorer.subject import Subject
from ictlens.viz.explorer.uploads import Uploads
from ictlens.viz.explorer.view import View

_TYPING_PAUSE = 0.3  # seconds

type Listener = Callable[[dict[str, Any]], None]


class Session:
    """The controls, and the parts of the view that belong to them. Nothing slow is done until somebody looks."""

    def __init__(self, subject: Subject, start: Mapping[str, Any]) -> None:
        self.subject, self._view, self._uploads = subject, View(subject), Uploads()
        given = {name: value for name, value in start.items() if value is not None}
        self.controls = replace(Controls(), **self._checked(subject.defaults() | given))
        self.listeners: list[Listener] = []
        """Each gets every message for the pages, in order, and must not block."""
        self._lock, self._worker = threading.Condition(), ThreadPoolExecutor(1, "ictlens-explorer")
        self._parts: dict[str, Part] = {}
        self._watched = self._running = self._closed = False
        self._quiet_until = 0.0
        self.change({})

    def _checked(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.subject.limits.checked(name, value) for name, value in changes.items()}

    def change(self, changes: Mapping[str, Any], *, typing: bool = False, **news: Any) -> None:
        """Set some controls, drop what no longer belongs to them, and try again from any part that had failed.

        `news` goes to the pages in the same message. While somebody is `typing`, the model waits for a pause.
        """
        changes = self._checked(changes)
        with self._lock:
            if changes.get("photo", self.controls.photo) != self.controls.photo:
                changes.setdefault("box", None)
            self.controls, before = replace(self.controls, **changes), self._parts
            sound = takewhile(lambda name: not (name in before and before[name].error), self._view.names)
            self._parts = {
                name: before[name] for name in sound if name in before and before[name].belongs_to(self.controls)
            }
            for name, step in self._view.quick.items():
                if name not in self._parts:
                    self._parts[name] = Reading(self.controls, self._parts, lambda _: None).run(step)
            self._quiet_until = time.monotonic() + _TYPING_PAUSE * typing
            changed = [name for name in self._view.names if before.get(name) is not self._parts.get(name)]
            self._send(self._view.names if "about" in news else changed, controls=as_json(vars(self.controls)), **news)
            if self._watched:
                self._start()

    def offer(self, method: Any) -> None:
        """Choose a method, which may be any that `evaluate` takes, or a hook list. It stays in the page's list."""
        with self._lock:
            self.change({"method": self.subject.offer(method)}, about=self._view.about())

    def receive(self, message: Mapping[str, Any]) -> None:
        """Take in a page's message. Each gets an answer, by which the page knows that Python is still there."""
        news: dict[str, Any] = {"taken": [message.get("page"), message.get("serial")]}
        with self._lock:
            self._watched = True
            try:
                changes = dict(message.get("change", {}))
                if "upload" in message and (photo := self._uploads.add(message["page"], **message["upload"])):
                    name, news["about"] = self.subject.add_photo(photo), self._view.about()
                    changes |= {"photo": name} if message.get("choose") else {}
                if message.get("hello"):
                    news["about"] = self._view.about()
                if "change" in message or "about" in news:
                    self.change(changes, typing=bool(message.get("typing")), **news)
                else:
                    self._send([], **news)
            except Exception as error:
                self.change({}, refused=explained(error), **news)

    def settled(self) -> Mapping[str, Part]:
        """Every part, once all are done or have failed."""
        with self._lock:
            while self._next():
                if self._closed:
                    raise InputError("this explorer has been closed; call explore again")
                self._start()
                self._lock.wait(0.5)  # with a limit, so that Ctrl-C is heard on Windows too
            return self._parts

    def close(self) -> None:
        """End the model's work."""
        with self._lock:
            self._closed = True
            self._lock.notify_all()
        self._worker.shutdown(wait=False)

    def _send(self, names: Iterable[str], **news: Any) -> None:
        parts = {name: self._parts[name].as_json() if name in self._parts else None for name in names}
        for listener in list(self.listeners):
            try:
                listener({"parts": parts, **news})
            except Exception:  # a page that cannot be reached must not end the work for others
                logging.getLogger(__name__).exception("the explorer could not send a message to a page")

    def _next(self) -> str | None:
        """The first slow part that is still to be made."""
        unmade = (name for name in self._view.slow if name not in self._parts or self._parts[name].state == "working")
        return next(unmade, None)

    def _start(self) -> None:
        self._lock.notify_all()
        if not (self._running or self._closed):
            self._running = True
            self._worker.submit(Context().run, self._work)  # so that no `with model.hooks(...)` reaches in

    def _work(self) -> None:
        while True:
            with self._lock:
                while not self._closed and (pause := self._quiet_until - time.monotonic()) > 0:
                    self._lock.wait(pause)
                if self._closed or (name := self._next()) is None:
                    self._running = False
                    self._lock.notify_all()
                    return
                reading = Reading(self.controls, dict(self._parts), partial(self._report, name))
            with suppress(Superseded):
                self._report(name, reading.run(self._view.slow[name]))

    def _report(self, name: str, part: Part) -> None:
        """Keep and show a part, unless the controls have moved on or an earlier part has to be made first."""
        with self._lock:
            if self._closed or name != self._next() or not part.belongs_to(self.controls):
                raise Superseded
            if part.state != "working" or part.made.value is not None:
                self._parts = self._parts | {name: part}
                self._send([name])
