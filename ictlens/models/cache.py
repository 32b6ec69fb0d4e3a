"""Recording activations into TransformerLens's `ActivationCache`."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, get_act_name

from ictlens.core.errors import InputError
from ictlens.models.names import familiar
from ictlens.models.points import LivePoint
from ictlens.models.run import last_real


def take_positions(x: Tensor, dim: int, pos_slice: Slice, attention_mask: Tensor | None) -> Tensor:
    """A copy of some positions of `x`. A negative position counts back from each row's last real token."""
    n, wanted = x.shape[dim], pos_slice.slice
    padding = None if attention_mask is None else n - 1 - last_real(attention_mask[:, -n:])
    if padding is None or not padding.any():
        return pos_slice.apply(x, dim).clone()
    if isinstance(wanted, slice):
        from_end = np.array((wanted.start or 0) < 0)
        if wanted.stop is not None and (wanted.stop < 0) != from_end:
            raise InputError(f"{wanted} counts from both ends of a right-padded batch; pad on the left")
    else:
        from_end = np.asarray(wanted) < 0
    index = torch.as_tensor(pos_slice.indices(n) % n) - padding.cpu()[:, None] * torch.as_tensor(from_end)
    # A row that is shorter than the slice wraps round into its padding, as it would if padded on the left.
    taken = torch.stack([row.index_select(dim - 1, at.to(x.device) % n) for row, at in zip(x, index, strict=True)])
    return taken.squeeze(dim) if pos_slice.mode == "int" else taken


def recorder(cache: dict[str, Tensor], *, suffix: str, device: Any, pos_slice: Slice, remove_batch_dim: bool) -> Any:
    """A hook function that keeps a copy of what it sees, sliced before it leaves the device."""

    def record(activation: Tensor, hook: LivePoint) -> None:
        kept = activation.detach()
        if hook.pos_dim is None:
            kept = kept.clone()
        else:
            kept = take_positions(kept, hook.pos_dim, pos_slice, hook.run.attention_mask)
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
        if not hook.run.past:  # with no KV cache, each pass holds all the earlier ones
            self._steps[hook].clear()
        self._steps[hook].append(activation.detach().to(self._device, copy=True))

    def joined(self) -> dict[str, Tensor]:
        return {str(point.name): self._join(point, steps) for point, steps in self._steps.items()}

    @staticmethod
    def _join(point: LivePoint, steps: list[Tensor]) -> Tensor:
        if point.pos_dim != 2:
            return torch.cat(steps, point.pos_dim or 0)
        # Each step's keys end at its own token, and start late where a sliding window dropped some.
        ends = np.cumsum([step.shape[2] for step in steps]).tolist()
        unseen = 0.0 if str(point.name).endswith("pattern") else -torch.inf
        padded = [
            torch.nn.functional.pad(step, (end - step.shape[3], ends[-1] - end), value=unseen)
            for step, end in zip(steps, ends, strict=True)
        ]
        return torch.cat(padded, 2)


class Cache(ActivationCache):
    """An `ActivationCache` that knows its padding, takes either spelling of a name and explains a miss."""

    attention_mask: Int[Tensor, "*batch pos"] | None = None
    """Of the cached positions, like `input_ids`."""

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return super().__getitem__(familiar(key) if isinstance(key, str) else key)
        except KeyError as error:
            raise KeyError(
                f"{error.args[0]} is not in this cache, which by default holds hook_z and the residual stream; "
                f"ask for it with run_with_cache(..., names_filter=...)"
            ) from None

    def __repr__(self) -> str:
        kinds = dict.fromkeys(name.split(".", 2)[-1] if name.startswith("blocks") else name for name in self)
        return f"ActivationCache with {len(self)} activations: {', '.join(kinds)}"

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Cache:
        plain = super().apply_slice_to_batch_dim(batch_slice)
        sliced = Cache(plain.cache_dict, self.model, plain.has_batch_dim)
        sliced.input_ids = plain.input_ids
        if self.attention_mask is not None:
            rows = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
            sliced.attention_mask = rows.apply(self.attention_mask)
        return sliced

    def decompose_resid(self, *args: Any, **kwargs: Any) -> Any:
        # Image features are told from what else enters the stream by comparing these hooks. Without
        # them, TransformerLens would leave the features out in silence.
        shows_image = bool(self._placeholder_masks()) and self.has_embed
        if shows_image and kwargs.get("incl_embeds", True):
            layers = range(self.model.cfg.n_layers)
            if any(get_act_name(f"resid_{at}", layer) not in self.keys() for layer in layers for at in ("pre", "post")):
                raise InputError("decomposing at image tokens needs hook_resid_pre and hook_resid_post cached")
        return super().decompose_resid(*args, **kwargs)

    def last_token_z(self) -> Float[Tensor, "batch layer head d_head"]:
        """Every layer's `hook_z` at each row's last cached token that is not padding."""
        layers = [self["z", layer] for layer in range(self.model.cfg.n_layers)]
        last = Slice([-1])
        mask = None if self.attention_mask is None else torch.atleast_2d(self.attention_mask)
        rows = [take_positions(z if self.has_batch_dim else z[None], 1, last, mask) for z in layers]
        return torch.cat([z.to(rows[0].device) for z in rows], dim=1)
