"""`ictlens questions`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ictlens.cli.options import Limit, Seed, check_out
from ictlens.core.errors import InputError
lazy from ictlens.core.files import json_lines, write_bytes
lazy from ictlens.data.coco import read_coco
lazy from ictlens.data.photos import pick
lazy from ictlens.tasks.sampling import build_questions


def questions(
    instances: Annotated[Path, Argument(help="A COCO instances file.")],
    out: Annotated[Path, Option(help="The question file to write (JSON Lines).")],
    sampling: Annotated[str, Option(help="random, popular, adversarial or balanced.")] = "random",
    min_objects: Annotated[int, Option(min=1, help="Skip photos with fewer kinds of object; POPE used 3.")] = 1,
    limit: Limit = None,
    seed: Seed = 0,
) -> None:
    """Build POPE-style questions from COCO annotations."""
    check_out(out, instances)
    annotated = [photo for photo, _ in read_coco(instances)]
    photos = [photo for photo in annotated if len(photo.objects) >= min_objects]
    how: Any = sampling.lower()
    built = build_questions(pick(photos, limit, seed), sampling=how, seed=seed)
    if not built:
        raise InputError(f"{instances}: no photo has both a present object and an absent one to ask about")
    write_bytes(out, json_lines(question.row(question.image.as_posix()) for question in built))
    print(f"Wrote {len(built)} questions on {len({question.image for question in built})} photos to {out}.")
    if skipped := len(annotated) - len(photos):
        print(f"Skipped {skipped} photos with {'no object' if min_objects == 1 else 'too few objects'}.")
