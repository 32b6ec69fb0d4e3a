"""The explorer's state. The browser changes the controls; Python answers in `grids`, `panel` and `answers`."""

import io
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import anywidget
import traitlets
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.effects import HeadEffects
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.core.images import ImageLike, data_uri, open_file, shrunk
from ictlens.core.interventions import FwdHooks, Intervention
from ictlens.methods.choosing import learned
from ictlens.methods.ict.dials import ADJUSTABLE, Dialled, dialled
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.levels import LEVELS
from ictlens.viz.grids import SHOWN, Grid, effect_grid, fit_grid
from ictlens.viz.look import SERIES
lazy from ictlens.viz.explorer.live import Live


def _synced(trait: Any) -> Any:
    return trait.tag(sync=True)


def _rounded(values: Float[Tensor, "..."]) -> Any:
    return values.cpu().double().round(decimals=4).tolist()


def _plain(grid: Grid) -> dict[str, Any]:
    return {**vars(grid), "panels": {name: _rounded(values) for name, values in grid.panels.items()}}


class Explorer(anywidget.AnyWidget):
    """What `explore` returns. Its controls can be read and set from Python, and `hooks()` follows them."""

    _esm = Path(__file__).with_name("explorer.js")
    _css = Path(__file__).with_name("explorer.css")

    head = _synced(traitlets.Any())
    """The selected head, as (layer, head)."""
    method = _synced(traitlets.Unicode(ADJUSTABLE))
    alpha = _synced(traitlets.Float())
    beta = _synced(traitlets.Float())
    top_k = _synced(traitlets.Int(1))
    toggled = _synced(traitlets.List())
    """Heads switched by hand: off if they are among the top K, and on at both levels if not."""
    photo = _synced(traitlets.Unicode())
    prompt = _synced(traitlets.Unicode())

    about = _synced(traitlets.Dict())
    grids = _synced(traitlets.Dict())
    photos = _synced(traitlets.List())
    picture = _synced(traitlets.Unicode())
    marked = _synced(traitlets.List())
    panel = _synced(traitlets.Dict())
    answers = _synced(traitlets.Dict())
    handled = _synced(traitlets.Int())
    """Counts the changes that were dealt with, so that the browser can dim an answer that is out of date."""

    def __init__(
        self,
        ict: ICT,
        live: Live | None = None,
        images: dict[str, ImageLike] | None = None,
        prompt: str = "",
        transfer: bool = False,
    ) -> None:
        self._fit, self._live, self._images, self._transfer = ict, live, images or {}, transfer
        self._done: dict[str, Any] = {}
        setting, grid = ict.setting, ict.image.accuracy.shape
        reach = 2 * max(abs(setting.alpha), abs(setting.beta), ict.alpha_for(1, setting.top_k), 0.5)
        super().__init__(
            about={
                "model": ict.model.name,
                "grid": list(grid),
                "reach": reach,
                "live": live is not None,
                "methods": learned(ict, transfer=transfer)[::-1],
                "colours": SERIES,
            },
            grids={show: _plain(fit_grid(ict, show)) for show in SHOWN},
            head=list(ict.object.top_heads(1)[0]),
            alpha=setting.alpha,
            beta=setting.beta,
            top_k=setting.top_k,
            photos=list(self._images),
            photo=next(iter(self._images), ""),
            prompt=prompt,
        )
        self._refresh()
        self.observe(self._changed, ["head", "method", "alpha", "beta", "top_k", "toggled", "photo", "prompt"])
        self.on_msg(self._uploaded)

    @traitlets.validate("head")
    def _valid_head(self, proposal: Any) -> list[int]:
        return list(Head.within(proposal["value"], self._fit.image.accuracy.shape))

    @traitlets.validate("method")
    def _valid_method(self, proposal: Any) -> str:
        if proposal["value"] not in (known := learned(self._fit, transfer=self._transfer)):
            raise InputError(f"method={proposal['value']!r}; this steering, on this model, has {' and '.join(known)}")
        return proposal["value"]

    def _dialled(self) -> Dialled:
        return dialled(self._fit, self.method, self.alpha, self.beta, self.top_k, self.toggled)

    def shift(self) -> Intervention:
        """The intervention that the sliders and clicked heads now select."""
        shift: Any = self._dialled().shift
        return shift.transferred() if self._transfer else shift

    def hooks(self) -> FwdHooks:
        """`fwd_hooks` for what the controls now stand for."""
        return self.shift().hooks()

    def _changed(self, _: Any) -> None:
        try:
            self._refresh()
        except InputError as error:
            self._done.pop("answer", None)
            self.answers = {"error": str(error)}
        finally:
            self.handled += 1

    def _uploaded(self, _: Any, message: dict[str, Any], buffers: list[Any]) -> None:
        name = f"{len(self._images) + 1}. {message['name']}"
        try:
            self._images[name] = open_file(io.BytesIO(buffers[0]), message["name"])
        except InputError as error:
            self.answers = {**self.answers, "error": str(error)}
        else:
            self.photos, self.photo = list(self._images), name

    def _stale(self, step: str, *state: Any) -> bool:
        return self._done.get(step) != state

    def _refresh(self) -> None:
        """Redo only the steps whose controls have changed."""
        shift, live, scene = cast(Any, self.shift()), self._live, (self.photo, self.prompt)
        with self.hold_sync():
            self.marked = [sorted(map(list, heads)) for heads in self._dialled().heads]
            if live and self._stale("photo", self.photo):
                if self.photo not in self._images:
                    raise InputError(f"there is no photo {self.photo!r}; choose from {self.photos[:10]}")
                live.show(self._images[self.photo])
                self.picture, self._done = data_uri(shrunk(live.scene.image, 480)), {"photo": (self.photo,)}
            if live and self._stale("prompt", *scene):
                self._done.pop("prompt", None)
                live.ask(self.prompt)
                self._done["prompt"] = scene
                if self._fit.origin.recipe.site == "z":
                    effect = (live.gradient * self._fit.object.shift).sum(-1)
                    about = "each head steered by its object-level shift, on this photo and prompt; linear estimate"
                    self.grids = {**self.grids, "effect": _plain(effect_grid(HeadEffects(effect, about)))}
            if live and self._stale("answer", *scene, shift.digest):
                both = {"plain": live.plain, "steered": live.answer(shift)}
                self.answers, self._done["answer"] = {k: asdict(v) for k, v in both.items()}, (*scene, shift.digest)
            if self._stale("panel", *scene, *self.head):
                self.panel, self._done["panel"] = self._panel(Head(*self.head)), (*scene, *self.head)

    def _panel(self, head: Head) -> dict[str, Any]:
        levels = [getattr(self._fit, level) for level in LEVELS]
        panel: dict[str, Any] = {
            "head": list(head),
            "levels": [
                {
                    "rank": level.top_heads(level.accuracy.numel()).index(head) + 1,
                    "points": _rounded(level.along_shift(head)),
                    "photos": level.sample,
                }
                for level in levels
            ],
        }
        if self._live and self._fit.origin.recipe.site == "z":
            share, density = self._live.attention(head)
            panel["attention"] = {"share": share, "density": (density / density.max() * 99).nan_to_num().int().tolist()}
        return panel
