"""A detector from its name."""

import os
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForObjectDetection,
    AutoModelForZeroShotObjectDetection,
    AutoProcessor,
)

from ictlens.core.devices import default_device
from ictlens.core.errors import loading
from ictlens.data.boxes import Detector
from ictlens.data.detectors.original_dino import OriginalGroundingDino
from ictlens.data.detectors.pretrained import GroundingDino, ObjectDetector


def load_detector(
    name: str | os.PathLike[str], *, threshold: float | None = None, device: str | torch.device | None = None
) -> Detector:
    """A Grounding DINO or any other transformers object detector, by hub id or folder; or an original `.pth`.

    It runs on `device`: by default an accelerator, if there is one.
    """
    name, device = os.fspath(name), device or default_device()
    options: dict[str, Any] = {} if threshold is None else {"threshold": threshold}
    if name.lower().endswith(".pth"):
        return OriginalGroundingDino(name, device=device, **options)
    with loading(name), torch.device("cpu"):
        if "grounding-dino" in AutoConfig.from_pretrained(name, trust_remote_code=False).model_type:
            model = AutoModelForZeroShotObjectDetection.from_pretrained(name, dtype=torch.float32)
            return GroundingDino(model.to(device), AutoProcessor.from_pretrained(name), **options)
        model = AutoModelForObjectDetection.from_pretrained(name, dtype=torch.float32)
        return ObjectDetector(model.to(device), AutoImageProcessor.from_pretrained(name), **options)
