"""Image features, kept so that a photo goes through the vision tower once."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

from ictlens.core.devices import autocasting
from ictlens.core.hashing import tensor_hashes
from ictlens.models import kernels
from ictlens.models.families import Family
from ictlens.models.identity import active_adapters, patches
from ictlens.models.parts import Parts
from ictlens.models.windows import windows_together

type _Features = list[list[Tensor]]
"""One image's projected tokens, then what Qwen3-VL adds to them after each of its first layers.

Each is a list of the pieces that the tower gave, by which beam search tells the rows of a batch apart.
"""

_SETTINGS = (bool, int, float, str, dict, list)
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


class ImageMemo:
    """The features of the photos used last. Each use hashes the tower's weights, so it is never stale."""

    max_bytes = 256 * 2**20
    """How much it may hold. 0 turns it off."""
    gradients = False
    """Whether to run the tower with gradients, and so every time."""

    def __init__(self, parts: Parts, family: Family, is_hooked: Callable[[], bool]) -> None:
        self._parts, self._family, self._is_hooked = parts, family, is_hooked
        self._kept: OrderedDict[Hashable, _Features] = OrderedDict()
        self._state: object = None
        self._steady, self._described = False, False
        self._forms: dict[str, tuple[Any, bool]] = {}
        """For images and for video: the class of the tower's output, and whether that stacks its features."""

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def nbytes(self) -> int:
        """How much it holds."""
        return sum(map(_nbytes, self._kept.values()))

    def clear(self) -> None:
        """Forget every photo."""
        self._kept.clear()

    def under_hooks(self) -> ImageMemo:
        """An empty memo that serves in spite of vision hooks. Its owner must use it under the same ones each time."""
        other = ImageMemo(self._parts, self._family, lambda: False)
        other.max_bytes = self.max_bytes
        return other

    def encoded(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The model's arguments, with image features in place of the pixels.

        The pixels stay if the tower has to run: for gradients, a hook in or around it, or training mode.
        Features from the engines' fast kernels or batches never serve ordinary runs. Those of a photo that was first
        seen in an ordinary batch carry that batch's rounding, since torch's last bits can depend on a batch's size.
        """
        return self.each_encoded([inputs])[0]

    def each_encoded(self, many: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """`encoded` for several inputs, whose new images go through the tower together."""
        if not self.max_bytes:
            self.clear()
            return list(map(dict, many))
        pixels = [inputs[name] for inputs in many for name in _PIXELS.values() if inputs.get(name) is not None]
        if not pixels or not self._serves(pixels, modules := list(self._tower())):
            return list(map(dict, many))
        if not self._described and (state := self._describe(modules)) != self._state:
            self.clear()
            self._state = state
        self._described = self._steady
        found = [{name: value for name, value in inputs.items() if name not in _PIXELS.values()} for inputs in many]
        for kind, name in _PIXELS.items():
            showing = [at for at, inputs in enumerate(many) if inputs.get(name) is not None]
            for at, output in zip(showing, self._outputs(kind, [many[at] for at in showing]), strict=True):
                found[at].setdefault("mm_encoder_outputs", {})[kind] = output
        return found

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Inside, the tower is hashed only once. The caller holds the model's lock, and runs no code of a user's."""
        self._steady = True
        try:
            yield
        finally:
            self._steady = self._described = False

    def _outputs(self, kind: str, many: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        """What the tower gives for the images of each of the inputs, or for their videos, which are kept together."""
        if not many:
            return
        taken = inspect.signature(getattr(self._parts.core, f"get_{kind}_features")).parameters
        given = [{name: value for name, value in inputs.items() if name in taken} for inputs in many]
        owned = [self._family.each_image(each) if kind == "image" else [each] for each in given]
        images = [image for each in owned for image in each]
        keys, rounded = _keys(images), kernels.IN_USE.get()
        found = {key: self._find(key, rounded or self._steady) for key in keys}
        batches: dict[Hashable, dict[Hashable, dict[str, Any]]] = {}
        for key, image in zip(keys, images, strict=True):
            if not found[key]:
                batches.setdefault(_layout(image), {})[key] = image
        for missing in batches.values():
            encoded = self._encode(kind, _joined([*missing.values()]), len(missing))
            for key, features in zip(missing, encoded, strict=True):
                found[key] = self._kept[key, rounded or len(many) > 1] = features
            held = self.nbytes
            while held > self.max_bytes:
                held -= _nbytes(self._kept.popitem(last=False)[1])
        (output, stacked), in_order = self._forms[kind], iter(keys)
        for each in owned:
            levels = zip(*[found[next(in_order)] for _ in each], strict=True)
            main, *deep = ([piece.clone() for image in level for piece in image] for level in levels)
            more = {"deepstack_features": deep} if deep else {}
            yield output(pooler_output=torch.cat(main) if stacked else main, **more)

    def _find(self, key: Hashable, rounded: bool) -> _Features:
        for entry in ((key, rounded), (key, False)):
            if entry in self._kept:
                self._kept.move_to_end(entry)
                return self._kept[entry]
        return []

    def _encode(self, kind: str, arguments: Mapping[str, Any], n_images: int) -> list[_Features]:
        faster = windows_together(self._tower() if kernels.IN_USE.get() else ())
        with torch.inference_mode(False), torch.no_grad(), faster:  # so that a later run with gradients can use them
            output = getattr(self._parts.core, f"get_{kind}_features")(**arguments, return_dict=True)
            self._forms[kind] = type(output), isinstance(output.pooler_output, Tensor)
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            pieces = [
                [piece.clone() for piece in (level.split(1) if isinstance(level, Tensor) else level)]
                for level in levels
            ]
        return [pieces] if n_images == 1 else [[[piece] for piece in image] for image in zip(*pieces, strict=True)]

    def _tower(self) -> Iterator[nn.Module]:
        """Every module between the pixels and the language model."""
        for child in self._parts.core.children():
            if child is not self._parts.decoder:
                yield from child.modules()

    def _serves(self, pixels: list[Tensor], modules: list[nn.Module]) -> bool:
        parts = self._parts
        if self._is_hooked() or "mm_encoder_outputs" not in inspect.signature(type(parts.core).forward).parameters:
            return False
        if torch.is_grad_enabled() and (self.gradients or any(each.requires_grad for each in pixels)):
            return False
        watched = any(module.training for module in modules) or any(map(patches, (parts.full, parts.core, *modules)))
        return not (watched or pixels[0].is_meta)

    def _describe(self, modules: list[nn.Module]) -> object:
        """All that the features depend on, besides the pixels."""
        core = self._parts.core
        tensors = [tensor for module in (core, *modules) for tensor in _own_tensors(module)]
        hashes = tensor_hashes(tensors, portable=False)
        for module in filter(has_offloaded_params, modules) if any(each.is_meta for each in tensors) else ():
            with align_module_device(module, torch.device("cpu")):
                hashes += tensor_hashes(_own_tensors(module))
        settings = [
            (
                id(module),
                type(module).forward,
                vars(module).get("forward"),
                active_adapters(module),
                repr([each for each in vars(module).items() if each[0][0] != "_" and isinstance(each[1], _SETTINGS)]),
            )
            for module in modules
        ]
        config = repr(
            [
                {**vars(each), "text_config": None, "vision_config": None}
                for each in (core.config, core.config.vision_config)
            ]
        )
        casts = [(kind, torch.get_autocast_dtype(kind)) for kind in autocasting()]
        return hashes, [each.device for each in tensors], settings, config, casts


def _nbytes(features: _Features) -> int:
    return sum(piece.nbytes for level in features for piece in level)


def _own_tensors(module: nn.Module) -> tuple[Tensor, ...]:
    return *module.parameters(recurse=False), *module.buffers(recurse=False)


def _keys(images: Sequence[Mapping[str, Any]]) -> list[Hashable]:
    tensors = [value for image in images for value in image.values() if isinstance(value, Tensor)]
    hashes = iter(tensor_hashes(tensors, portable=False))
    return [
        tuple((name, next(hashes) if isinstance(value, Tensor) else repr(value)) for name, value in image.items())
        for image in images
    ]


def _layout(image: Mapping[str, Any]) -> Hashable:
    """What must agree for images to make one batch."""
    return tuple((name, value.shape[1:] if isinstance(value, Tensor) else id(image)) for name, value in image.items())


def _joined(images: list[dict[str, Any]]) -> dict[str, Any]:
    return images[0] if len(images) == 1 else {name: torch.cat([each[name] for each in images]) for name in images[0]}
