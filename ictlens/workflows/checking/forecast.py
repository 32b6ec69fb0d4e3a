"""How long the paper's POPE experiment will take, from timing a few photos."""

import time
from collections.abc import Mapping, Sequence

import torch

from ictlens.core.images import open_image
from ictlens.core.shift import Shift
from ictlens.data.samples import sample_photos
from ictlens.engine.decoder import Request, decode
from ictlens.engine.scene import Scene
from ictlens.methods.method import Method
from ictlens.methods.registry import named
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import PROMPTS, Question
from ictlens.workflows.reproduction import wordings

_POPE_PHOTOS, _COCO_SIZE = 1489, (640, 480)
_OBJECTS = ("person", "car", "chair", "dining table", "cup", "bottle", "bowl", "handbag", "truck", "umbrella")
"""POPE's nine files ask 15,413 different questions, which is about ten a photo."""
_FIT_ENCODES = 375 * 5 + 125  # a fitted photo is encoded clean, noised and for three objects; a tuning photo once
_STEERED = 4  # ICT, its two ablations and the random control


def forecast(model: HookedLVLM) -> Mapping[str, float]:
    """The seconds that each part of Table 1 would take under the paper's protocol, without its detector."""
    photos = [open_image(photo.image).resize(_COCO_SIZE) for photo in sample_photos().values()]
    photos = photos[: 1 if model.cfg.device.type == "cpu" else 8]

    def per_photo(scenes: Sequence[Scene], method: Method, prompts: Sequence[str], shifts: Sequence[Shift]) -> float:
        start = time.perf_counter()
        for decoder in method.decoders:
            decode(decoder, [Request(scene, prompts, [None, *shifts]) for scene in scenes], Question.task)
        return (time.perf_counter() - start) / len(scenes)

    def set_up(wording: wordings.Wording) -> tuple[list[Scene], list[str]]:
        worded, instruction = wording.on(model)
        path = worded.shared_prefix()
        path.machine  # noqa: B018  (built once for a whole run, so it is not timed)
        return [Scene(path, photo, seed=0) for photo in photos], [ask_about(o) + PROMPTS[instruction] for o in _OBJECTS]

    noise = torch.randn(_STEERED, *model.cfg.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    model.image_memo.clear()
    scenes, prompts = set_up(wordings.VCD)
    greedy = per_photo(scenes, named("plain"), prompts, [Shift(1e-3 * each) for each in noise])
    sampled = sum(per_photo(scenes, named(name), prompts, []) for name in ("sampled", "vcd+sampled"))
    scenes, prompts = set_up(wordings.OPERA)
    per_photo(scenes[:1], named("plain"), prompts[:1], [])  # the photo's own pass, which `greedy` stands for below
    beams = per_photo(scenes[:1], named("opera"), prompts[:1], []) * len(prompts)
    return {
        "the fit": _FIT_ENCODES * greedy,
        "ICT and its controls": _POPE_PHOTOS * greedy,
        "sampling and VCD": _POPE_PHOTOS * sampled,
        "OPERA": _POPE_PHOTOS * (greedy + beams),
    }
