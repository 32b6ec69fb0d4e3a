"""Running `evaluate`, and reading back what it stored."""

import json

import oracle
import pytest
import torch

from ictlens import Item, evaluate
from ictlens.core.answers import parse_answer

INSTRUCTION = " Please answer yes or no."


def run(model, questions, *methods, **options):
    return evaluate(model, questions, methods=methods or None, progress=False, **options)


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name not in (".lock", "seconds.json")
    }


def stored(folder, method, benchmark="random"):
    """A method's rows in a results folder."""
    return list(map(json.loads, (folder / "answers" / benchmark / f"{method}.jsonl").read_text().splitlines()[1:]))


def margins(folder, method, benchmark="random"):
    return [row["margin"] for row in stored(folder, method, benchmark)]


def described(questions):
    """Two open questions about the first question's photo."""
    return [
        Item(key, questions[0].image, text, benchmark="open") for key, text in enumerate(["Describe", "What is it"])
    ]


def hooked(model, prompt, image, hooks, length):
    """The tokens that `generate` gives inside `model.hooks`, and the yes/no margin at the first."""
    with model.hooks(hooks):
        output = model.generate(
            prompt, image=image, max_new_tokens=length, return_dict_in_generate=True, output_logits=True
        )
    return output.sequences[0, -len(output.logits) :].tolist(), oracle.margin(model, output.logits[0][0])


def assert_as_generate(model, folder, method, items, hooks, length):
    """The stored replies and margins are those of `generate`, which a yes/no question cuts at its answer."""
    for item, row in zip(items, stored(folder, method, items[0].benchmark), strict=True):
        tokens, margin = hooked(model, item.text + INSTRUCTION * item.task.yes_no, item.image, hooks, length)
        texts = [oracle.text(model, tokens[:end]) for end in range(1, len(tokens) + 1)]
        answered = [text for text in texts if item.task.yes_no and parse_answer(text) is not None]
        assert row["answer"] == (answered[0] if answered else texts[-1])
        assert not item.task.yes_no or row["margin"] == pytest.approx(margin, abs=2e-3)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def push(size=1.0):
    """Hooks as a newcomer writes them: in place, at the last position of whatever they are given."""

    def add(x, hook):
        x[:, -1] += size * noise(x.shape[-1])

    return [("blocks.1.hook_resid_post", add)]
