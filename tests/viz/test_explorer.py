"""The explorer from Python: its controls against the tools and the bare model, its code, and its session."""

import base64
import random
import re
import sys
import threading
from itertools import product

import loops
import pytest
import torch
from conftest import picture
from torch.testing import assert_close

from ictlens import ICT, InputError, Method, ask, explore, noised_inputs, pointing_heads, sample_photos, word_attention
from ictlens.engine.prefix import PrefixPath
from ictlens.methods.plus.objects import Said
from ictlens.viz.explorer.texts import pieces

PROMPT = "Is there a cat in the image? Please answer yes or no."
BOX = (20, 10, 34, 26)


@pytest.fixture
def explorer(model, ict, photo, monkeypatch):
    """With the names that a notebook would have, which the code uses."""
    made = explore(ict, model, photos={"a": photo, "b": picture(1)}, prompt=PROMPT, max_new_tokens=4)
    for name, value in {"lens": made, "vlm": model}.items():
        monkeypatch.setattr(f"__main__.{name}", value, raising=False)
    yield made
    made.close()


def p_yes(model, logits):
    return pytest.approx(model.shared_prefix().vocabulary.margin(logits[0, -1]).sigmoid().item(), abs=1e-4)


@torch.no_grad()
def hooked(model, photo, hooks, prompt=PROMPT):
    return p_yes(model, model.run_with_hooks(prompt, image=photo, fwd_hooks=hooks))


def ran(explorer):
    """The names that the explorer's code leaves. Its figures are made, but not shown."""
    names = dict(vars(sys.modules["__main__"]))
    exec(explorer.code().replace(".show()", ""), names)
    return names


def test_the_controls_steer_as_hooks_do_and_a_photo_is_encoded_once(explorer, model, ict, photo, monkeypatch):
    assert explorer.answers.plain.p_yes == hooked(model, photo, [])
    explorer.photo = "b"
    assert explorer.answers.plain.p_yes == hooked(model, picture(1), [])
    monkeypatch.delattr(PrefixPath, "encode")
    explorer.photo, explorer.alpha, explorer.beta, explorer.top_k = "a", 0.5, -1, 2
    assert explorer.answers.steered.p_yes == hooked(model, photo, ict.hooks(0.5, -1, 2))
    explorer.method = "ict-plus"
    assert explorer.answers.steered.p_yes == hooked(model, photo, ict.plus.hooks())


def test_switched_heads_stay_as_they_were_set_whatever_k_is(explorer, ict):
    off, on = ict.image.top_heads(1)[0], ict.image.top_heads(12)[-1]
    explorer.switched = {off: False, str(on): True}
    for top_k in range(1, 13):
        explorer.top_k = top_k
        assert set(explorer.shift().heads) == set(ict.shift(top_k=top_k).heads) - {off} | {on}
        assert_close(explorer.shift().vectors[on], 3 * (ict.image.shift + ict.object.shift)[on])


def test_every_listed_method_answers_as_ask_does(explorer, model, ict, photo):
    assert {"plain", "ict", "ict-plus", "vcd", "opera", "pai", "random-shift", "yes-bias"} <= set(explorer.methods)
    assert {"look-again", "ict-plus+look-again", "vicrop"} <= set(explorer.methods)
    for name in [*explorer.methods, "ict+vcd"]:
        explorer.method = name
        expected = ask(model, PROMPT, image=photo, steering=ict, method=name, max_new_tokens=4).steered
        found = explorer.answers.steered
        assert (found.text, found.p_yes) == (expected.text, pytest.approx(expected.p_yes, abs=1e-4)), name
        assert found.window == expected.window, name
    with pytest.raises(InputError, match="more than a list of hooks"):
        explorer.hooks()


def test_a_hook_list_that_is_given_again_is_run_again(explorer, model, photo, monkeypatch):
    for factor in (0, 3):
        hooks = [("blocks.1.attn.hook_z", lambda z, hook, factor=factor: factor * z)]
        monkeypatch.setattr("__main__.mine", hooks, raising=False)
        explorer.method = hooks
        assert explorer.answers.steered.p_yes == ran(explorer)["answers"].steered.p_yes == hooked(model, photo, hooks)
    assert explorer.hooks() == hooks and explorer.method == "hooks 2"


def test_an_edited_reply_spells_its_text_and_its_words_are_the_drafts():
    rng = random.Random(0)
    for _ in range(200):
        draft, text = ("".join(rng.choices(["a", "cat", "dog", " ", " ", ", ", ".\n"], k=12)) for _ in range(2))
        found = pieces(Said(text, draft=Said(draft)))
        assert "".join(each["text"] for each in found if not each.get("removed")) == text
        assert [each["text"] for each in found if "occurrence" in each] == re.findall(r"\w+", draft)


def test_a_words_attention_is_the_bare_models(family, photo, no_grad):
    prompt, reply, zeroed = (
        "Is there a cat, a cat?",
        "a dog or a cat",
        [("blocks.0.attn.hook_z", lambda z, hook: 0 * z)],
    )
    x = family.prepare(prompt, image=photo, reply=reply)
    at, names = family.positions(x), [f"blocks.{layer}.attn.hook_pattern" for layer in range(3)]
    cats = [at.word("cat", occurrence=number)[0].nonzero()[:, 0] for number in range(3)]
    with loops.tapped(family, "z", 0, torch.zeros_like):
        patterns = torch.stack(list(family.run_with_cache(x, names_filter=names)[1].values()))[:, 0][..., at.image[0]]
    for query, options in (
        (at.last[0].nonzero()[0, 0], {}),
        (cats[1][-1], {"word": "CAT", "occurrence": 1}),
        (cats[2][0] - 1, {"word": "cat", "reply": reply}),
    ):
        found = word_attention(family, prompt, image=photo, method=Method("zeroed", zeroed), **options)
        assert_close(found, patterns[:, :, query].cpu(), atol=1e-5, rtol=1e-3)


def test_every_family_goes_through_every_step(cpu_family, photo):
    explorer = explore(model=cpu_family, photos=photo, prompt=PROMPT, max_new_tokens=1)
    explorer.box, explorer.box_mode, explorer.word, explorer.show = BOX, "knockout", "cat", "pointing"
    assert explorer.answers.plain.text == cpu_family.generate(PROMPT, image=photo, max_new_tokens=1)
    assert explorer.boxed and explorer.heatmap.share.shape == (3, 4)
    assert_close(explorer.attention, word_attention(cpu_family, PROMPT, image=photo, word="cat").mean((0, 1)))


def test_a_box_is_noised_or_knocked_out_as_in_the_bare_model(explorer, model, photo):
    explorer.box, explorer.show = BOX, "effect"
    clean, yes, no = model.prepare(PROMPT, image=photo), *map(model.to_single_token, (" Yes", " No"))
    noised, at = noised_inputs(model, clean, boxes=[BOX]), model.positions(clean)
    assert explorer.boxed.p_yes == p_yes(model, loops.logits(model, noised))
    patched = loops.replaced(model, "z", 1, at.last, loops.read(model, noised, "z")[1], [2])
    moved = (loops.logits(model, clean, patched) - loops.logits(model, clean))[0, -1]
    assert_close(explorer.heatmap.values[1, 2], moved[yes] - moved[no], atol=1e-4, rtol=1e-3)
    explorer.box_mode = "knockout"
    cuts = [loops.cut(model, layer, at.under(BOX), ~at.image) for layer in range(3)]
    expected = p_yes(model, loops.logits(model, clean, *cuts))
    assert explorer.boxed.p_yes == expected != explorer.answers.plain.p_yes
    explorer.photo = "b"
    assert explorer.box is explorer.boxed is None


def test_the_code_gives_the_view_after_any_changes(explorer):
    rng, plain = random.Random(0), explorer.answers.plain.text.split()[-1]
    values = {
        "prompt": [PROMPT, 'Is there a "cat"\\ or a\ncup? Please answer yes or no.'],
        "method": ["ict", "random-shift", "pai", "plain"],
        "alpha": [-1, 0.25],
        "switched": [{}, {"L0H0": True, "L2H1": False}],
        "head": ["L1H2", (2, 0)],
        "attending": ["head", "pointing", "all"],
        "word": [None, "cat", (plain, "plain"), ("Yes", "steered"), ("No", "steered")],
        "box_mode": ["noise", "knockout"],
    }
    views = [("effect", BOX)] * 5 + [("effect", None)] * 2 + [("pointing", BOX), ("steering", None), ("shift", None)]
    for explorer.show, explorer.box in views:
        for name, choices in values.items():
            setattr(explorer, name, rng.choice(choices))
        names, shown = ran(explorer), explorer.answers
        for own, other in ((shown.plain, names["answers"].plain), (shown.steered, names["answers"].steered)):
            assert (own.text, own.p_yes) == (other.text, pytest.approx(other.p_yes, abs=1e-4))
        every = names["attention"]
        heads = {"head": [explorer.head], "pointing": explorer.fit.look.heads, "all": product(range(3), range(4))}
        assert_close(explorer.attention, torch.stack([every[head] for head in heads[explorer.attending]]).mean(0))
        if explorer.box:
            assert explorer.boxed.text == getattr(names["boxed"], "text", names["boxed"])
        if field := {"effect": "values", "pointing": "share", "steering": "effect"}.get(explorer.show):
            assert_close(getattr(explorer.heatmap, field), getattr(names["heads"], field), atol=1e-4, rtol=1e-3)


def test_the_newest_request_wins_and_a_change_does_not_wait_for_the_model(explorer, model, ict, photo):
    begun, free, passes, messages = threading.Event(), threading.Event(), [], []

    def held(z, hook):
        passes.append(begun.set())
        free.wait(60)

    explorer._session.listeners.append(messages.append)
    explorer.method = [("blocks.0.attn.hook_z", held)]
    explorer._session.receive({"hello": True})
    assert begun.wait(60)
    explorer.method, explorer.alpha = "ict", 1
    assert explorer.shift().digest == ict.shift(1, 3).digest
    free.set()
    assert explorer.answers.steered.p_yes == hooked(model, photo, ict.hooks(1, 3))
    sent = [part for each in messages if (part := each["parts"].get("steered"))]
    assert len(passes) == 1 and {(part["for"]["method"], part["for"]["alpha"]) for part in sent} == {("ict", 1)}
    assert [part["state"] for part in sent] == ["working"] * 4 + ["done"]


def test_what_goes_wrong_is_raised_and_the_next_request_answers(explorer, model):
    before, explorer.prompt = explorer.answers, "word " * 5000
    with pytest.raises(InputError, match="over the limit"):
        explorer.answers.plain  # noqa: B018
    explorer.prompt, explorer.method = PROMPT, [("blocks.0.attn.hook_z", lambda z, hook: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        explorer.answers.steered  # noqa: B018
    explorer.method = "ict"
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: 0 * z)
    try:
        with pytest.raises(InputError, match="reset_hooks"):
            explorer.answers.steered  # noqa: B018
    finally:
        model.reset_hooks()
    explorer.method = "ict"
    assert explorer.answers == before
    weights = model.hf_model.get_decoder().layers[1].mlp.up_proj.weight.data
    weights.neg_()
    try:
        explorer.alpha = 1
        with pytest.raises(InputError, match="call explore again"):
            explorer.answers.steered  # noqa: B018
    finally:
        weights.neg_()


def test_bad_values_are_refused_and_change_nothing(explorer):
    before = explorer._session.controls
    for name, values in {
        "photo": ["c", None],
        "prompt": [None],
        "method": ["nonesuch", 3],
        "alpha": [float("nan"), "1"],
        "top_k": [0, 13, 1.5],
        "max_new_tokens": [0],
        "switched": [{"L9H9": True}, ["L0H0"]],
        "head": ["L3H0"],
        "word": [("cat", "reply"), ("cat", "plain", -1), 3],
        "box": [(5, 5, 5, 9), (1, 2, 3), (0, 0, float("inf"), 9), (0.1, 0.1, 0.4, 0.4)],
        "box_mode": ["blur"],
        "show": ["everything"],
        "toggled": [[]],
    }.items():
        for value in values:
            with pytest.raises(InputError):
                setattr(explorer, name, value)
    assert explorer._session.controls == before


def test_a_page_can_choose_only_what_is_listed(explorer, tmp_path):
    (tmp_path / "mine.py").write_text("open(__file__ + '.ran', 'w')")
    picture(2).save(tmp_path / "c.png")
    session, messages = explorer._session, []
    session.listeners.append(messages.append)
    piece = {"name": "x.png", "size": 3, "start": 0, "data": base64.b64encode(b"abc").decode()}
    for message, why in (
        ({"change": {"method": f"{tmp_path / 'mine.py'}:x"}}, "choose from"),
        ({"change": {"photo": str(tmp_path / "c.png")}}, "choose from"),
        ({"upload": piece}, "x.png cannot be read"),
        ({"upload": piece | {"start": 3}}, "was lost"),
        ({"upload": piece | {"size": 2**40}}, "over the limit"),
    ):
        session.receive({"page": "p", "choose": True, **message})
        assert why in [each["refused"] for each in messages if "refused" in each][-1]
    assert explorer.answers.method == "ict" and explorer.photo == "a" and not list(tmp_path.glob("*.ran"))


def test_a_model_alone_a_fit_alone_and_a_fit_of_slices(model, ict, photo, photos):
    alone = explore(model=model, photos=photo, prompt=PROMPT, max_new_tokens=1)
    assert alone.answers.steered.p_yes == hooked(model, photo, []) and "ict" not in alone.methods
    assert alone.heatmap.values.shape == (3, 4) and alone.hooks() == []
    alone.show = "pointing"
    assert_close(alone.heatmap.share, pointing_heads(model, sample_photos(), max_area=0.15, progress=False).share)
    with pytest.raises(InputError, match="has none"):
        alone.alpha = 1

    fit = explore(ict)
    fit.top_k, fit.show = 2, "pointing"
    exec(fit.code().replace(".show()", ""), names := {"explorer": fit})
    assert names["shift"].digest == fit.shift().digest == ict.shift(top_k=2).digest
    for wrong in (lambda: fit.answers, lambda: explore(ict, photos=photo), explore):
        with pytest.raises(InputError, match="model"):
            wrong()

    sliced = ICT.fit(model, photos[:4], recipe="released", grid=[(1, 1)], progress=False).at(1)
    both = explore(sliced, model, photos=photo, prompt=PROMPT, max_new_tokens=1)
    assert both.answers.steered.p_yes == hooked(model, photo, sliced.hooks()) and len(both.attention) == 16
