"""Grounding DINO's original `.pth` checkpoints, through the `groundingdino-py` package."""

import io
import os
import pickle
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2
from transformers import BertConfig, BertModel

from ictlens.core.devices import default_device
from ictlens.core.errors import InputError, first_line, loading
from ictlens.data.detectors.pretrained import PhraseDetector

_SWIN_B_WIDTH = 128
_BUILDING = threading.Lock()
_PIXELS = v2.Compose(
    [
        v2.Resize(800, max_size=1333),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


class _Bert(BertModel):
    """BERT with the three methods that the original code takes from it, which transformers 5 removed."""

    def get_extended_attention_mask(self, mask: Tensor, *_: Any) -> Tensor:
        """[batch, key] or [batch, query, key] ones and zeros, as a mask to add to the scores."""
        mask = mask[:, None] if mask.ndim == 3 else mask[:, None, None]
        return (1 - mask.to(self.dtype)) * torch.finfo(self.dtype).min

    invert_attention_mask = get_extended_attention_mask

    def get_head_mask(self, *_: Any) -> None:
        return None


class OriginalGroundingDino(PhraseDetector):
    """`groundingdino_swint_ogc.pth` or `groundingdino_swinb_cogcoor.pth`; `settings` override their config."""

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        threshold: float = 0.35,
        settings: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        with loading(os.fspath(checkpoint)), torch.device("cpu"):
            try:
                stored = torch.load(checkpoint, map_location="cpu", weights_only=True)["model"]
                weights = {name.removeprefix("module."): value for name, value in stored.items()}
                large = len(weights["backbone.0.patch_embed.proj.weight"]) == _SWIN_B_WIDTH
            except (pickle.UnpicklingError, IndexError, KeyError, TypeError) as error:
                raise InputError(f"{checkpoint}: not a Grounding DINO checkpoint ({first_line(error)})") from error
            model = build(large=large, settings=settings)
        if missing := model.load_state_dict(weights, strict=False).missing_keys:
            raise InputError(f"{checkpoint} lacks {len(missing)} of the model's weights, such as {missing[0]}")
        self._device = device or default_device()
        described = [repr(sorted((settings or {}).items())), model.bert.config.to_json_string(), repr(_PIXELS)]
        super().__init__(model.to(self._device), model.tokenizer, Path(checkpoint).name, threshold, described)

    def _run(self, photo: Image.Image, caption: str) -> tuple[Tensor, Tensor]:
        outputs = self._model(_PIXELS(photo)[None].to(self._device), captions=[caption])
        return outputs["pred_logits"][0], outputs["pred_boxes"][0]


def build(*, large: bool = False, settings: Mapping[str, Any] | None = None) -> Any:
    """The original model with random weights. A checkpoint holds BERT's too, so none are downloaded."""
    try:
        from groundingdino.models import build_model
        from groundingdino.util import get_tokenlizer
    except ImportError as error:
        raise InputError(f"a .pth checkpoint needs ictlens's 'groundingdino' extra ({first_line(error)})") from error
    config = import_module(f"groundingdino.config.GroundingDINO_{'SwinB_cfg' if large else 'SwinT_OGC'}")
    options = {**vars(config), "use_checkpoint": False, "use_transformer_ckpt": False, **(settings or {})}

    def bert(name: str) -> _Bert:
        return _Bert(BertConfig.from_pretrained(name, attn_implementation="sdpa"))

    # The package takes no text model as an argument, and the one that it would load lacks `_Bert`'s methods.
    with _BUILDING, redirect_stdout(io.StringIO()):
        theirs, get_tokenlizer.get_pretrained_language_model = get_tokenlizer.get_pretrained_language_model, bert
        try:
            return build_model(SimpleNamespace(**options))
        finally:
            get_tokenlizer.get_pretrained_language_model = theirs
