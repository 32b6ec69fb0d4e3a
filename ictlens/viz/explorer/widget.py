"""The explorer in a notebook."""

from collections.abc import Mapping
from typing import Any

import anywidget
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.interventions import FwdHooks, Intervention
from ictlens.evaluation.ask import Answers
from ictlens.methods.choosing import Fit
from ictlens.methods.method import GREEDY, Method
from ictlens.methods.plus.objects import Said
from ictlens.viz.explorer import bundle
from ictlens.viz.explorer.controls import NAMES
from ictlens.viz.explorer.parts import Part
from ictlens.viz.explorer.session import Session


class Explorer(anywidget.AnyWidget):
    """What `explore` returns. Each control is an attribute that can be read and set, and the page follows."""

    _esm = bundle.script()
    _css = bundle.style()

    def __init__(self, session: Session) -> None:
        self._session = session
        super().__init__()
        session.subject.explorer = self
        session.listeners.append(self.send)
        self.on_msg(lambda _, message, buffers: session.receive(message))

    def __getattr__(self, name: str) -> Any:
        if name not in NAMES:
            raise AttributeError(f"an explorer has no {name!r}")
        return getattr(self._session.controls, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "method":
            self._session.offer(value)
        elif name in NAMES:
            self._session.change({name: value})
        elif name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:  # or a slip of the pen would look like a control that does nothing
            raise InputError(f"the explorer has no control {name!r}; it has {', '.join(NAMES)}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *NAMES]

    @property
    def fit(self) -> Fit | None:
        return self._session.subject.fit

    @property
    def methods(self) -> Mapping[str, Method]:
        """The methods in the page's list, each at its own setting."""
        return frozendict(self._session.subject.methods)

    def image(self, name: str | None = None) -> Image.Image:
        """A photo of the page's list, upright; by default the chosen one."""
        subject = self._session.subject
        return subject.image(subject.limits.checked("photo", self.photo if name is None else name))

    def as_method(self) -> Method:
        """What the controls now stand for, for `ask` or `evaluate`."""
        return self._session.subject.method(self._session.controls)

    def shift(self) -> Intervention | None:
        """The intervention that the controls now stand for. A method that is more than its hooks is refused."""
        if (method := self.as_method()).decoders != GREEDY or method.yes_bias is not None:
            raise InputError(
                f"{method.name} is more than a list of hooks; give explorer.as_method() to ask or evaluate"
            )
        return method.shift

    def hooks(self) -> FwdHooks:
        """`fwd_hooks` for what the controls now stand for. It does not wait for the model."""
        return [] if (shift := self.shift()) is None else shift.hooks()

    @property
    def answers(self) -> Answers:
        """The two replies, as `ask` gives them. It waits until they are written, and raises what went wrong."""
        return self._settled()["both"].result

    @property
    def boxed(self) -> Said | None:
        """The plain reply with the box noised or knocked out; None if there is no box."""
        return self._settled()["boxed"].result

    @property
    def attention(self) -> Float[Tensor, "image_token"]:
        """The attention that is drawn on the photo."""
        return self._settled()["attention"].result

    @property
    def heatmap(self) -> Any:
        """What the tool behind the heatmap returned, such as `Effects`; None for the fit's own heatmaps."""
        return self._settled()["map"].result

    def _settled(self) -> Mapping[str, Part]:
        if self._session.subject.live is None:
            raise InputError("this explorer has no model, and so no answers")
        return self._session.settled()

    def code(self) -> str:
        """The lines that "Copy as code" gives. It waits until the view is complete."""
        return str(self._session.settled()["code"].result)

    def close(self) -> None:
        self._session.close()
        super().close()
