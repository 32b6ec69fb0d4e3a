"""`ictlens questions`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ictlens.cli.options import Limit, Seed
lazy from ictlens.workflows.questions import write_questions


def questions(
    instances: Annotated[Path, Argument(help="A COCO instances file.")],
    out: Annotated[Path, Option(help="The question file to write (JSON Lines).")],
    sampling: Annotated[str, Option(help="random, popular, adversarial or balanced.")] = "random",
    min_objects: Annotated[int, Option(min=1, help="Skip photos with fewer kinds of object; POPE used 3.")] = 1,
    limit: Limit = None,
    seed: Seed = 0,
) -> None:
    """Build POPE-style questions from COCO annotations."""
    how: Any = sampling.lower()
    built, skipped = write_questions(instances, out, sampling=how, min_objects=min_objects, limit=limit, seed=seed)
    print(f"Wrote {len(built)} questions on {len({question.image for question in built})} photos to {out}.")
    if skipped:
        print(f"Skipped {skipped} photos with {'no object' if min_objects == 1 else 'too few objects'}.")
