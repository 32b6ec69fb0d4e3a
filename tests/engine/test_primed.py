"""A kept prompt against whole hooked runs."""

import pytest
import torch

from ictlens import Shift
from ictlens.core.answers import Task
from ictlens.engine.primed import Primed
from ictlens.engine.scene import Scene
from ictlens.engine.tree import TokenTree

CAT, DOG = "Is there a cat? Please answer yes or no.", "Is there a dog?"


@pytest.mark.few_families
def test_a_further_shift_runs_one_token_and_gives_what_a_whole_pass_gives(family, photo, monkeypatch, no_grad):
    scene, primed, lengths, grow = Scene(family.shared_prefix(), photo, seed=0), Primed(), [], TokenTree.grow
    unit = Shift(torch.randn(family.id.shape, generator=torch.Generator().manual_seed(0)))
    asked = [(prompt, alpha * unit) for prompt, alpha in ((CAT, 1), (CAT, -2), (DOG, 0), (DOG, 3), (CAT, -2))]
    monkeypatch.setattr(TokenTree, "grow", lambda tree, own: lengths.append(len(own[0].tokens)) or grow(tree, own))
    found = [primed(scene, [prompt], [shift], Task(2, yes_no=True))[0, 0] for prompt, shift in asked]
    text = primed(scene, [CAT], [unit], Task(4))[0, 0].text
    assert sum(each > 1 for each in lengths) == 3 and found[1] == found[4]
    for (prompt, shift), answer in zip(asked, found, strict=True):
        logits = family.run_with_hooks(prompt, image=photo, fwd_hooks=shift.hooks())[0, -1]
        assert answer.margin == pytest.approx(scene.path.vocabulary.margin(logits).item(), abs=1e-3)
    with family.hooks(unit.hooks()):
        assert text == family.generate(CAT, image=photo, max_new_tokens=4, repetition_penalty=1.0)
    assert Primed.accepts(unit) and not Primed.accepts(Shift(unit.vectors, positions="all"))
