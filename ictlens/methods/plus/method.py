"""`ict-plus` as a method."""

from ictlens.methods.ict.fit import ICT
from ictlens.methods.method import Method
from ictlens.methods.registry import register


@register("ict-plus")
def ict_plus(steering: ICT) -> Method:
    """It corrects answers about presence, and checks descriptions."""
    return Method("ict-plus", steering.require_plus(), version=2)
