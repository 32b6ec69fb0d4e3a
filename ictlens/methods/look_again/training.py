"""From photos with boxes to a `Look`: first the heads, and then the weights, on the photos that were held back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ictlens.analysis.looking import attention_from
from ictlens.analysis.pointing import in_view, share_in_boxes, small_objects
from ictlens.core.interventions import Intervention
from ictlens.core.photo_ids import ImageId
from ictlens.core.provenance import Provenance
from ictlens.core.runner import JsonStore
from ictlens.data.photos import Photo
from ictlens.engine.pools import Prepared, run_pooled
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reading import Asked
from ictlens.engine.scene import Scene
from ictlens.methods.look_again.decoder import Inquiry, LookAgain
from ictlens.methods.look_again.pointer import GENERAL, Look, relative
from ictlens.methods.look_again.weighing import first_look, with_second_look
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.pope import object_of
from ictlens.tasks.presence import question_about
from ictlens.tasks.yesno import Question

_POINTING_PHOTOS, _WEIGHING_PHOTOS = 32, 96
_SMALL = 0.1  # of the photo; any head finds a large object
_FEWEST_SMALL = 4

type _Key = tuple[Path, str]
"""A photo and an object to ask about."""
type _Asked = tuple[Scene, Sequence[str], Path]


@dataclass(frozen=True)
class Teacher:
    """Runs the model on a fit's photos, and keeps each photo's result in `checkpoint`."""

    path: PrefixPath
    ids: Mapping[Path, ImageId]
    checkpoint: Path | None
    progress: bool

    def ask(
        self, what: str, keys: Iterable[_Key], work: Callable[[list[_Asked]], list[list[Any]]], depends_on: Any
    ) -> dict[_Key, Any]:
        """What `work` gives for each key, as JSON values. It gets several photos, each with its objects."""
        path, shared = self.path, [what, self.path.provenance.exact_digest, depends_on]
        names = defaultdict[Path, list[str]](list)
        for image, name in dict.fromkeys(keys):
            names[image].append(name)

        def prepare(image: Path) -> Prepared[_Asked]:
            scene, suffixes = Scene(path, image, seed=0), [path.suffix(question_about(each)) for each in names[image]]
            return Prepared((scene, names[image], image), Asked(scene.clean, suffixes).need(), scene.nbytes)

        store = JsonStore(self.checkpoint, [[shared, self.ids[image].digest, own] for image, own in names.items()])
        run_pooled(path, list(names), prepare, work, store, what, progress=self.progress)
        results = zip(names.items(), store.results(), strict=True)
        return {(image, name): each for (image, own), found in results for name, each in zip(own, found, strict=True)}


def find_heads(teacher: Teacher, photos: Sequence[Photo], made_from: Provenance) -> Look | None:
    """Score every head and layer on the first photos that have a small object. None if the model sees no box."""
    for max_area in (_SMALL, 1.0):
        small = ((photo, [*filter(photo.objects.get, small_objects(photo, max_area))]) for photo in photos)
        chosen = list(islice((each for each in small if each[1]), _POINTING_PHOTOS))
        if len(chosen) >= _FEWEST_SMALL:
            break
    by_image, keys = {photo.image: photo for photo, _ in chosen}, [(p.image, name) for p, own in chosen for name in own]

    def work(group: list[_Asked]) -> list[list[Any]]:
        return [_shares(scene, by_image[image], names) for scene, names, image in group]

    boxes = [by_image[image].objects[name] for image, name in keys]
    if not (rows := [*filter(None, teacher.ask("Finding heads that point", keys, work, boxes).values())]):
        return None
    heads, layers = (torch.tensor(each, device="cpu").mean(0) for each in zip(*rows, strict=True))
    return Look(heads, layers, made_from)


def _shares(scene: Scene, photo: Photo, names: Sequence[str]) -> list[Any]:
    """For each object, the share in its boxes of each head's attention and of each layer's; None if out of view."""
    if not (seen := in_view(scene, photo, names)):
        return [None] * len(names)
    prompts, boxes = list(map(question_about, seen)), [photo.objects[name] for name in seen]
    from_word, from_last = attention_from(scene, prompts, seen), attention_from(scene, [*prompts, GENERAL])
    shares = (share_in_boxes(scene, each, boxes).tolist() for each in (from_word, relative(from_last)))
    return list(map(dict(zip(seen, zip(*shares, strict=True), strict=True)).get, names))


def weigh(teacher: Teacher, look: Look, questions: Sequence[Question], plus: Plus | None, yes_bias: float) -> Look:
    """The same `Look` with its weighings, from questions about photos that neither it nor `plus` learned from."""
    images = list(dict.fromkeys(question.image for question in questions))[:_WEIGHING_PHOTOS]
    questions = [question for question in questions if question.image in images]
    keys, labels = [(each.image, object_of(each)) for each in questions], [each.label for each in questions]
    shifts: dict[str, Intervention | None] = {"plain": None} | ({"plus": plus} if plus else {})
    work, depends_on = partial(_margins, LookAgain(look, None), shifts), [look.digest, plus and plus.digest]

    once = teacher.ask("Asking once", keys, partial(work, False), depends_on)
    first = {kind: [once[key][kind] for key in keys] for kind in shifts}
    alone = {kind: first_look(first[kind], labels, 0.0 if shift else yes_bias) for kind, shift in shifts.items()}
    unsure = [key for key in keys if any(alone[kind].is_unsure(once[key][kind]) for kind in shifts)]
    again = teacher.ask("Looking again", unsure, partial(work, True), depends_on)
    second = {kind: [again[key][kind] if key in again else None for key in keys] for kind in shifts}
    weighings = {kind: with_second_look(alone[kind], first[kind], second[kind], labels) for kind in shifts}
    return replace(look, weighings=weighings)


def _margins(
    decoder: LookAgain, shifts: Mapping[str, Intervention | None], again: bool, group: list[_Asked]
) -> list[list[dict[str, float]]]:
    """For each photo and object, its margin under each shift: in the whole photo, or `again` in its window."""
    asked = [
        (scene, [Inquiry(name, shift) for name in names for shift in shifts.values()]) for scene, names, _ in group
    ]
    windows = decoder.windows(asked) if again else [dict.fromkeys(own) for _, own in asked]
    found = decoder.margins([(scene, own) for (scene, _), own in zip(asked, windows, strict=True)])
    return [
        [{kind: own[Inquiry(name, shift)] for kind, shift in shifts.items()} for name in names]
        for (_, names, _), own in zip(group, found, strict=True)
    ]
