"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ictlens.core.errors import InputError
lazy from ictlens.methods.ict.fit import ICT
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.tasks.any_file import load_questions

FITTED_ON = "Default: the model that the steering was fitted on."

Model = Annotated[str, Option(help="A hub id or a folder.")]
Dtype = Annotated[str | None, Option(help="Default: the checkpoint's on a GPU, float32 on a CPU.")]
Device = Annotated[str | None, Option(help="cpu, cuda:1, ...; auto spreads the model over GPUs and RAM.")]
Tiling = Annotated[bool | None, Option(help="--no-tiling gives one view per image. Default: as the checkpoint says.")]
Pad = Annotated[bool | None, Option("--pad/--crop", help="How LLaVA-1.5 makes an image square.")]
MaxPixels = Annotated[
    int | None, Option(help="For Qwen2-VL and later: scale larger photos down to this. Default: the checkpoint's.")
]
Quantize = Annotated[str | None, Option(help="4bit or 8bit: load the language model's layers so, by bitsandbytes.")]
Images = Annotated[Path | None, Option(help="The folder of the images that question files name.")]
Steering = Annotated[Path, Option(help="A file that `ictlens fit` wrote, or smolvlm-256m or smolvlm-500m.")]
OptionalSteering = Annotated[Path | None, Option(help="A file that `ictlens fit` wrote, or a shipped name.")]
Seed = Annotated[int, Option(help="Decides everything that is random.")]
Limit = Annotated[int | None, Option(min=1, help="Use only so many photos (per benchmark).")]
Protocol = Annotated[str, Option(help="disjoint leaves out the steering's own photos; paper keeps them.")]
Transfer = Annotated[bool, Option("--transfer", help="Allow steering from another model of the same shape.")]
Words = Annotated[Path | None, Option(help="CHAIR's word list, in place of ictlens's own.")]
Questions = Annotated[
    list[Path] | None, Option(help="Yes/no or multiple-choice questions (JSON Lines, JSON or CSV). May be repeated.")
]
Prompt = Annotated[str | None, Option(help="yes-no, llava, vcd, ict-release or none. Default: the steering's.")]
Exclude = Annotated[list[Path] | None, Option(help="Leave out the photos that this question file names.")]
ResultsFolder = Annotated[
    Path, Option(help="The folder for answers and results.json. The same command resumes from it.")
]
SteeringFile = Annotated[Path, Option(help="The steering file to write.")]
PageFile = Annotated[Path, Option(help="The HTML file to write.")]


def load_model(
    name: str,
    dtype: str | None,
    device: str | None,
    tiling: bool | None,
    pad: bool | None,
    max_pixels: int | None = None,
    quantize: Any = None,
) -> HookedLVLM:
    device, device_map = (None, "auto") if device == "auto" else (device, None)
    images: dict[str, Any] = {"tiling": tiling, "pad": pad, "max_pixels": max_pixels}
    return HookedLVLM.from_pretrained(
        name, dtype=dtype, device=device, device_map=device_map, quantize=quantize, **images
    )


def load_fit(path: Path, tiling: bool | None, pad: bool | None, transfer: bool, max_pixels: int | None = None) -> ICT:
    """The fit in a file. Its own preprocessing would override these options, so they must not contradict it."""
    fit = ICT.load(path)
    for name, wanted in {"tiling": tiling, "pad": pad, "max_pixels": max_pixels}.items():
        if wanted is not None and not transfer and (own := fit.provenance.switches.get(name, wanted)) != wanted:
            raise InputError(f"{path}: was fitted with {name}={own}; leave that option out, or add --transfer")
    return fit


def required(images: Path | None) -> Path:
    if images is None:
        raise InputError("give the folder of the images with --images")
    return images


def load_question_files(questions: list[Path] | None, images: Path | None) -> list[Any]:
    return [load_questions(path, required(images)) for path in questions or []]


def numbers[T](values: list[str] | None, kind: Callable[[str], T], option: str) -> list[T]:
    """The numbers of an option that may be repeated, or given as a list with commas."""
    try:
        return [kind(part) for value in values or [] for part in value.split(",")]
    except ValueError as error:
        raise InputError(f"{option}: {error}") from error
