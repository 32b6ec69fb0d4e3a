"""`ictlens score`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import Words
from ictlens.core.errors import InputError
lazy from ictlens.evaluation.results import Results
lazy from ictlens.tasks.answer_files import score_files
lazy from ictlens.tasks.chair import score_captions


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
