"""Checking a description: the model is asked about each thing that it named, and doubted ones are taken out."""

from collections.abc import Sequence
from dataclasses import replace

from ictlens.core.answers import Answer, Checked, has_thinking
from ictlens.data.english import WORD, singular
from ictlens.data.lexicon import Mention
from ictlens.methods.plus.editing import without
from ictlens.methods.plus.objects import claims, is_doubted, probability


def to_check(prompt: str, draft: str) -> list[str]:
    """The things that a description names, each once. It may speak of those that the prompt names, there or not."""
    return list(dict.fromkeys(mention.word for mention in _own_claims(prompt, draft)))


def edited(prompt: str, answer: Answer, checks: Sequence[Checked]) -> Answer:
    """The answer's draft without the things that these checks doubt."""
    draft = answer.draft or answer.text
    doubted = {each.name for each in checks if is_doubted(each.name, probability(each.margin))}
    text = without(draft, [(each.start, each.end) for each in _own_claims(prompt, draft) if each.word in doubted])
    return replace(answer, text=text, draft=None if text == draft else draft, checks=tuple(checks))


def _own_claims(prompt: str, draft: str) -> list[Mention]:
    if has_thinking(draft):
        return []
    given = {each.name for each in claims(prompt)} | set(map(singular, WORD.findall(prompt.lower())))
    return [each for each in claims(draft) if each.name not in given and each.word not in given]
