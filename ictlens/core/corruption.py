"""The ways to spoil a photo, and how much noise there can be."""

from typing import Literal

from ictlens.core.errors import InputError

type Corruption = Literal["noise", "blur"]

NOISE_STEPS = 1000


def check_noise_step(step: int) -> None:
    if step not in range(NOISE_STEPS):
        raise InputError(f"the noise step must be a whole number from 0 to {NOISE_STEPS - 1}, not {step}")
