"""Recording activations into TransformerLens's `ActivationCache`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, get_act_name

from ictlens.core.devices import MixingDevices, moved
from ictlens.core.errors import InputError
from ictlens.core.heads import UNKNOWN_TOWER, VISION, Site, hook_name
from ictlens.core.photo_ids import ImageId
from ictlens.core.provenance import Provenance
from ictlens.models.identity import Adapters
from ictlens.models.inputs import Inputs
from ictlens.models.names import familiar
from ictlens.models.points import LivePoint
from ictlens.models.positions import UNKNOWN, Positions
from ictlens.models.run import FIRING, Pass
from ictlens.models.vision.points import VisionPoint
from ictlens.models.vision.views import Views, has_keys, joined


def take_positions(x: Tensor, dim: int, pos_slice: Slice, attention_mask: Tensor | None) -> Tensor:
    """A copy of some positions of `x`. A negative position counts back from each row's last real token."""
    n, wanted = x.shape[dim], pos_slice.slice
    padding = None if attention_mask is None else n - 1 - attention_mask[:, -n:].long().cumsum(1).argmax(1)
    if padding is None or not padding.any():
        return pos_slice.apply(x, dim).clone()
    if isinstance(wanted, slice):
        from_end = np.array((wanted.start or 0) < 0)
        if wanted.stop is not None and (wanted.stop < 0) != from_end:
            raise InputError(f"{wanted} counts from both ends of a right-padded batch; pad on the left")
    else:
        from_end = np.asarray(wanted) < 0
    index = torch.from_numpy(pos_slice.indices(n) % n - padding.cpu().numpy()[:, None] * from_end)
    # A row that is shorter than the slice wraps round into its padding, as it would if padded on the left.
    taken = torch.stack([row.index_select(dim - 1, at.to(x.device) % n) for row, at in zip(x, index, strict=True)])
    return taken.squeeze(dim) if pos_slice.mode == "int" else taken


def recorder(cache: dict[str, Tensor], *, suffix: str, device: Any, pos_slice: Slice, remove_batch_dim: bool) -> Any:
    """A hook function that keeps a copy of what it sees, sliced before it leaves the device."""

    unfinished: list[tuple[Pass | None, Tensor]] = []

    def of_all_runs(name: str, latest: Tensor) -> Tensor:
        """The tower runs twice in a pass with both images and video. Their gradients arrive in the opposite order."""
        now = cast(Any, FIRING.get())[0]
        runs = [*(each for then, each in unfinished if then is now), latest]
        expected = sum(bool((now.rows.ids == token).any()) for token in now.rows.parts.visual_tokens) if now else 1
        unfinished[:] = [(now, latest)] if len(runs) < expected else []
        return joined(name, runs[::-1] if suffix else runs)

    def record(activation: Tensor, hook: LivePoint) -> None:
        kept = activation.detach()
        if isinstance(hook, VisionPoint):
            kept = of_all_runs(f"{hook.name}{suffix}", kept.to(device, copy=True))
        elif hook.pos_dim is None:
            kept = kept.clone()
        else:
            whole = pos_slice.mode == "identity"
            kept = take_positions(kept, hook.pos_dim, pos_slice, None if whole else hook.positions.real)
            if remove_batch_dim and len(kept) != 1:
                raise InputError(f"remove_batch_dim needs a batch of 1, not {len(kept)}")
            kept = kept[0] if remove_batch_dim else kept
        cache[f"{hook.name}{suffix}"] = kept.to(device)

    return record


class StepRecorder:
    """A hook function that joins the passes of one generation along the position axis."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._steps: defaultdict[LivePoint, list[Tensor]] = defaultdict(list)

    def __call__(self, activation: Tensor, hook: LivePoint) -> None:
        # With no KV cache, each pass holds all the earlier ones. The tower runs ahead of them all.
        if hook.run.current and not hook.run.current.past:
            self._steps[hook].clear()
        self._steps[hook].append(activation.detach().to(self._device, copy=True))

    def joined(self) -> dict[str, Tensor]:
        return {str(point.name): self._join(point, steps) for point, steps in self._steps.items()}

    @staticmethod
    def _join(point: LivePoint, steps: list[Tensor]) -> Tensor:
        if isinstance(point, VisionPoint):
            return joined(str(point.name), steps)
        if point.pos_dim != 2:
            return torch.cat(steps, point.pos_dim or 0)
        unseen = 0.0 if str(point.name).endswith("pattern") else -torch.inf  # each step's keys end at its own token
        padded = [
            torch.nn.functional.pad(step, (0, steps[-1].shape[3] - step.shape[3]), value=unseen) for step in steps
        ]
        return torch.cat(padded, 2)


def _across_devices(method: Callable[..., Any]) -> Any:
    """One of TransformerLens's methods, for layers and weights on different devices. Tensors come back on `device`."""

    @wraps(method)
    def mixing(cache: Cache, *args: Any, **kwargs: Any) -> Any:
        with MixingDevices():
            result = method(cache, *args, **kwargs)
        return moved(result, cache.device)

    return mixing


class Cache(ActivationCache):
    """An `ActivationCache` that knows its padding, takes either spelling of a name and explains a miss."""

    attention_mask: Int[Tensor, "*batch pos"] | None = None
    """Of the cached positions, like `input_ids`."""
    masks: Mapping[str, Bool[Tensor, "batch pos"]] = frozendict()
    """`image`, `question`, `last` and `reply`, of the cached positions."""
    images: Sequence[Path] = ()
    """The image files that the run saw, which a shift made from it remembers."""
    _image_counts: Sequence[int] = ()
    _views: tuple[list[list[int]], list[int]] = [], []
    """The fields of `Views`, which a saved cache cannot hold."""
    _adapters: Adapters | None = None
    saved_provenance: Provenance | None = None

    accumulated_resid = _across_devices(ActivationCache.accumulated_resid)
    apply_ln_to_stack = _across_devices(ActivationCache.apply_ln_to_stack)
    compute_head_results = _across_devices(ActivationCache.compute_head_results)
    get_neuron_results = _across_devices(ActivationCache.get_neuron_results)
    logit_attrs = _across_devices(ActivationCache.logit_attrs)
    logit_lens = _across_devices(ActivationCache.logit_lens)
    stack_head_results = _across_devices(ActivationCache.stack_head_results)
    stack_neuron_results = _across_devices(ActivationCache.stack_neuron_results)

    @property
    def device(self) -> torch.device:
        """Where its first activation is. Those of a model on several devices stay with their layers."""
        return next((each.device for each in self.values()), torch.device("cpu"))

    def to(self, device: str | torch.device) -> Cache:
        """Move the activations, tokens and masks, in place as in TransformerLens."""
        self.cache_dict = moved(self.cache_dict, device)
        return self._with_tokens_beside()

    def _with_tokens_beside(self) -> Cache:
        tokens = (self.input_ids, self.attention_mask, dict(self.masks))
        self.input_ids, self.attention_mask, self.masks = moved(tokens, self.device)
        return self

    def describe(
        self,
        inputs: Mapping[str, Any],
        positions: Positions,
        pos_slice: Slice,
        prompts: Inputs | None = None,
    ) -> Cache:
        """Note the tokens that the activations belong to, and the model's adapters.

        `prompts` are the inputs of the generation that led to `inputs`, with one row for all of a prompt's replies.
        """
        model, mask = cast(Any, self.model), inputs.get("attention_mask")
        self._adapters = model.identity.adapters()
        if any(name.startswith(VISION) for name in self):
            of_row, sizes = Views.of(model.parts, model.prompter.family, prompts or inputs)
            self._views = [row for row in of_row for _ in range(len(inputs["input_ids"]) // len(of_row))], sizes
        taken = partial(take_positions, dim=1, pos_slice=pos_slice, attention_mask=mask)
        self.input_ids, self.attention_mask = taken(inputs["input_ids"]), None if mask is None else taken(mask)
        if (inputs["input_ids"] == UNKNOWN).any():  # the run started from a bare residual stream
            self.input_ids = None
            return self._with_tokens_beside()
        self.masks = {name: taken(getattr(positions, name)) for name in ("image", "question", "last", "reply")}
        self.images = getattr(inputs, "images", ())
        self._image_counts = positions.image.sum(1).tolist()
        return self._with_tokens_beside()

    def made_from(self, described: dict[int, Provenance]) -> Provenance:
        """The model that the activations came from with the adapters of that run, and any photos and preprocessing.

        `described` keeps each model's provenance for other caches, since taking it reads every weight.
        """
        if self.saved_provenance:
            return self.saved_provenance
        if (key := hash((id(self.model), self._adapters))) not in described:
            described[key] = cast(Any, self.model).host(adapters=self._adapters).provenance
        whole = described[key]
        photos = frozenset(ImageId.of(image) for image in self.images if image.is_file())
        return replace(whole, preprocessing=whole.preprocessing if any(self._image_counts) else {}, photos=photos)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved cache holds its tensors, sizes and provenance, but not the model. `torch.load` takes it as it is."""
        sizes = {name: value for name, value in vars(self.model.cfg).items() if isinstance(value, int | str)}
        tower = {"vision": vars(vision)} if (vision := cast(Any, self.model.cfg).vision) else {}
        state = {name: value for name, value in vars(self).items() if name not in ("model", "images", "_adapters")}
        return _restored, (state | {"saved_provenance": self.made_from({}).to_json()}, {**sizes, **tower})

    def __copy__(self) -> Cache:
        return self._with(dict(self.cache_dict))

    def __deepcopy__(self, memo: dict[int, Any]) -> Cache:
        return self._with({name: tensor.clone() for name, tensor in self.items()})

    def _with(self, tensors: dict[str, Tensor]) -> Cache:
        other = Cache(tensors, self.model)
        vars(other).update(vars(self), cache_dict=tensors)
        return other

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, tuple) and str(key[0]).startswith(VISION):
            kind, layer, *rest = key
            key = VISION + get_act_name(kind.removeprefix(VISION), layer + self._tower_layers * (layer < 0), *rest)
        try:
            return super().__getitem__(familiar(key) if isinstance(key, str) else key)
        except KeyError as error:
            if str(key).startswith(VISION) and not any(self._image_counts):
                raise KeyError(f"{key} is not in this cache, whose run had no image; pass image=") from None
            raise KeyError(
                f"{error.args[0]} is not in this cache, which by default holds hook_z and the residual stream; "
                f"ask for it with run_with_cache(..., names_filter=...)"
            ) from None

    @property
    def _tower_layers(self) -> int:
        if (tower := cast(Any, self.model.cfg).vision) is None:
            raise InputError(UNKNOWN_TOWER)
        return tower.n_layers

    def __repr__(self) -> str:
        kinds = dict.fromkeys(re.sub(r"blocks\.\d+\.", "", name) for name in self)
        return f"ActivationCache with {len(self)} activations: {', '.join(kinds)}"

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Cache:
        rows = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        if not self.has_batch_dim and rows.mode != "identity":
            raise InputError("this cache has no batch axis to slice")
        sliced = self._with({name: rows.apply(tensor) for name, tensor in self.items() if _has_batch_axis(name)})
        sliced.has_batch_dim = self.has_batch_dim and rows.mode != "int"
        sliced.input_ids, sliced.attention_mask = (
            None if each is None else rows.apply(each) for each in (self.input_ids, self.attention_mask)
        )
        sliced.masks = {name: torch.atleast_2d(rows.apply(mask)) for name, mask in self.masks.items()}
        if by_view := {name: tensor for name, tensor in self.items() if name.startswith(VISION)}:
            views = Views(*self._views)
            views, by_view = views.taken(np.atleast_1d(rows.indices(len(views.of_row))).tolist(), by_view)
            sliced._views = views.of_row, views.sizes
            sliced.cache_dict.update(by_view)
        if not self._image_counts:
            return sliced
        # The image tokens of all rows stand one after another.
        tokens = np.split(np.arange(sum(self._image_counts)), np.cumsum(self._image_counts)[:-1])
        kept = [tokens[row] for row in np.atleast_1d(rows.indices(len(tokens)))]
        sliced._image_counts = list(map(len, kept))
        for name in (name for name in self if "image_embed" in name):
            sliced.cache_dict[name] = self[name][np.concatenate(kept).tolist()]
        return sliced

    def remove_batch_dim(self, batch_size: int | None = None) -> Cache:
        flat = {name: self.cache_dict.pop(name) for name in list(self) if not _has_batch_axis(name)}
        try:
            super().remove_batch_dim(batch_size or len(self._image_counts) or None)
        finally:
            self.cache_dict.update(flat)
        return self

    @_across_devices
    def stack_activation(self, activation_name: str, layer: int | None = -1, sublayer_type: str | None = None) -> Any:
        if activation_name.startswith(VISION) and layer in (None, -1):
            layer = self._tower_layers
        return super().stack_activation(activation_name, cast(int, layer), sublayer_type)

    @_across_devices
    def decompose_resid(self, *args: Any, **kwargs: Any) -> Any:
        # Image features are told from what else enters the stream by comparing these hooks. Without
        # them, TransformerLens would leave the features out in silence.
        shows_image = self.has_embed and "image" in self.masks and bool(self.masks["image"].any())
        if shows_image and kwargs.get("incl_embeds", True):
            layers = range(self.model.cfg.n_layers)
            if any(get_act_name(f"resid_{at}", layer) not in self.keys() for layer in layers for at in ("pre", "post")):
                raise InputError("decomposing at image tokens needs hook_resid_pre and hook_resid_post cached")
        return super().decompose_resid(*args, **kwargs)

    def last_token_z(self) -> Float[Tensor, "batch layer head d_head"]:
        """Every layer's `hook_z` at each row's last cached token that is not padding."""
        return self.rows("z")

    def patches(self, key: Any) -> list[Float[Tensor, "patch ..."]]:
        """A vision activation by row of the batch: the patches of that row's views in turn, without padding."""
        activation, views = self[key], Views(*self._views)
        name = next(name for name, each in self.items() if each is activation)
        if not name.startswith(VISION) or has_keys(name):
            raise InputError(f"{name} is not [view, patch, ...]; apply_slice_to_batch_dim gives one row's activations")
        return [views.patches(activation, row) for row in range(len(views.of_row))]

    def patch_means(self, key: Any) -> Float[Tensor, "batch ..."]:
        """The mean of each row's `patches`, in float32."""
        if not all(map(len, rows := self.patches(key))):
            raise InputError("a row of this batch has no image, and so no patches; give every prompt an image")
        return torch.stack([row.mean(0, dtype=torch.float32) for row in rows])

    def rows(self, site: Site, at: str = "last") -> Float[Tensor, "row ..."]:
        """A site's activations in every layer: [batch, layer, ...], or [image_token, width] for `image_embed`.

        `at="last"` reads each row's last cached token that is not padding. `image`, `question` and `reply` give the
        mean over those tokens, in float32. A site of the vision tower gives the mean over each row's patches.
        """
        if site.startswith(VISION):
            if at not in ("last", "image"):
                raise InputError(f"{site} holds patches of the image, and none of the {at}; leave out at=")
            means = [self.patch_means(hook_name(site, layer)) for layer in range(self._tower_layers)]
            return torch.stack([each.to(means[0].device) for each in means], dim=1)
        if site == "image_embed":
            return self["hook_image_embed"]
        layers = [self[hook_name(site, layer)] for layer in range(self.model.cfg.n_layers)]
        layers = [each if self.has_batch_dim else each[None] for each in layers]
        if at == "last":
            mask = None if self.attention_mask is None else torch.atleast_2d(self.attention_mask)
            rows = [take_positions(each, 1, Slice([-1]), mask)[:, 0] for each in layers]
        elif at in self.masks and self.masks[at].any(1).all():
            shares = self.masks[at] / self.masks[at].sum(1, keepdim=True)
            rows = [torch.einsum("bp,bp...->b...", shares.to(each.device), each.float()) for each in layers]
        else:
            raise InputError(f"at={at!r}; choose last, or image, question or reply if every cached row has such tokens")
        return torch.stack([each.to(rows[0].device) for each in rows], dim=1)


def _has_batch_axis(name: str) -> bool:
    return not (name.startswith(VISION) or "image_embed" in name)


class _Absent(SimpleNamespace):
    """Stands in for the model of a cache that was loaded from a file."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a saved cache holds no model, and so no {name}; set cache.model = model")


def _restored(state: dict[str, Any], sizes: dict[str, Any]) -> Cache:
    tower = SimpleNamespace(**sizes["vision"]) if sizes.get("vision") else None
    cache = Cache(state["cache_dict"], _Absent(cfg=SimpleNamespace(**sizes | {"vision": tower})))
    vars(cache).update(state, saved_provenance=Provenance.from_json(state["saved_provenance"]))
    return cache


torch.serialization.add_safe_globals([_restored])
