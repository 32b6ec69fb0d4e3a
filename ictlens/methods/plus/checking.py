"""Descriptions under `ict-plus`: each object is checked as it is named, and taken back if it is doubted."""

import re
from dataclasses import dataclass

from ictlens.core.interventions import Intervention
from ictlens.engine.reply import Claim
from ictlens.methods.plus import objects

# What must follow a name before it is certain: "car" may yet become "carpet", and "train" "train tracks".
_SETTLED = re.compile(r"\s*[^\w\s-]|\s*\n|\s+[\w-]+[^\w-]")


@dataclass(frozen=True)
class ObjectCheck:
    """A `Check` whose claims are that the named objects are in the photo."""

    shift: Intervention
    given: frozenset[str]
    """The classes that the prompt names, which the reply may speak of whether or not they are there."""

    def claims(self, sentence: str, finished: bool) -> list[Claim]:
        return [
            Claim(mention.start, objects.question_about(mention.word))
            for mention in objects.claims(sentence)
            if mention.name not in self.given and (finished or _SETTLED.match(sentence, mention.end))
        ]

    def doubts(self, margin: float) -> bool:
        return objects.probability(margin) < objects.DOUBTED_BELOW
