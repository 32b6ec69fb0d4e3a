"""Any hook list is a method, and `evaluate` gives what `generate` gives inside `model.hooks`."""

import random
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scoring import assert_as_generate, described, margins, noise, push, run

from ictlens import InputError, Method, Shift

WHERE = ["naive", "everywhere", "image", "question", "last", "reply", "response"]


def edit(where, in_place, seed):
    """A hook function that suits any hook point."""

    def function(x, hook):
        change = 0.4 * noise(x.shape[-1], seed=seed).tanh()
        change = change * x if hook.name.endswith(("pattern", "scale")) else change.expand_as(x)
        if hook.pos_dim is not None and where != "everywhere":
            count = x.shape[hook.pos_dim]
            mask = torch.arange(count)[None] == count - 1 if where == "naive" else getattr(hook.positions, where)
            change = change * mask.view(-1, *[count if axis == hook.pos_dim else 1 for axis in range(1, x.ndim)])
        if not in_place:
            return x + change
        x += change

    return function


def check(model, questions, folder, hooks):
    asked = [questions[:1], described(questions)[:1]]
    run(model, asked, Method("mine", hooks), controls=False, max_new_tokens=3, out=folder)
    for items in asked:
        assert_as_generate(model, folder, "mine", items, hooks, 3)


@pytest.mark.few_families
def test_hooks_on_every_kind_of_point_at_once_in_every_family(family, questions, tmp_path):
    draw = random.Random(family.cfg.family)
    names = [name for name in family.hook_dict if not name.startswith(("blocks.0", "blocks.2"))]
    hooks = [(name, edit(draw.choice(WHERE), draw.random() < 0.5, seed)) for seed, name in enumerate(names)]
    check(family, questions, tmp_path, hooks + push())


@pytest.mark.few_families
def test_a_random_hook_list_in_every_family(family, questions, tmp_path):
    draw = random.Random(family.hf_model.config.model_type)
    names = draw.choices(list(family.hook_dict), k=4)
    check(family, questions, tmp_path, [(name, edit(draw.choice(WHERE), draw.random() < 0.5, 0)) for name in names])


@settings(max_examples=10, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data())
def test_any_hook_list(model, questions, tmp_path_factory, data):
    functions = st.builds(edit, st.sampled_from(WHERE), st.booleans(), st.integers(0, 99))
    hooks = data.draw(st.lists(st.tuples(st.sampled_from(list(model.hook_dict)), functions), min_size=1, max_size=5))
    check(model, questions, tmp_path_factory.mktemp("out"), hooks)


def test_one_methods_in_place_edits_reach_no_other_method(model, questions, tmp_path):
    def blind(x, hook):
        x.zero_()

    run(model, questions[:8:4], Method("blind", [("hook_image_embed", blind)]), Method("mine", push()), out=tmp_path)
    assert_as_generate(model, tmp_path, "plain", questions[:8:4], [], 10)
    assert_as_generate(model, tmp_path, "mine", questions[:8:4], push(), 10)
    assert not model.list_hooks()


def test_hooks_are_built_for_each_input_and_the_tower_runs_once_per_photo(model, questions, tmp_path, monkeypatch):
    encoded, encode = [], model.image_memo._encode
    monkeypatch.setattr(model.image_memo, "_encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    model.image_memo.clear()
    asked = questions[:12:3]
    run(model, asked, Method("mine", lambda example: push(len(example.prompt) / 20)), out=tmp_path)
    assert len(encoded) == len({each.image for each in asked})
    for number, each in enumerate(asked):
        run(model, [each], Method("mine", push((len(each.text) + 25) / 20)), out=tmp_path / str(number))
        assert margins(tmp_path / str(number), "mine") == margins(tmp_path, "mine")[number : number + 1]


@dataclass
class Ablation:
    """An intervention of a user's own. It has no heads, and as a plain dataclass no hash."""

    heads: tuple = ()
    seen: frozenset = frozenset()

    def hooks(self):
        return [("blocks.1.hook_mlp_out", lambda x, hook: x * ~hook.positions.response[..., None])]


def test_an_intervention_with_no_heads_is_not_scored_as_plain(model, questions, tmp_path):
    run(model, questions[:8:4], Method("mine", Ablation()), out=tmp_path)
    assert_as_generate(model, tmp_path, "mine", questions[:8:4], Ablation().hooks(), 10)
    assert margins(tmp_path, "mine") != pytest.approx(margins(tmp_path, "plain"), abs=0.01)


def test_the_photos_that_an_intervention_has_seen_are_left_out(ict):
    assert Method("mine", Ablation(seen=ict.shift().seen)).provenance.photos == ict.provenance.photos


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (lambda: Method("mine", [("blocks.9.hook_resid_post", print)]), "no hook point"),
        (lambda: Method("mine", push()[0]), "list of"),
        (lambda: Method("mine", [("hook_embed", lambda x, hook: x[:, :1])]), "returned shape"),
        (lambda: Method("mine", [("hook_embed", lambda x, hook: x / 0)]), "overflowed"),
        (lambda: Method("mine", rule=lambda logits: logits), "LogitRule"),
        (lambda: Method("mine", Shift(torch.ones(64), site="image_embed")), "64 wide"),
        (lambda: Method("plain", push()), "rename"),
        (lambda: Method("../mine"), "names files"),
    ],
)
def test_a_mistake_in_a_method_is_named_and_leaves_no_hook(model, questions, method, cause):
    with pytest.raises(InputError, match=cause):
        run(model, questions[:2], method())
    assert not model.list_hooks()


def test_a_shift_given_as_the_fit_is_sent_to_the_right_argument(model, questions):
    with pytest.raises(InputError, match=r"Method\(name"):
        run(model, questions, steering=Shift(noise(3, 4, 8)))
