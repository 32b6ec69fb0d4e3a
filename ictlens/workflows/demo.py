"""The whole job on a few built-in photos, written up as a page."""

from dataclasses import replace
from pathlib import Path

from ictlens import viz
from ictlens.core.images import open_image
from ictlens.core.ownership import Kind, safetensors_header
from ictlens.core.page import Page, page_kind
from ictlens.core.tables import Table
from ictlens.data.samples import demo_photos
from ictlens.engine.noise import noised_inputs
from ictlens.evaluation.evaluate import evaluate
from ictlens.evaluation.results import Results
from ictlens.methods.ict.fit import ICT
from ictlens.methods.method import Method
from ictlens.models.geometry import as_seen
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.base import Item
from ictlens.tasks.sampling import build_questions

CAVEAT = "So few photos show the mechanics, not a result: nothing here says whether ICT helps."

_CAPTION_TOKENS = 32
_BOXES = "the demo (model-labelled)"

_PAGE = page_kind("a demo page", "ictlens demo")
# A real fit in the same place took far longer to make, and must not give way to this one.
_FIT = Kind("a demo's steering file", lambda path: _BOXES in str(safetensors_header(path)["__metadata__"]))


def check_demo_folder(out: Path) -> None:
    """Raise if the demo would harm a file in `out`. It needs no model and changes nothing."""
    _PAGE.check(out / "index.html")
    _FIT.check(out / "steering.safetensors")


def run_demo(model: HookedLVLM, out: Path) -> tuple[ICT, Results]:
    """Fit, steer, score and draw. Writes index.html and steering.safetensors into `out`."""
    check_demo_folder(out)
    fit_photos, test_photos = demo_photos()
    ict = ICT.fit(model, fit_photos, holdout=1 / 3)
    # Tuning trusts no setting on two photos, so a mild one is set here to have something to show.
    top_k = ict.image.head_counts[0]
    ict = ict.at(ict.alpha_for(1 / 2, top_k), top_k=top_k)
    ict = replace(ict, origin=replace(ict.origin, boxes=_BOXES))
    ict.save(out / "steering.safetensors")
    asked = {photo.image for photo in test_photos}
    questions = [
        replace(question, benchmark="demo")
        for question in build_questions(fit_photos + test_photos)
        if question.image in asked
    ]
    results = evaluate(model, questions, steering=ict)

    page = Page("ictlens demo")
    page.text(CAVEAT, notice=True)
    page.heading("1. Pairs")
    page.text("The model reads each photo clean, under noise, and with noise on one object. Boxes are model-labelled.")
    photo = fit_photos[1]
    name, boxes = next(iter(photo.objects.items()))
    shown = {
        "trusted": model.prompter("", photo.image),
        "untrusted: image level": noised_inputs(model, "", image=photo.image),
        f"untrusted: object level ({name})": noised_inputs(model, "", image=photo.image, boxes=boxes),
    }
    page.pictures((as_seen(model.prompter, inputs)[0], caption) for caption, inputs in shown.items())
    page.heading("2. Heads")
    page.text("A probe on each head's output tries to tell the sides apart. The best heads get their mean shift.")
    page.figure(viz.head_heatmap(ict))
    page.verbatim(repr(ict))
    page.text("Two held-back photos are too few to tune on, so the demo fixes a mild setting in advance.")
    page.heading("3. Scores on other photos")
    page.pictures((open_image(photo.image), ", ".join(photo.objects)) for photo in test_photos)
    page.text("ICT stands beside two controls: a plain push towards yes, and a random shift of the same size.")
    page.results(results)
    page.heading("4. What steering does to a caption")
    page.table(_captions(model, ict, test_photos[0].image))
    page.text("The photos come with scikit-image and scikit-learn, whose documentation credits their authors.")
    page.save(out / "index.html", _PAGE)
    return ict, results


def _captions(model: HookedLVLM, ict: ICT, image: Path) -> Table:
    top_k = ict.grid()[-1].top_k
    alphas = [ict.alpha_for(strength, top_k) for strength in (0, 0.25, 1)]
    methods = [Method(f"alpha={alpha:g}", ict.shift(alpha, top_k=top_k)) for alpha in dict.fromkeys(alphas)]
    item = Item(1, image, "Describe the image.")
    answers = evaluate(
        model, [item], methods=methods, max_new_tokens=_CAPTION_TOKENS, controls=False, progress=False
    ).answers
    rows = [[method, replies[item.id]] for (_, method), replies in answers.items()]
    title = f"The first photo, with {top_k} heads per level steered ever harder"
    return Table(title, ["strength", f"first {_CAPTION_TOKENS} tokens"], rows, prose=True)
