"""From photos with boxes to a `Look`: first the heads, and then the weights, on the photos that were held back."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ictlens.analysis.looking import attention_of
from ictlens.analysis.pointing import in_view, share_in_boxes, small_objects
from ictlens.core.answers import Window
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
from ictlens.methods.look_again.weighing import Weighing, first_look, with_second_look
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.pope import object_of
from ictlens.tasks.presence import question_about
from ictlens.tasks.yesno import Question

_POINTING_PHOTOS, _WEIGHING_PHOTOS = 32, 96
_SMALL = 0.1  # of the photo; any head finds a large object
_FEWEST_SMALL = 4

type _Named = Sequence[tuple[Scene, Sequence[str]]]


@dataclass(frozen=True)
class Teacher:
    """Runs the model on a fit's photos, and keeps each photo's result in `checkpoint`."""

    path: PrefixPath
    ids: Mapping[Path, ImageId]
    checkpoint: Path | None
    progress: bool

    def each_photo(
        self, what: str, names: Mapping[Path, Sequence[str]], work: Callable[[_Named], list[Any]], depends_on: Any
    ) -> dict[Path, Any]:
        """What `work` gives for each photo and the objects to ask about, as JSON values."""
        path, shared = self.path, [what, self.path.provenance.exact_digest, depends_on]

        def prepare(image: Path) -> Prepared[tuple[Scene, Sequence[str]]]:
            scene, suffixes = Scene(path, image, seed=0), [path.suffix(question_about(each)) for each in names[image]]
            return Prepared((scene, names[image]), Asked(scene.clean, suffixes).need(), scene.nbytes)

        store = JsonStore(self.checkpoint, [[shared, self.ids[image].digest, own] for image, own in names.items()])
        run_pooled(path, list(names), prepare, work, store, what, progress=self.progress)
        return dict(zip(names, store.results(), strict=True))


def find_heads(teacher: Teacher, photos: Sequence[Photo], made_from: Provenance) -> Look | None:
    """Score every head and layer on the first photos that have a small object. None if the model sees no box."""
    boxed = {photo.image: photo for photo in photos if any(photo.objects.values())}
    for max_area in (_SMALL, 1.0):
        found = ((image, small_objects(photo, max_area)) for image, photo in boxed.items())
        names = dict(
            islice(((image, own) for image, own in found if any(map(boxed[image].objects.get, own))), _POINTING_PHOTOS)
        )
        if len(names) >= _FEWEST_SMALL:
            break
    by_names = {id(own): boxed[image] for image, own in names.items()}

    def work(group: _Named) -> list[Any]:
        return [_shares(scene, by_names[id(own)], own) for scene, own in group]

    boxes = [[boxed[image].objects[name] for name in own] for image, own in names.items()]
    rows = [row for own in teacher.each_photo("Finding heads that point", names, work, boxes).values() for row in own]
    if not rows:
        return None
    heads, layers = (torch.tensor(each, device="cpu").mean(0) for each in zip(*rows, strict=True))
    return Look(heads, layers, made_from)


def _shares(scene: Scene, photo: Photo, names: Sequence[str]) -> list[Any]:
    """For each object in view, the share in its boxes of each head's attention and of each layer's relative one."""
    if not (names := in_view(scene, photo, names)):
        return []
    prompts, boxes = list(map(question_about, names)), [photo.objects[name] for name in names]
    asked = [(scene, prompts, names), (scene, [*prompts, GENERAL], None)]
    from_word, from_last = (attention_of([each], range(scene.path.host.shape[0]))[0] for each in asked)
    shares = (share_in_boxes(scene, each, boxes).tolist() for each in (from_word, relative(from_last)))
    return list(zip(*shares, strict=True))


def weigh(teacher: Teacher, look: Look, questions: Sequence[Question], plus: Plus | None, yes_bias: float) -> Look:
    """The same `Look` with its weighings, from questions about photos that neither it nor `plus` learned from."""
    images = list(dict.fromkeys(question.image for question in questions))[:_WEIGHING_PHOTOS]
    questions, names = [each for each in questions if each.image in images], defaultdict[Path, list[str]](list)
    for image, name in dict.fromkeys(asked := [(each.image, object_of(each)) for each in questions]):
        names[image].append(name)
    shifts: dict[str, Intervention | None] = {"plain": None} | ({"plus": plus} if plus else {})
    decoder, labels = LookAgain(look, None), [question.label for question in questions]

    def margins(what: str, wanted: Mapping[Path, Sequence[str]], again: bool) -> list[list[float | None]]:
        """For each shift, each question's margin."""
        work = partial(_margins, decoder, list(shifts.values()), again)
        found = teacher.each_photo(what, wanted, work, [look.digest, plus and plus.digest])
        by_name = {
            (image, name): each for image, own in found.items() for name, each in zip(wanted[image], own, strict=True)
        }
        return [[by_name[key][which] if key in by_name else None for key in asked] for which in range(len(shifts))]

    first = margins("Asking once", names, False)
    alone = [
        first_look(own, labels, yes_bias if shift is None else 0.0)
        for own, shift in zip(first, shifts.values(), strict=True)
    ]
    unsure = defaultdict[Path, list[str]](list)
    for image, name in dict.fromkeys(
        key for key, *own in zip(asked, *first, strict=True) if any(map(Weighing.is_unsure, alone, own, strict=True))
    ):
        unsure[image].append(name)
    second = margins("Looking again", unsure, True)
    weighings = [with_second_look(*each, labels) for each in zip(alone, first, second, strict=True)]
    return replace(look, weighings=dict(zip(shifts, weighings, strict=True)))


def _margins(decoder: LookAgain, shifts: Sequence[Intervention | None], again: bool, group: _Named) -> list[Any]:
    """For each photo and object, its margin under each shift: in the whole photo, or `again` in its window."""
    asked = [(scene, [Inquiry(name, shift) for name in names for shift in shifts]) for scene, names in group]
    windows: list[dict[Inquiry, Window | None]] = (
        decoder.windows(asked) if again else [dict.fromkeys(own) for _, own in asked]
    )
    found = decoder.margins([(scene, own) for (scene, _), own in zip(asked, windows, strict=True)])
    return [
        [[own[Inquiry(name, shift)] for shift in shifts] for name in names]
        for (_, names), own in zip(group, found, strict=True)
    ]
