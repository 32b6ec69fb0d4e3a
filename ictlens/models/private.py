"""Every use of a private API of torch, transformers or accelerate. tests/models/test_private.py fails if one moves."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import cached_file


def attention_implementation(config: Any) -> str:
    """`sdpa`, `eager`, or the name of another attention function."""
    return str(config._attn_implementation)


class ReroutedConfig:
    """One layer's view of the shared config, which names another attention function in place of the model's."""

    def __init__(self, config: Any, implementation: str) -> None:
        self.original, self._attn_implementation = config, implementation

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)


def execution_device(module: nn.Module) -> torch.device | None:
    """Where accelerate moves a module's inputs, if it does."""
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):  # `cpu_offload` chains two
        if (device := getattr(each, "execution_device", None)) is not None:
            return torch.device(device)
    return None


def torch_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """The forward and backward hook functions that a call of this module runs, torch's global ones included."""
    everywhere = nn.modules.module
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        everywhere._global_forward_pre_hooks,
        everywhere._global_forward_hooks,
    ):
        if hooks:
            yield from tuple(hooks.values())


def in_backward_pass() -> bool:
    """Whether autograd is running, as it is when gradient checkpointing computes a layer again."""
    return torch._C._current_graph_task_id() != -1


def uncompiled_module(module: Any) -> Any:
    """The module that `torch.compile` was given, or this one if it is not such a wrapper."""
    return getattr(module, "_orig_mod", module)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` by oneDNN, for float32 on a CPU. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def optional_hub_file(name: str, file: str, **hub: Any) -> str | None:
    """The path of a checkpoint's file, fetched if need be; None if the checkpoint has no such file."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def keep_on_one_device(model_class: Any, *module_classes: str) -> None:
    """Tell `device_map="auto"` not to split these modules of a model class between devices."""
    model_class._no_split_modules = list(module_classes)
