"""The steps that look inside the model: a word's attention on the photo, and the heatmaps that need a run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.causal.heads import causal_effects
from ictlens.analysis.causal.knockout import knockout
from ictlens.analysis.causal.metrics import log_prob, logit_diff
from ictlens.analysis.causal.patching import patch
from ictlens.analysis.pointing import Pointing, pointing_heads
from ictlens.analysis.results import Effects
from ictlens.core.answers import Task
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.data.samples import sample_photos
from ictlens.engine.example import Example
from ictlens.engine.noise import noised_inputs
from ictlens.engine.scene import Scene
from ictlens.evaluation.attention import Place, attention_at, count_word
from ictlens.methods.method import GREEDY
from ictlens.models.geometry import spread
from ictlens.models.inputs import Inputs
from ictlens.models.spelling import words_in
from ictlens.viz.explorer.fitted import drawn
from ictlens.viz.explorer.live import Live
from ictlens.viz.explorer.parts import Made, Reading
from ictlens.viz.explorer.script import call, quoted, with_fit
from ictlens.viz.explorer.subject import PLAIN, Subject
from ictlens.viz.grids import change_grid, effect_grid, pointing_grid

_CELLS = 96  # a multiple of the usual grids of tokens, so that their edges stay sharp
_SMALL = 0.15  # larger objects catch any head's attention


class Looking:
    """`attention` and `heatmap` are steps."""

    def __init__(self, subject: Subject, live: Live, scene: Callable[[Reading], Scene]) -> None:
        self._subject, self._live, self._model, self._scene = subject, live, live.model, scene

    def _inputs(self, now: Reading, reply: str | None = None) -> Inputs:
        return self._model.prepare(Example(self._scene(now), now.prompt, Task(1)).inputs, reply=reply)

    def _place(self, now: Reading) -> Place:
        """The chosen word; or the prompt's last token, if there is none or its text has it no longer."""
        if (word := now.word) is None:
            return Place()
        said = None if word.of == "prompt" else now.part(word.of).result
        reply = said and (said.draft or said).text  # which is what the model wrote
        found = word.occurrence < count_word(word.text, now.prompt if reply is None else reply)
        return Place(word.text, word.occurrence, reply) if found else Place()

    def _weights(self, now: Reading) -> tuple[Float[Tensor, "layer head image_token"], str, str]:
        """Every head's attention from the chosen word; words for where that is; and the code that gives it."""
        scene, prompt, place, subject = self._scene(now), now.prompt, self._place(now), self._subject
        method, key, where = subject.methods[PLAIN], None, "from the prompt's last token"
        options: dict[str, Any] = {}
        if place.word:
            options = {"word": quoted(place.word)} | ({"occurrence": place.occurrence} if place.occurrence else {})
            where = f"from “{place.word}” in the prompt"
        if place.reply:
            options["reply"] = f"answers.{now.word.of}{'.draft' * bool(now.part(now.word.of).result.draft)}.text"
            where = f"as the plain model wrote “{place.word}”"
        if place.reply and now.word.of == "steered":
            method, key = subject.method(now), (now.method, subject.dials(now))
            options, where = options | with_fit(subject, method="method"), f"as {now.method} wrote “{place.word}”"
            if method.decoders != GREEDY:
                where = f"for {now.method}'s “{place.word}”, in a pass on the photo as it is"
        weights = self._live.kept(
            ("attention", now.photo, prompt, place, key),
            lambda: attention_at(scene, prompt, place, method),
            now,
        )
        return weights, where, f"attention = {call('word_attention', **options)}  # [layer, head, image token]"

    def attention(self, now: Reading) -> Made:
        """Where the selected head looks; or on average those that point, or all."""
        every, where, code = self._weights(now)
        weights, who, which = every.mean((0, 1)), "all heads looked", "attention.mean((0, 1))"
        if now.attending == "pointing":
            weights = torch.stack([every[head] for head in self._subject.pointers]).mean(0)
            who = f"the {len(self._subject.pointers)} heads that point best looked"
            which = "sum(attention[head] for head in fit.look.heads) / len(fit.look.heads)"
        elif now.attending == "head":
            head = Head.within(now.head, every.shape[:2])
            weights, who, which = every[head], f"{head} looked", f"attention[{head.layer}, {head.head}]"
        at = self._model.positions(self._inputs(now))
        density = _density(weights, at.boxes[at.image].cpu(), self._scene(now).image.size)
        value = {
            "title": f"Where {who} {where}",
            "share": float(weights.sum()),
            "peak": float(density.max()),
            "density": (density / density.max() * 99).nan_to_num().round().int().tolist(),
        }
        return Made(value, f"{code}\nviz.on_image({which}, model, image=photo).show()", weights)

    def heatmap(self, now: Reading) -> Made:
        """The chosen heatmap, if it needs the model."""
        step = {"effect": self._effect, "pointing": self._pointing, "steering": self._steering}.get(now.show)
        if step is None or now.part("fitted").made.value:
            return Made()
        grid, code, result = step(now)
        return Made(drawn(grid), f"{code}\nviz.head_heatmap(heads).show()", result)

    def _traced(self, now: Reading) -> Place:
        """The word of the plain reply that effects are measured on. For a yes or no, there is none."""
        said = now.part("plain").result
        if now.word and now.word.of == "plain" and (place := self._place(now)).word:
            return place
        if said.p_yes is not None:
            return Place()
        if not (words := words_in(said.text)):
            raise InputError("the plain reply has no word whose causes could be traced")
        return Place(said.text[slice(*words[0])], 0, said.text)

    def _effect(self, now: Reading) -> tuple[Any, str, Effects]:
        """How much of the answer goes through each head, from the box or else from the whole photo."""
        model, place, box, noising = self._model, self._traced(now), now.box, now.box_mode == "noise"
        clean = self._inputs(now, place.reply)

        def work() -> Effects:
            at, metric = model.positions(clean), logit_diff(model, "Yes", "No") if place.word is None else None
            span = place.tokens(at)
            watched = metric or replace(log_prob(model, span), label=f"log P({place.word!r})")
            if noising:
                noised, steps = noised_inputs(model, clean, boxes=box and [box]), span if metric else span.roll(-1, 1)
                return patch(model, noised, clean, site="z", groups=steps, metric=watched)
            source = at.under(box) if box else at.image
            return knockout(model, clean, source=source, target=~at.image, by_head=True, exact=False, metric=watched)

        effects = self._live.kept(("effect", now.photo, now.prompt, place, box, noising), work, now)
        lines = [f"clean = model.prepare(prompt, image=photo{', reply=answers.plain.text' * bool(place.word)})"]
        lines += ["at = model.positions(clean)"]
        if place.word:
            lines += [f"word = at.word({quoted(place.word)}, occurrence={place.number})"]
            lines += ["metric = log_prob(model, word)"]
        else:
            lines += ['metric = logit_diff(model, "Yes", "No")']
        what, aim = "box" if box else "photo", f"“{place.word}”" if place.word else "yes"
        if noising:
            steps = "word.roll(-1, 1)" if place.word else "at.last"
            lines += [f"noised = noised_inputs(model, clean{', boxes=[box]' * bool(box)})"]
            lines += [f'heads = patch(model, noised, clean, site="z", groups={steps}, metric=metric)']
            title, how = (
                f"carry the {what} into",
                f"each head in turn gets the output that it has with the {what} noised",
            )
        else:
            options = f"source={'at.under(box)' if box else 'at.image'}, target=~at.image, by_head=True, exact=False"
            lines += [f"heads = knockout(model, clean, {options}, metric=metric)"]
            title, how = f"read the {what} for", f"each head in turn cannot see the {what}; a linear estimate"
        grid = change_grid(effects)
        notes = [
            how,
            f"orange: {aim} gets less likely, so the head spoke for it",
            *grid.notes[1:][: len(effects.caveats)],
        ]
        title = f"Heads that {title} {aim if place.word else 'the answer'}"
        return replace(grid, title=title, notes=notes), "\n".join(lines), effects

    def _pointing(self, now: Reading) -> tuple[Any, str, Pointing]:
        """Which heads look into the box; with no box, which look at named objects in general."""
        if (box := now.box) is None:
            found = self._live.kept(
                "pointing",
                lambda: pointing_heads(self._model, sample_photos(), max_area=_SMALL, progress=False),
                now,
            )
            grid = pointing_grid(found)
            grid = replace(grid, notes=["on the sample photos; drag a box to ask about this one", *grid.notes])
            return grid, f"heads = pointing_heads(model, sample_photos(), max_area={_SMALL})", found
        (weights, where, _), at = self._weights(now), self._model.positions(self._inputs(now))
        inside = at.under(box)[at.image].cpu()
        share = weights[..., inside].sum(-1) / weights.sum(-1).clamp_min(1e-30)
        found = Pointing(share[None], inside.float().mean()[None], photos=[Path()], objects=["box"], about=where)
        notes = [where, f"white: the {found.area:.1%} of the image tokens that the box touches"]
        code = (
            "at = model.positions(prompt, image=photo)\n"
            "inside = at.under(box)[at.image].cpu()\n"
            "share = attention[..., inside].sum(-1) / attention.sum(-1)\n"
            "area = inside.float().mean()\n"
            'heads = Pointing(share[None], area[None], photos=["this"], objects=["box"], about="")'
        )
        return replace(pointing_grid(found), title="Heads that look into the box", notes=notes), code, found

    def _steering(self, now: Reading) -> tuple[Any, str, Any]:
        """How far each head alone would move the answer, under the fit's object-level shift."""
        fit: Any = self._subject.fit
        image, prompt = self._scene(now).image, now.prompt
        effects = self._live.kept(
            ("steering", now.photo, prompt),
            lambda: causal_effects(self._model, prompt, image=image, shift=fit.object.shift),
            now,
        )
        grid = effect_grid(effects)
        notes = ["each head in turn is steered by its object-level shift; a linear estimate", *grid.notes[1:]]
        grid = replace(grid, title="Heads through which steering moves the answer", notes=notes)
        return grid, f"heads = {call('causal_effects', shift='fit.object.shift')}", effects


def _density(
    weights: Float[Tensor, "image_token"], boxes: Float[Tensor, "image_token 4"], size: tuple[int, int]
) -> Float[Tensor, "row column"]:
    """Each token's weight spread over its box, on a grid over the photo. An even spread is 1 everywhere."""
    shows = ~boxes.isnan().any(1)
    xs, ys = (torch.linspace(0, length, _CELLS + 1, device="cpu") for length in size)
    return spread(boxes[shows], weights[shows], xs, ys) * _CELLS**2 / weights[shows].sum().clamp_min(1e-12)
