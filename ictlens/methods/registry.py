"""The methods that can be evaluated, by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.interventions import Intervention
from ictlens.engine.decoder import Decoder
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.ict.fit import ICT
from ictlens.methods.opera import OPERA
from ictlens.methods.vcd import VCD

WITH_STEERING = ("plain", "ict", "ict-image", "ict-object", "yes-bias", "random-shift")
PLUS = "ict-plus"

_ABLATIONS: dict[str, dict[str, Any]] = {
    "ict": {},
    "ict-image": {"beta": 0.0},
    "ict-object": {"alpha": 0.0},
}
_SHIFTS = (*_ABLATIONS, "random-shift", PLUS)
_DECODINGS = ("sampled", "vcd", "opera")
_SAMPLES = 3


@dataclass(frozen=True, eq=False)
class Method:
    """A way to answer: a shift, a way to decode, or both.

    >>> Method("gentle-vcd", decoders=(Stepwise(vcd=VCD(alpha=0.5)),)).name
    'gentle-vcd'
    """

    name: str
    shift: Intervention | None = None
    decoders: tuple[Decoder, ...] = (Stepwise(),)
    """With several (sampling seeds), the result is their mean, with its spread."""
    yes_bias: float | None = None
    """Answer yes if the yes/no margin plus this is positive, and no otherwise."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Extra columns for its rows of results."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^\W_][\w .,=+-]*", self.name):
            raise InputError(f"a method's name also names files, so {self.name!r} will not do")

    def finish(self, answer: Answer) -> Answer:
        """The method's answer, given its decoder's."""
        if self.yes_bias is None or answer.margin is None:
            return answer
        margin = answer.margin + self.yes_bias
        return Answer("Yes" if margin > 0 else "No", margin)


def resolve(
    wanted: Sequence[str | ICT | Method] | None, steering: ICT | None, *, transfer: bool, seed: int
) -> tuple[list[Method], ICT | None]:
    """The methods to run, with the controls added if ICT is among them, and the steering that they use."""
    if isinstance(wanted, str | ICT | Method):
        wanted = [wanted]
    given = dict.fromkeys(each for each in [steering, *(wanted or [])] if isinstance(each, ICT))
    if len(given) > 1:
        raise InputError("give one ICT per evaluation; for other settings add Method(name, ict.shift(...))")
    steering = next(iter(given), None)
    items = [
        "ict" if isinstance(each, ICT) else each.strip().lower() if isinstance(each, str) else each
        for each in wanted or (WITH_STEERING if steering else ["plain"])
    ]
    parts = {part for item in items if isinstance(item, str) for part in item.split("+")}
    if parts & {*_ABLATIONS, PLUS}:
        items = ["plain", *items, "yes-bias", *["random-shift"] * bool(parts & set(_ABLATIONS))]
    methods = []
    for item in dict.fromkeys(items):
        if not isinstance(item, str | Method):
            raise InputError(f"a method is a name, an ICT or a Method(name, shift), not a {type(item).__name__}")
        methods.append(item if isinstance(item, Method) else named(item, steering, transfer=transfer, seed=seed))
    if len({method.name.lower() for method in methods}) < len(methods):
        raise InputError("two methods have the same name")
    return methods, steering


def check_name(name: str, *, has_steering: bool) -> None:
    """Refuse a name that is no method, or one that needs steering when there is none."""
    parts = name.strip().lower().split("+")
    shifts, decodings = (
        [part for part in parts if part in _SHIFTS],
        {part for part in parts if part in _DECODINGS},
    )
    composed = len(shifts) + len(decodings) == len(parts) and len(shifts) <= 1
    if parts not in (["plain"], ["yes-bias"]) and not composed:
        raise InputError(
            f"unknown method {name!r}; choose from {', '.join((*WITH_STEERING, PLUS, *_DECODINGS))}, "
            f"or join a shift and a decoding, as in ict+vcd"
        )
    if "opera" in decodings and (len(decodings) > 1 or PLUS in parts):
        raise InputError(f"{name!r}: OPERA is a beam search, and combines with a constant shift only")
    if not has_steering and (shifts or parts == ["yes-bias"]):
        raise InputError(f"method {name!r} needs fitted steering; pass steering= (--steering)")


def named(name: str, steering: ICT | None, *, transfer: bool, seed: int) -> Method:
    """The method that a name stands for."""
    check_name(name, has_steering=steering is not None)
    parts = name.split("+")
    vcd = VCD() if "vcd" in parts else None
    seeds = range(seed, seed + _SAMPLES) if "sampled" in parts else [None]
    method = Method(name, decoders=(OPERA(),) if "opera" in parts else tuple(Stepwise(each, vcd) for each in seeds))
    kind = next((part for part in parts if part in _SHIFTS), None)
    if steering and name == "yes-bias":
        return replace(method, yes_bias=steering.tuning.yes_bias, details={"yes_bias": steering.tuning.yes_bias})
    if steering and kind == PLUS:
        return replace(method, shift=steering.require_plus())
    if steering and kind:
        ict = replace(steering, setting=replace(steering.setting, **_ABLATIONS.get(kind, {})))
        shift = ict.shift(transfer=transfer)
        shift = shift.randomised(seed=seed) if kind == "random-shift" else shift
        return replace(method, shift=shift, details=asdict(ict.setting))
    return method
