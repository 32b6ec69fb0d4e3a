"""What a fit, a shift, stored activations or stored answers came from, and whether that is what is here now."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.model_id import ModelId
from ictlens.core.photo_ids import ImageId

SWITCHES = ("tiling", "pad", "max_pixels")
"""The parts of preprocessing that `HookedLVLM` can set. The rest belong to the image processor."""


class Difference(NamedTuple):
    """One way in which two provenances disagree, and what the user can do about it."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class Provenance:
    """The model, preprocessing, prompt and photos that something was made from. An empty field matches any value."""

    model: ModelId | None = None
    preprocessing: Mapping[str, Any] = field(default=frozendict(), hash=False)
    """The switches `tiling` and `pad`, and the image processor's settings."""
    prompt: str | None = None
    """The name of the instruction that followed yes/no questions."""
    photos: frozenset[ImageId] = field(default=frozenset(), repr=False)
    """The photos that were seen, which `evaluate` leaves out."""
    exact: Mapping[str, Any] = field(default=frozendict(), hash=False)
    """What else stored outputs depend on: the dtype, a hash of the weights' bytes, torch hooks, the chat template."""

    @property
    def switches(self) -> dict[str, Any]:
        """The `tiling`, `pad` and `max_pixels` arguments that prepare images as they were."""
        found = {name: self.preprocessing[name] for name in SWITCHES if name in self.preprocessing}
        size = self.preprocessing.get("size")
        if isinstance(size, Mapping) and size.get("shortest_edge") and size.get("longest_edge"):
            found["max_pixels"] = size["longest_edge"]  # under this name Qwen's processors hold the checkpoint's own
        return found

    @property
    def exact_digest(self) -> str:
        """A hash of all that a pass's output depends on besides its input."""
        return digest(dict(self.exact), dict(self.preprocessing))[:16]

    def for_any_model(self) -> Provenance:
        """A copy without the model and preprocessing, for transferred steering. The photos and the prompt stay."""
        return Provenance(prompt=self.prompt, photos=self.photos)

    def differences(self, now: Provenance, *, exact: bool = False) -> Iterator[Difference]:
        """How `now` differs from this, the gravest first.

        For steering, a checkpoint in another dtype or quantised is the same model. With `exact`, which is for
        stored answers and activations, it is not, and the prompt counts too.
        """
        if self.model and now.model and (cause := self.model.difference(now.model)):
            remedy = "to try it all the same, pass transfer=True (--transfer)"
            if self.model.shape != now.model.shape:
                remedy = "fit this model afresh, or use `ictlens transfer`"
            yield Difference(f"was made with {self.model}, but {now.model} is another model: {cause}", remedy)
        changed = chain(_changed(self.switches, now.switches), _changed(self.preprocessing, now.preprocessing))
        for name, before, after in {each[0]: each for each in changed}.values():
            model = (now.model or self.model or ModelId("...", (), ())).name
            remedy = f"load the model with HookedLVLM.from_pretrained({model!r}, {name}={before})"
            if name not in SWITCHES:
                remedy = f"set model.processor.image_processor.{name} = {before!r}"
            yield Difference(f"was made with {name}={before}, but images are now prepared with {name}={after}", remedy)
        if exact:
            was, is_now = ({"prompt": each.prompt, **each.exact} for each in (self, now))
            for name, before, after in _changed(was, is_now):
                yield Difference(f"had {name} {before!r}, not {after!r}", f"use the same {name}")

    def require(self, now: Provenance, what: str, *, exact: bool = False, remedy: str | None = None) -> None:
        """Raise an `InputError` about `what` if `now` differs. `remedy` replaces the usual advice."""
        if difference := next(self.differences(now, exact=exact), None):
            raise InputError(f"{what} {difference.cause}; {remedy or difference.remedy}")

    def joined(self, other: Provenance) -> Provenance:
        """The provenance of something made from both, which must be of one model."""
        self.require(other, "one of the two", remedy="only what comes from one model can be combined")
        preprocessing = {**other.preprocessing, **self.preprocessing}
        return replace(
            self, model=self.model or other.model, preprocessing=preprocessing, photos=self.photos | other.photos
        )

    def to_json(self) -> dict[str, Any]:
        """JSON values."""
        return {
            "model": self.model and self.model.to_json(),
            "preprocessing": dict(self.preprocessing),
            "prompt": self.prompt,
            "photos": [asdict(photo) for photo in sorted(self.photos, key=lambda photo: (photo.name, photo.digest))],
            "exact": dict(self.exact),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Provenance:
        """The inverse of `to_json`."""
        model = stored["model"] and ModelId.from_json(stored["model"])
        photos = frozenset(ImageId(**photo) for photo in stored["photos"])
        return cls(model, stored["preprocessing"], stored["prompt"], photos, stored["exact"])


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name, value in before.items():
        if value is not None and after.get(name) not in (None, value):
            yield name, value, after[name]
