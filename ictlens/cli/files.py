"""Commands that work on files alone, without a model or torch."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ictlens.cli.options import Limit, Seed, Words, check_out
from ictlens.core.errors import InputError
lazy from ictlens.core.files import json_lines, write_bytes
lazy from ictlens.data.coco import read_coco
lazy from ictlens.data.photos import pick
lazy from ictlens.evaluation.results import Results
lazy from ictlens.tasks.answer_files import score_files
lazy from ictlens.tasks.chair import score_captions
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


def score(
    answers: Annotated[Path, Option(help="Rows with question_id and answer (or text); or image_id and caption.")],
    questions: Annotated[Path | None, Option(help="The yes/no questions that they answer.")] = None,
    labels: Annotated[Path | None, Option(help="LLaVA's layout: a folder with a label file per split.")] = None,
    objects: Annotated[Path | None, Option(help="For CHAIR: a JSON map from image id to its objects.")] = None,
    words: Words = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON row per split.")] = False,
) -> None:
    """Score a file of yes/no answers, or of captions."""
    if questions and not objects:
        rows = score_files(questions, answers, labels=labels)
    elif objects and not questions:
        rows = [score_captions(answers, objects, words=words)]
    else:
        raise InputError("give --questions for yes/no answers, or --objects for captions")
    print("\n".join(map(json.dumps, rows)) if as_json else Results(rows))
