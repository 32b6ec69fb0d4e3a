"""`look-again` and its control, as methods."""

import math

from ictlens.core.errors import InputError
from ictlens.methods.ict.fit import ICT
from ictlens.methods.look_again.decoder import LookAgain
from ictlens.methods.method import Method
from ictlens.methods.registry import register


@register("look-again", grid={"unsure": (0, 0.5, 1, 2, 100)})
def look_again(steering: ICT, unsure: float = 1.0) -> Method:
    """`unsure` widens or narrows the range of first answers that get a second look; at 0 none does."""
    if not 0 <= unsure < math.inf:
        raise InputError(f"look-again takes unsure from 0 on, not {unsure!r}")
    return Method("look-again", decoders=(LookAgain(steering.require_look(), steering.plus, unsure),))


@register("random-window")
def random_window(steering: ICT, seed: int = 0) -> Method:
    """The same second look, at a random place."""
    return Method(
        "random-window", decoders=(LookAgain(steering.require_look(), steering.plus, seed=seed),), control=True
    )
