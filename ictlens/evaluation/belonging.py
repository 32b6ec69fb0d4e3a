"""Whether results belong with a fit, and the caveats that stored ones of format 1 lack."""

from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath

from ictlens.core.errors import InputError
from ictlens.core.photo_ids import ImageId, PhotoSet
from ictlens.core.provenance import Provenance
from ictlens.core.records import read_records
from ictlens.evaluation.folder_files import QUESTIONS, QUESTIONS_NAME, answers_folder
from ictlens.evaluation.results import Results
from ictlens.evaluation.selection import overlap_note
from ictlens.methods.choosing import Fit

_REMEDY = "give the steering that they were made with, or run `ictlens eval` with this one"


def require_made_with(results: Results, steering: Fit, what: str) -> None:
    """Refuse results that came from another fit, or, if no fit had a part in them, from another model."""
    settings = results.settings
    if "fit" in settings or "steering" in settings:
        if settings.get("fit") != steering.fit_digest and not _at_stored_setting(results, steering):
            raise InputError(f"{what} are of another fit, on {settings.get('model')}; {_REMEDY}")
    elif "provenance" in settings:
        steering.provenance.require(Provenance.from_json(settings["provenance"]), "the steering", remedy=_REMEDY)
    else:  # only names are left to go by
        for name in filter(None, [settings.get("model"), *(row.get("model") for row in results.rows)]):
            if PurePath(name).name != PurePath(steering.model.name).name:
                raise InputError(f"{what} are of {name}, but the steering is of {steering.model.name}; {_REMEDY}")


def _at_stored_setting(results: Results, steering: Fit) -> Fit | None:
    """The fit at the setting whose digest the folder holds; None if it is another fit."""
    rows = [row for row in results.rows if row.keys() >= {"alpha", "beta", "top_k", "positions"}]
    tried = (steering.at(row["alpha"], row["beta"], row["top_k"], positions=row["positions"]) for row in rows)
    return next((each for each in chain([steering], tried) if each.digest == results.settings.get("steering")), None)


def with_caveats(results: Results, steering: Fit, folder: Path) -> Results:
    """Results from a folder, with the notes that versions 0.1 and 0.2 printed but did not store."""
    notes, seen = [], PhotoSet(steering.provenance.photos)
    bare = dict.fromkeys(row["benchmark"] for row in results.rows if "notes" not in row)
    for benchmark in bare:
        if QUESTIONS.owns(file := answers_folder(folder, benchmark) / QUESTIONS_NAME):
            photos = {ImageId(row.text("image"), row.text("sha256")) for row in read_records(file)}
            if count := sum(photo in seen for photo in photos):
                notes.append(overlap_note(benchmark, count, left_out=False))
    if bare and (used := _at_stored_setting(results, steering)):
        notes.append(f"Steering: {used.setting}; prompt {results.settings.get('prompt')!r}.")
    return replace(results, notes=[*results.notes, *notes])
