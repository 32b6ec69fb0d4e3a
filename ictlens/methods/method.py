"""What a method is."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from ictlens.core.answers import Answer, has_thinking
from ictlens.core.errors import InputError
from ictlens.core.image_files import images_in
from ictlens.core.photo_ids import ImageId
from ictlens.core.provenance import Provenance
from ictlens.core.shift import Shift
from ictlens.engine.decoder import Decoder
from ictlens.engine.rules import LogitRule, Rule
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.hooks import Checker, Hooks, as_intervention, made_from, transferred

GREEDY: tuple[Decoder, ...] = (Stepwise(),)


@dataclass(frozen=True, eq=False)
class Method:
    """A way to answer: hooks, a rule that combines logits, a check on replies, a way to decode, or several of these.

    >>> def louder(z, hook):
    ...     z[:, -1] *= 1.1
    >>> Method("mine", [("blocks.3.attn.hook_z", louder)]).name
    'mine'
    """

    name: str
    shift: Any = None
    """A `Shift`, any list of `fwd_hooks`, or a function that builds one of these for each `Example`."""
    decoders: tuple[Decoder, ...] = GREEDY
    """With several (sampling seeds), the result is their mean, with its spread."""
    yes_bias: float | None = None
    """Answer yes if the yes/no margin plus this is positive, and no otherwise."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Its settings, which become columns of its rows of results."""
    _: KW_ONLY
    rule: InitVar[Rule | None] = None
    """A `LogitRule`: side passes, and how their logits combine with the main pass's."""
    check: InitVar[Checker | None] = None
    """A function that gives a `Check` for each `Example` whose reply is to be checked, and else None."""
    fitted_on: Iterable[Any] = ()
    """The photos, questions, image files or folder that it was fitted or tuned on. `evaluate` leaves them out."""
    version: int = 1
    """Raise it when the method changes, so that old answers are never mixed with new."""
    control: bool = False
    """Whether it is there to compare others with, and so gets no controls and no verdict of its own."""
    ablation_of: Shift | None = None
    """The whole shift that this one is a part of. One random control then serves for both."""

    def __post_init__(self, rule: Rule | None, check: Checker | None) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[^\W_][\w .,=+-]*", self.name)):
            raise InputError(f"a method's name also names files, so {self.name!r} will not do")
        shift, seen = as_intervention(self.shift), self.fitted_on or ()
        vars(self).update(
            shift=shift if check is None else Hooks((shift,) * (shift is not None), check),
            decoders=tuple(self.decoders if rule is None else _with_rule(self.name, self.decoders, rule)),
            fitted_on=tuple(seen if isinstance(seen, Iterable) and not isinstance(seen, str) else [seen]),
        )
        for decoder in self.decoders:
            if hasattr(decoder, "accepts") and not decoder.accepts(self.shift):
                raise InputError(f"{self.name!r}: a beam search combines with a constant shift only")

    @cached_property
    def provenance(self) -> Provenance:
        """The model, preprocessing and photos that it was made from, as far as they are known."""
        given = [getattr(each, "image", each) for each in self.fitted_on]
        if not all(isinstance(each, ImageId | str | Path) for each in given):
            raise InputError("fitted_on takes photos, questions, image files or a folder")
        paths = {Path(each) for each in given if not isinstance(each, ImageId)}
        files = {image for path in paths for image in (images_in(path) if path.is_dir() else [path])}
        own = made_from(self.shift).joined(made_from(self.decoders[0]))
        known = {each for each in given if isinstance(each, ImageId)}
        return replace(own, photos=own.photos | known | set(map(ImageId.of, files)))

    @property
    def is_plain(self) -> bool:
        """Whether it is greedy decoding and nothing more."""
        return self.shift is None and self.decoders == GREEDY and self.yes_bias is None

    def transferred(self) -> Method:
        """The same method, which any model of the right shape accepts."""
        if self.control and self.yes_bias is not None:  # a number that was tuned on another model is no control
            return replace(self, yes_bias=None, details={"cross_fitted": True})
        decoders = tuple(map(transferred, self.decoders))
        return replace(
            self, shift=transferred(self.shift), decoders=decoders, ablation_of=transferred(self.ablation_of)
        )

    def finish(self, answer: Answer) -> Answer:
        """The method's answer, given its decoder's."""
        if self.yes_bias is None or answer.margin is None or has_thinking(answer.text):
            return answer
        margin = answer.margin + self.yes_bias
        return Answer("Yes" if margin > 0 else "No", margin, encodes=answer.encodes)

    def __add__(self, other: Method) -> Method:
        """Both at once: the hooks of both, with the rule and the decoding that either has."""
        name, both = f"{self.name}+{other.name}", (self, other)
        if any(
            each.yes_bias is not None or (each.control and each.shift is None and not _wraps(each)) for each in both
        ):
            raise InputError(f"{name!r}: plain, the yes-bias and other controls stand alone")
        if outer := [each for each in both if _wraps(each)]:
            if len(outer) > 1:
                raise InputError(f"{name!r}: both look at the photo again, each in its own way; choose one")
            first, second = (_unwrapped(each) if each in outer else each for each in both)
            joined, wrapper = first + second, cast(Any, outer[0].decoders[0])
            return replace(
                joined,
                decoders=tuple(replace(wrapper, inner=each) for each in joined.decoders),
                control=self.control or other.control,
            )
        shifts = [each.shift for each in both if each.shift is not None]
        greedy, rest = both if _is_greedy(self) else both[::-1]
        if not _is_greedy(greedy):
            raise InputError(f"{name!r}: these are two ways to decode; choose one")
        theirs = {f"{other.name}_{key}" if key in self.details else key: each for key, each in other.details.items()}
        return Method(
            name,
            Hooks(tuple(shifts)) if len(shifts) > 1 else next(iter(shifts), None),
            rest.decoders,
            details={**self.details, **theirs},
            rule=getattr(greedy.decoders[0], "rule", None),
            fitted_on=(*self.fitted_on, *other.fitted_on),
            version=self.version + other.version - 1,
            control=self.control or other.control,
            ablation_of=self.ablation_of or other.ablation_of,
        )


def _wraps(method: Method) -> bool:
    return hasattr(method.decoders[0], "inner")


def _unwrapped(method: Method) -> Method:
    return replace(method, decoders=tuple(cast(Any, each).inner for each in method.decoders), control=False)


def _is_greedy(method: Method) -> bool:
    return [isinstance(each, Stepwise) and each.sample_seed is None for each in method.decoders] == [True]


def _with_rule(name: str, decoders: Iterable[Decoder], rule: Rule) -> Iterable[Decoder]:
    if not all(hasattr(rule, part) for part in ("sides", "combine", "cutoff")):
        raise InputError(f"{name!r}: rule= takes LogitRule([SidePass, ...], function), not a {type(rule).__name__}")
    rule = rule if isinstance(rule, Hashable) else LogitRule(rule.sides, rule.combine, rule.cutoff)
    for decoder in decoders:
        if not isinstance(decoder, Stepwise) or decoder.rule:
            raise InputError(f"{name!r}: a rule on logits combines neither with a beam search nor with another rule")
        yield Stepwise(decoder.sample_seed, rule)
