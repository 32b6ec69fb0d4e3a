"""Side passes, rules that combine their logits, and checks on replies, as a user writes them."""

import math
from dataclasses import dataclass

import oracle
import pytest
import torch
from PIL import Image
from scoring import INSTRUCTION, described, margins, push, run, stored

from ictlens import VCD, Claim, InputError, LogitRule, Method, SidePass, noised_inputs


def left_half(path):
    with Image.open(path) as image:
        return image.convert("RGB").crop((0, 0, image.width // 2, image.height))


@pytest.mark.few_families
def test_side_passes_equal_separate_runs_in_every_family(family, questions, tmp_path):
    shift, box = oracle.random_shift(family, 0), (0, 0, 0.5, 1)
    sides = {
        "blind": (SidePass.no_image(), None, None),  # a method's hooks do not act without an image
        "fixed": (SidePass.crop(box), left_half(questions[0].image), shift),
        "chosen": (SidePass.crop(lambda example: box), left_half(questions[0].image), shift),
    }
    methods = [
        Method(name, shift, rule=LogitRule([side], lambda main, other: 2 * main - other, cutoff=0.3))
        for name, (side, *_) in sides.items()
    ]
    asked, opened = questions[0], described(questions)[0]
    run(family, [[asked], [opened]], *methods, controls=False, max_new_tokens=3, out=tmp_path)
    for name, (_, shown, beside) in sides.items():

        def scores(prompt, tokens, shown=shown, beside=beside):
            main = oracle.next_logits(family, oracle.inputs_for(family, prompt, asked.image), tokens, shift)
            both = 2 * main - oracle.next_logits(family, oracle.inputs_for(family, prompt, shown), tokens, beside)
            return both, both.masked_fill(main < main.max() + math.log(0.3), -math.inf)

        expected = oracle.margin(family, scores(asked.text + INSTRUCTION, [])[0])
        assert margins(tmp_path, name) == pytest.approx([expected], abs=2e-3)
        reply = oracle.decode(family, lambda tokens: scores(opened.text, tokens)[1].argmax(), 3)
        assert stored(tmp_path, name, "open")[0]["answer"] == reply


def test_a_noised_side_pass_is_the_same_on_both_engines_and_gets_the_hooks(model, questions, tmp_path):
    shift, rule = oracle.random_shift(model, 0), LogitRule([SidePass.noised(700)], lambda _, noised: noised)
    idle = [("hook_embed", lambda x, hook: None)]
    methods = Method("shared", shift, rule=rule), Method("alone", shift.hooks() + idle, rule=rule)
    run(model, questions[:2], *methods, controls=False, out=tmp_path)
    inputs = [noised_inputs(model, each.text + INSTRUCTION, image=each.image, step=700) for each in questions[:2]]
    expected = [oracle.margin(model, oracle.next_logits(model, dict(each), shift=shift)) for each in inputs]
    for name in ("shared", "alone"):
        assert margins(tmp_path, name) == pytest.approx(expected, abs=1e-3)


@dataclass
class Negated:
    """A rule of a user's own, with no side pass and, as a plain dataclass, no hash."""

    sides: tuple = ()
    cutoff: float = 0.0

    def combine(self, logits):
        return -logits


def test_a_rule_needs_no_side_pass(model, questions, tmp_path):
    run(model, questions[:2], Method("mine", rule=Negated()), max_new_tokens=1, out=tmp_path)
    logits = [model(each.text + INSTRUCTION, image=each.image)[0, -1].detach() for each in questions[:2]]
    assert margins(tmp_path, "mine") == pytest.approx([oracle.margin(model, -each) for each in logits], abs=1e-3)


def test_joined_methods_keep_the_hooks_of_one_and_the_rule_of_the_other(model, questions, tmp_path):
    joined, whole = Method("mine", push()) + Method("vcd", rule=VCD()), Method("whole", push(), rule=VCD())
    run(model, questions[:2], joined, whole, "vcd", controls=False, out=tmp_path)
    assert margins(tmp_path, "mine+vcd") == margins(tmp_path, "whole") != margins(tmp_path, "vcd")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (LogitRule([], lambda logits: logits[0]), "one tensor of shape"),
        (LogitRule([], lambda logits: logits * torch.nan), "NaN"),
        (LogitRule([SidePass.crop((0, 0, 30, 20))], torch.add), "shares from 0 to 1"),
    ],
)
def test_a_mistake_in_a_rule_is_named(model, questions, rule, cause):
    with pytest.raises(InputError, match=cause):
        run(model, questions[:1], Method("mine", rule=rule))


@dataclass(frozen=True)
class Doubting:
    """It asks one question when a reply begins with `word`, and doubts a margin below `bar`."""

    word: str
    bar: float
    shift = None

    def claims(self, sentence, finished):
        return [Claim(0, "Is there a cat in the image?")] if sentence.startswith(self.word) else []

    def doubts(self, margin):
        return margin < self.bar


@pytest.mark.parametrize("hooks", [[], push(0.2)])
def test_a_check_takes_back_what_the_unhooked_model_doubts(model, questions, hooks):
    (item,) = asked = described(questions)[:1]
    side = oracle.inputs_for(model, "Is there a cat in the image?", item.image)
    margin, inputs = oracle.margin(model, oracle.next_logits(model, side)), model.prepare(item.text, image=item.image)
    first, second = model.run_with_hooks(inputs, fwd_hooks=hooks)[0, -1].topk(2).indices.tolist()
    bars = {"believed": margin - 0.01, "doubted": margin + 0.01}
    word = oracle.text(model, [first])
    methods = [Method(name, hooks, check=lambda example, bar=bar: Doubting(word, bar)) for name, bar in bars.items()]
    answers = run(model, asked, *methods, max_new_tokens=3).answers
    with model.hooks(hooks):
        assert answers["open", "believed"][0] == model.generate(inputs, max_new_tokens=3)
        assert answers["open", "doubted"][0] == model.generate(inputs, max_new_tokens=3, begin_suppress_tokens=[first])
    assert answers["open", "doubted"][0].startswith(oracle.text(model, [second]))
