"""Everything that a user can set in the explorer, as one value."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import Head

type Text = Literal["prompt", "plain", "steered"]
type BoxMode = Literal["noise", "knockout"]


class Word(NamedTuple):
    """A word of the prompt or of one of the two replies."""

    text: str
    of: Text = "prompt"
    occurrence: int = 0


@dataclass(frozen=True)
class Controls:
    """docs/explorer.md says what each one does."""

    photo: str = ""
    prompt: str = ""
    max_new_tokens: int = 128
    method: str = "plain"
    alpha: float = 0.0
    beta: float = 0.0
    top_k: int = 1
    switched: frozendict[str, bool] = frozendict()
    head: Head = Head(0, 0)  # noqa: RUF009
    attending: str = "head"
    word: Word | None = None
    box: tuple[int, ...] | None = None
    box_mode: BoxMode = "noise"
    show: str = "accuracy"


NAMES = tuple(field.name for field in fields(Controls))


@dataclass(frozen=True)
class Limits:
    """The values that one explorer's controls can take."""

    choices: Mapping[str, Any]
    """The names that `photo`, `method`, `show` and `attending` may have. The first two grow."""
    heads: tuple[int, int]
    """The layers and heads that can be selected."""
    fitted: tuple[int, int] | None
    """Those that can be steered, if there is a fit."""

    def checked(self, name: str, value: Any) -> Any:
        """The value as `Controls` holds it, or an error that says what would do."""
        if name in ("alpha", "beta", "top_k", "switched") and self.fitted is None:
            raise InputError(f"{name} steers with a fit, and this explorer has none")
        layers, heads = self.fitted or self.heads
        match name, value:
            case "photo" | "method" | "show" | "attending", _:
                if not (isinstance(value, str) and value in self.choices[name]):
                    raise InputError(f"{name}={value!r}; choose from {list(self.choices[name])[:20]}")
                return value
            case "prompt", str():
                return value
            case "max_new_tokens", Integral() if int(value) >= 1:
                return int(value)
            case "alpha" | "beta", Real() if math.isfinite(value):
                return float(value)
            case "top_k", Integral() if 1 <= int(value) <= layers * heads:
                return int(value)
            case "switched", Mapping() if all(isinstance(on, bool) for on in value.values()):
                return frozendict({str(Head.within(head, (layers, heads))): on for head, on in value.items()})
            case "head", _:
                return Head.within(value, self.heads)
            case "word" | "box", None:
                return None
            case "word", str():
                return Word(value)
            case "word", [str(), str()] | [str(), str(), int()] if Word(*value).occurrence >= 0:
                check_choice("a word's text", value[1], Text)
                return Word(*value)
            case "box", [Real(), Real(), Real(), Real()] if all(map(math.isfinite, value)):
                x0, y0, x1, y1 = map(round, value)
                if x0 < x1 and y0 < y1:
                    return x0, y0, x1, y1
            case "box_mode", _:
                check_choice(name, value, BoxMode)
                return value
        wanted = {
            "prompt": "a text",
            "max_new_tokens": "a whole number from 1 on",
            "alpha": "a finite number",
            "beta": "a finite number",
            "top_k": f"a whole number from 1 to {layers * heads}",
            "switched": 'heads and whether each is on, as in {"L1H2": False}',
            "word": 'a word of the prompt, ("cup", "plain") or ("cup", "steered") for one of a reply, or None',
            "box": "x0, y0, x1, y1 in the photo's pixels, or None",
        }
        if name not in wanted:
            raise InputError(f"the explorer has no control {name!r}; it has {', '.join(NAMES)}")
        raise InputError(f"{name}={value!r:.80}; give {wanted[name]}")


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Some controls' values, as the page holds them."""
    return dict(json.loads(json.dumps(values, default=dict)))
