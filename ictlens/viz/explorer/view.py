"""Which parts the view has, and the order in which they are made."""

from functools import partial
from typing import Any

from ictlens.core.templating import method_in_words
from ictlens.methods.ict.dials import ADJUSTABLE
from ictlens.viz.explorer import fitted
from ictlens.viz.explorer.parts import Step
from ictlens.viz.explorer.script import script
from ictlens.viz.explorer.subject import Subject
from ictlens.viz.explorer.uploads import MAX_BYTES
lazy from ictlens.viz.explorer.looking import Looking
lazy from ictlens.viz.explorer.replies import Replies


class View:
    """`quick` steps need no model, and are made with each change. `slow` ones follow, the most awaited first."""

    def __init__(self, subject: Subject) -> None:
        self._subject, fit = subject, subject.fit
        self.quick: dict[str, Step] = {
            "marks": partial(fitted.marks, subject),
            "panel": partial(fitted.panel, subject),
            "fitted": partial(fitted.heatmap, subject),
        }
        self.slow: dict[str, Step] = {}
        if subject.live:
            replies = Replies(subject, subject.live)
            looking = Looking(subject, subject.live, replies.scene)
            self.quick["words"] = replies.words
            self.slow = {
                "picture": replies.picture,
                "plain": replies.plain,
                "steered": replies.steered,
                "both": replies.both,
                "boxed": replies.boxed,
                "attention": looking.attention,
                "map": looking.heatmap,
            }
        self.slow["code"] = partial(script, subject, [*self.slow, "fitted", "panel"])
        self.names = [*self.quick, *self.slow]
        self._reach = fit and 2 * max(
            abs(fit.setting.alpha), abs(fit.setting.beta), fit.alpha_for(1, fit.setting.top_k), 0.5
        )

    def about(self) -> dict[str, Any]:
        """What a page needs besides the controls and the parts."""
        subject, fit, live = self._subject, self._subject.fit, self._subject.live
        return {
            "model": live.model.cfg.model_name if live else fit and fit.model.name,
            "live": live is not None,
            "parts": self.names,
            "choices": {name: list(each) for name, each in subject.limits.choices.items()},
            "meanings": {name: method_in_words(name) for name in subject.methods},
            "heads": list(subject.limits.heads),
            "fitted": fit and list(fit.image.accuracy.shape),
            "of_heads": subject.of_heads,
            "adjustable": list(ADJUSTABLE),
            "reach": self._reach,
            "max_upload": MAX_BYTES,
        }
