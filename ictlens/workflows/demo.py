"""The demo: one answer before and after steering, how ICT works, and whether it helps."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ictlens.core.album import Thumbnail
from ictlens.core.answers import parse_answer
from ictlens.core.errors import InputError
from ictlens.core.images import Frame
from ictlens.core.ownership import Kind, safetensors_header
from ictlens.core.shipped import FOLDER, SHIPPED
from ictlens.data.samples import demo_objects, demo_photos, sample_photos
from ictlens.engine.noise import noised_inputs
from ictlens.evaluation.ask import ask
from ictlens.evaluation.evaluate import evaluate
from ictlens.evaluation.preparing import steered_path
from ictlens.evaluation.results import Results
from ictlens.methods.ict.fit import ICT
from ictlens.models.geometry import as_seen, widest_view
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import Question
from ictlens.viz.demo_page import DEMO_PAGE, METHOD, Demo, Example, write_demo

_BOXES = "the demo (model-labelled)"
_NOISED = "coffee", "spoon"
_LONGEST_REPLY = 10  # tokens

# A real fit in the same place took far longer to make, and must not give way to this one.
_FIT = Kind("a demo's steering file", lambda path: _BOXES in str(safetensors_header(path)["__metadata__"]))


def check_demo_folder(out: Path) -> None:
    """Raise if the demo would harm a file in `out`. It needs no model and changes nothing."""
    DEMO_PAGE.check(out / "index.html")
    _FIT.check(out / "steering.safetensors")


def run_demo(model: HookedLVLM, out: Path) -> Demo:
    """Ask the built-in photos, and write index.html into `out`.

    A model that has no shipped fit gets a small one, which is written there as steering.safetensors.
    """
    check_demo_folder(out)
    shipped, fit = _shipped_for(model) or (None, _small_fit(model))
    if not shipped:
        fit.save(out / "steering.safetensors")
    demo = Demo(
        fit=fit,
        steering=shipped or str(out / "steering.safetensors"),
        is_shipped=bool(shipped),
        example=_example(model, fit),
        noised=_noised(model),
        held_out=Results.load(FOLDER / (shipped or SHIPPED[0])),
    )
    write_demo(out / "index.html", demo)
    return demo


def _shipped_for(model: HookedLVLM) -> tuple[str, ICT] | None:
    """The shipped fit that this model's weights accept, with its name."""
    for name in SHIPPED:
        fit = ICT.load(FOLDER / name / "steering.safetensors")
        with suppress(InputError):
            steered_path(model, [], fit, transfer=False)
            return name, fit
    return None


def _small_fit(model: HookedLVLM) -> ICT:
    fit = ICT.fit(model, demo_photos()[0], holdout=1 / 3)
    # Tuning trusts no setting on two photos, so a mild one is set here to have something to show.
    top_k = fit.image.head_counts[0]
    fit = fit.at(fit.alpha_for(1 / 2, top_k), top_k=top_k)
    return replace(fit, origin=replace(fit.origin, boxes=_BOXES))


def _example(model: HookedLVLM, fit: ICT) -> Example:
    """The first question that steering puts right; failing that, one that it changes, or that the model gets wrong."""
    questions = [
        Question(number, image, ask_about(name), there, benchmark="demo")
        for number, (image, name, there) in enumerate(demo_objects())
    ]
    answers = evaluate(model, questions, methods=["plain", METHOD], steering=fit, controls=False).answers
    before, after = answers["demo", "plain"], answers["demo", METHOD]
    asked = [each for each in questions if each.id in before]  # the fit's own photos are left out
    was, now = ({each.id for each in asked if parse_answer(side[each.id]) == each.label} for side in (before, after))
    shown = max(asked, key=lambda each: (each.id in now - was, each.id in was - now, each.id not in was))

    prompt = shown.prompt(fit.provenance.prompt or "yes-no")
    own, default = (
        ask(model, prompt, image=shown.image, steering=fit, method=method, max_new_tokens=_LONGEST_REPLY)
        for method in (METHOD, None)
    )
    said = {"plain": own.plain, own.method: own.steered, default.method: default.steered}
    return Example(
        shown, said, n_asked=len(asked), n_wrong=len(asked) - len(was), n_fixed=len(now - was), n_broken=len(was - now)
    )


def _noised(model: HookedLVLM) -> list[Thumbnail]:
    """A photo as the model gets it: clean, under noise, and with noise on one object."""
    photo, name = sample_photos()[_NOISED[0]], _NOISED[1]
    shown = {
        "clean": model.prompter("", photo.image),
        "all noised": noised_inputs(model, "", image=photo.image),
        f"{name} noised": noised_inputs(model, "", image=photo.image, boxes=photo.objects[name]),
    }
    view = widest_view(model.prompter, Frame.of(photo.image).upright_size)
    return [Thumbnail.of(as_seen(model.prompter, inputs)[view], caption, 240) for caption, inputs in shown.items()]
