"""`transfer=True` is the one way past the guard, wherever a fit is taken."""

import math

import oracle
import pytest
import tiny
from scoring import INSTRUCTION, hooked, margins, run

from ictlens import HookedLVLM, InputError, Method, ask, causal_effects, explore, sweep, viz

PROMPT = "Is there a cat in the image?" + INSTRUCTION


@pytest.fixture(scope="module")
def other(photos):
    """A model of the fit's shape, with other weights."""
    return tiny.make_answering(tiny.build("llava", seed=1), photos[:4])


def p_yes(model, image, hooks):
    return pytest.approx(1 / (1 + math.exp(-hooked(model, PROMPT, image, hooks, 1)[1])), abs=1e-3)


def explored(ict, model, photo, **options):
    return explore(ict, model, photos=photo, prompt=PROMPT, max_new_tokens=1, **options)


def test_ask_and_the_explorer(other, ict, photo):
    uses = (
        lambda **options: ask(other, PROMPT, image=photo, steering=ict, max_new_tokens=1, **options).steered.p_yes,
        lambda **options: explored(ict, other, photo, **options).answers.steered.p_yes,
    )
    for use in uses:
        with pytest.raises(InputError, match="transfer=True"):
            use()
        assert use(transfer=True) == p_yes(other, photo, ict.hooks(transfer=True))


FORMS = {
    "fit": lambda ict: ict,
    "shift": lambda ict: Method("ict", ict.shift()),
    "hooks": lambda ict: Method("ict", [*ict.hooks(), ("hook_embed", lambda x, hook: None)]),
    "built shift": lambda ict: Method("ict", lambda example: ict.shift()),
    "built hooks": lambda ict: Method("ict", lambda example: [*ict.hooks(), ("hook_embed", lambda x, hook: None)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_evaluate_in_whatever_form_the_fit_comes(other, ict, questions, tmp_path, form):
    with pytest.raises(InputError, match="transfer=True"):
        run(other, questions[:2], FORMS[form](ict))
    run(other, questions[:2], FORMS[form](ict), transfer=True, out=tmp_path)
    hooks = ict.hooks(transfer=True)
    expected = [hooked(other, each.text + INSTRUCTION, each.image, hooks, 1)[1] for each in questions[:2]]
    assert margins(tmp_path, "ict") == pytest.approx(expected, abs=1e-3)


def test_a_sweep_and_its_yes_bias_which_is_not_the_other_models(other, ict, questions):
    options = {"alphas": [3], "top_ks": [4], "progress": False}
    with pytest.raises(InputError, match="transfer=True"):
        sweep(other, questions, ict, **options)
    swept, alone = sweep(other, questions, ict, transfer=True, **options), run(other, questions, ict, transfer=True)
    assert swept.rows[-1]["auroc"] == alone.row("ict")["auroc"] and "transferred from" in str(swept)
    assert swept.row("yes-bias")["cross_fitted"] and alone.row("yes-bias")["cross_fitted"]


def test_causal_effects_and_the_attention_figure(other, ict, photo):
    with pytest.raises(InputError, match="transfer=True"):
        causal_effects(other, PROMPT, image=photo, shift=ict.shift())
    found = causal_effects(other, PROMPT, image=photo, shift=ict.shift(), transfer=True)
    oracle.close(found.effect, causal_effects(other, PROMPT, image=photo, shift=ict.shift().vectors).effect)
    with pytest.raises(InputError, match="transfer=True"):
        viz.image_attention(other, PROMPT, image=photo, steering=ict)
    hooks = ict.hooks(positions="all", transfer=True)
    drawn = (viz.image_attention(other, PROMPT, image=photo, steering=each, transfer=True) for each in (ict, hooks))
    assert len({tuple(figure.data[1].y) for figure in drawn}) == 1


def test_ict_plus_says_that_it_cannot_be_transferred(other, ict, questions, photo):
    uses = (
        lambda: run(other, questions, "ict-plus", steering=ict, transfer=True),
        lambda: run(other, questions, "ict-plus+vcd", steering=ict, transfer=True),
        lambda: run(other, questions, Method("mine", ict.plus.hooks()), transfer=True),
        lambda: run(other, questions, Method("mine", lambda example: ict.plus), transfer=True),
        lambda: ask(other, PROMPT, image=photo, steering=ict, method="ict-plus", transfer=True),
        lambda: ict.plus.hooks(transfer=True),
    )
    for use in uses:
        with pytest.raises(InputError, match="ict-plus cannot be transferred"):
            use()


@pytest.mark.parametrize("method", ["ict", "ict-plus"])
def test_the_explorers_hooks_give_what_it_shows_or_are_refused(model, ict, photo, method):
    explorer = explored(ict, model, photo)
    explorer.method, explorer.switched = method, {"L0H0": True}
    assert explorer.answers.steered.p_yes == p_yes(model, photo, explorer.hooks())
    padding = HookedLVLM(model.hf_model, model.processor, pad=True)
    with pytest.raises(InputError, match=r"from_pretrained\(.*pad=False"):
        padding.run_with_hooks(PROMPT, image=photo, fwd_hooks=explorer.hooks())


def test_other_preprocessing_is_overruled_by_the_fit_unless_it_is_transferred(model, ict, photo, monkeypatch):
    padding = HookedLVLM(model.hf_model, model.processor, pad=True)
    monkeypatch.setattr("__main__.padding", padding, raising=False)  # where the explorer's code looks for it
    for transfer, seeing in ((False, model), (True, padding)):
        expected = p_yes(seeing, photo, ict.hooks(transfer=transfer))
        said = ask(padding, PROMPT, image=photo, steering=ict, method="ict", transfer=transfer, max_new_tokens=1)
        explorer = explored(ict, padding, photo, transfer=transfer)
        assert said.steered.p_yes == expected and explorer.answers.steered.p_yes == expected
        exec(explorer.code().replace(".show()", ""), names := {"explorer": explorer, "padding": padding})
        assert names["answers"].steered.p_yes == expected
    assert p_yes(padding, photo, explorer.hooks()) == explorer.answers.steered.p_yes


@pytest.mark.parametrize("command", ["eval", "sweep", "ask"])
def test_the_commands(cli, commands, other, test_photos, tmp_path, command):
    asking = ["ask", test_photos[0].image, PROMPT, "--steering", tmp_path / "given.safetensors", "--max-new-tokens", 1]
    words = asking if command == "ask" else [*commands[command], "--limit", 1, "--out", tmp_path / "out"]
    assert "pad=False" in cli(*words, "--pad", status=2)
    words += ["--model", tiny.save(other, tmp_path / "other")]
    assert "--transfer" in cli(*words, status=2)
    assert ("ict:" if command == "ask" else "transferred from") in cli(*words, "--transfer")
