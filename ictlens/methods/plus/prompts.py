"""The prompts that `ict-plus` learns from. Their wordings are model-written."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ictlens.core.files import seed_from
from ictlens.data.photos import Photo
from ictlens.methods.plus.readout import Kind
from ictlens.tasks.chair import DESCRIBE
from ictlens.tasks.pope import ask_about, object_of, with_article
from ictlens.tasks.sampling import build_questions
from ictlens.tasks.yesno import PROMPTS

_OBJECTS_PER_PHOTO = 8
_REWORDED = 0.3
_FEWEST_PER_LIST = 150  # with few photos, each gets more of the gates' prompts

_PRESENCE = (
    "Is there {a} in the image?",
    "Is there {a} in this image?",
    "Is there {a} in this picture?",
    "Is there {a}?",
    "is there {a} here",
    "Are there any {name}s in the image?",
    "Do you see {a}?",
    "Can you see {a} in the photo?",
    "Does the image contain {a}?",
    "Does this picture have {a} in it?",
    "Is {a} present in the scene?",
    "Has this photo got {a}?",
    "Look closely. Is there any {name} in view?",
    "Tell me whether there is {a} in this image.",
)
_OTHER_YES_NO = (
    "Is the {name} {colour}?",
    "Is the {name} in the image {colour}?",
    "Is the background {colour}?",
    "Are there {number} {name}s in the image?",
    "Are there only {number} {name}s in this picture?",
    "Is there only one {name} in the image?",
    "Is there a total of {number} {name}s in the image?",
    "Do you see more than {number} {name}s?",
    "Is the {name} on the {side} of the image?",
    "Is the {name} to the {side} of the {second}?",
    "Is there {a} on the {side} of the {second}?",
    "Is the {name} bigger than the {second}?",
    "Is the {name} moving?",
    "Does the {name} look old?",
    'Is the word in the image "{word}"?',
    'Does the sign say "{word}"?',
    "Is there no {name} in the image?",
    "Is the {name} missing from the picture?",
    "Is this image free of {name}s?",
    "Is this photo taken indoors?",
    "Is it raining in the picture?",
    "Is this image blurry?",
    "Was this taken at night?",
    "Is {a} heavier than a house?",
    "Would you like to own {a}?",
    "Is {number} an even number?",
)
# Worded like a question of presence, but about colour, number or text: the gate's hardest cases.
_LOOKALIKES = (
    "Is there a {colour} {name} in the image?",
    "Is there a {colour} {name} in this picture?",
    "Do you see a {colour} {name}?",
    "Does the image contain a {colour} {name}?",
    "Is there {a} with {colour} parts in the photo?",
    "Can you see {number} {name}s in the photo?",
    "Does the image contain {number} {name}s?",
    "Do you see the word '{word}' in the image?",
    'Is there a sign that says "{word}" in this image?',
    "Does the image contain the text {word}?",
)
_OPEN = (
    "What color is the {name}?",
    "What is the main colour in this image?",
    "Name the colours of the {name} in the picture.",
    "Describe the color of the {name}.",
    "How many {name}s are there?",
    "How many {name}s are in the image?",
    "Count the {name}s in this photo.",
    "What does the text in the image say?",
    "What is written on the {name}?",
    "Transcribe this image.",
    "Read the caption.",
    "Read out any words that you see.",
    "Where is the {name}?",
    "What is the {name} made of?",
    "What is the {name} doing?",
    "Which is closer, the {name} or the {second}?",
    "What is the weather like?",
    "What time of day is it?",
    "What is missing from this picture?",
    "What could I add to this scene?",
    "Write a poem about {a}.",
    "Make up a story about this photo.",
    "What is {number} plus {number}?",
    "Translate '{name}' into French.",
)
_DESCRIPTION = (
    DESCRIBE,
    "Describe the image.",
    "Describe this picture briefly.",
    "describe the photo",
    "Can you describe this image?",
    "Please help me describe the image in detail.",
    "What do you see?",
    "What is in this image?",
    "What is happening in this picture?",
    "Write a caption for this photo.",
    "Give a detailed description of the scene.",
    "List the objects in the image.",
    "Tell me about this image.",
    "Summarize what the photo shows in one sentence.",
)
_FILLERS = {
    "colour": ("red", "blue", "green", "yellow", "white", "black", "brown", "pink", "gray", "golden", "beige"),
    "word": ("open", "hotel", "Welcome", "coffee", "PARKING", "42", "main street"),
    "number": ("two", "three", "four", "five"),
    "side": ("left", "right"),
}


class Lesson(NamedTuple):
    """A prompt to read the heads at."""

    text: str
    kind: Kind
    name: str = ""
    present: bool = False
    weight: float = 0.0
    """Its share in the presence probe's loss."""


def lessons(photos: Sequence[Photo], *, prompt: str, seed: int) -> dict[Path, tuple[Lesson, ...]]:
    """Each photo's prompts; none if no photo has both a present and an absent object.

    Half the weight is on balanced questions, where an object's name tells nothing, and half on adversarial ones,
    whose absent objects fit the scene. Either kind alone gains on itself and loses on the other.
    """
    sets = [
        (1 / 4, build_questions(photos, sampling="balanced", per_photo=_OBJECTS_PER_PHOTO, seed=seed)),
        (1 / 4, build_questions(photos, sampling="balanced", per_photo=_OBJECTS_PER_PHOTO, seed=seed + 1)),
        (1 / 2, build_questions(photos, sampling="adversarial", per_photo=_OBJECTS_PER_PHOTO, seed=seed)),
    ]
    weights: defaultdict[Path, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for share, questions in sets:
        for question in questions:
            weights[question.image][object_of(question)] += share / len(questions)
    if not weights:
        return {}
    names = sorted({name for asked in weights.values() for name in asked})
    shuffler, instructions = random.Random(seed_from("plus", seed)), [PROMPTS[prompt], "", *PROMPTS.values()]

    def worded(template: str, name: str) -> str:
        fillers = {slot: shuffler.choice(words) for slot, words in _FILLERS.items()}
        text = template.format(a=with_article(name), name=name, second=shuffler.choice(names), **fillers)
        return text + (shuffler.choice(instructions) if template in (*_PRESENCE, *_OTHER_YES_NO, *_LOOKALIKES) else "")

    def asking(name: str) -> str:
        reworded = shuffler.random() < _REWORDED
        return worded(shuffler.choice(_PRESENCE), name) if reworded else ask_about(name) + PROMPTS[prompt]

    plan = {}
    gates: list[tuple[Kind, Sequence[str], int]] = [
        ("other", _OTHER_YES_NO, 1),
        ("other", _LOOKALIKES, 2),
        ("other", _OPEN, 1),
        ("description", _DESCRIPTION, 1),
    ]
    for photo in photos:
        present = {name.lower() for name in photo.objects}
        asked = [Lesson(asking(name), "presence", name, name in present, w) for name, w in weights[photo.image].items()]
        for kind, templates, fewest in gates:
            count = min(len(templates) // 2, max(fewest, _FEWEST_PER_LIST // len(photos)))
            about = sorted(present) + shuffler.sample(names, 1)
            asked += [Lesson(worded(each, shuffler.choice(about)), kind) for each in shuffler.sample(templates, count)]
        plan[photo.image] = tuple(asked)
    return plan
