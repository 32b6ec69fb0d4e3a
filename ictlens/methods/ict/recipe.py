"""The choices that a fit is made with."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from ictlens.core.corruption import Corruption, check_noise_step
from ictlens.core.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """How pairs are made and turned into shifts. The defaults follow the paper."""

    text: Literal["object", "answer"] = "object"
    """Read at the object's name, given as the reply to "What is it in the image?"; or at the yes or no
    that follows a question about a present or an absent object."""
    corruption: Corruption = "noise"
    """Diffusion noise; or a blur of the whole image, and black over an object."""
    probe: Literal["svm", "logistic"] = "svm"
    scale: Literal["raw", "spread"] = "raw"
    """The mean difference as it is, or its direction times the spread along it."""
    site: Literal["z", "attn_out"] = "z"
    """Heads before the output projection, or slices of 32 channels after it."""
    noise_step: int = 999
    objects_per_photo: int = 3

    def __post_init__(self) -> None:
        for option in fields(self):
            choices, value = get_args(getattr(option.type, "__value__", option.type)), getattr(self, option.name)
            if choices and value not in choices:
                raise InputError(f"{option.name}={value!r}; choose from {', '.join(choices)}")
        check_noise_step(self.noise_step)
        if self.objects_per_photo < 1:
            raise InputError("objects_per_photo must be at least 1")


RECIPES = {
    "paper": Recipe(),
    "released": Recipe(text="answer", corruption="blur", probe="logistic", scale="spread", site="attn_out"),
}
