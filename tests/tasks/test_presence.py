"""Telling a question of presence from any other, and finding the things in a description."""

import pytest

from ictlens.data.lexicon import Lexicon
from ictlens.methods.plus import prompts
from ictlens.methods.plus.objects import claims
from ictlens.tasks.pope import with_article
from ictlens.tasks.presence import asked_object
from ictlens.tasks.yesno import PROMPTS

OTHER_NAMES = ["accordion", "trash can", "picture frame", "light switch", "ceiling fan", "camera", "t-shirt", "piñata"]
NAMES = [*sorted(set(Lexicon.load().classes.values())), *OTHER_NAMES]
WORDINGS = [
    *(each for each in prompts._PRESENCE if "{name}s" not in each),
    "IS THERE {a} IN THE IMAGE ?",
    "  Is there {a} in the imange?\n",
    "Can {a} be seen anywhere in this photograph?",
    "I am looking for {a}. Is one shown here?",
    "Did the camera capture {a}?",
    "Would you say that this scene includes {a}?",
    "Please check if there is {a} in the picture.",
]


@pytest.mark.parametrize("wording", WORDINGS)
def test_every_name_is_found_in_every_wording(wording):
    for number, name in enumerate(NAMES):
        instruction = [*PROMPTS.values(), " Yes/no"][number % (len(PROMPTS) + 1)]
        if "{a}" in wording or not name.endswith("s"):
            assert asked_object(wording.format(a=with_article(name), name=name) + " " + instruction) == name


def test_a_plural_is_asked_about_in_the_singular():
    assert [asked_object(f"Are there any {each}?") for each in ("people", "knives", "Buses")] == [
        "person",
        "knife",
        "bus",
    ]


def test_no_other_prompt_is_taken_for_one():
    fillers = {
        "a": "a dog",
        "name": "dog",
        "second": "cat",
        **{key: words[0] for key, words in prompts._FILLERS.items()},
    }
    others = [
        *(*prompts._OTHER_YES_NO, *prompts._LOOKALIKES, *prompts._OPEN, *prompts._DESCRIPTION),
        "Can a dog swim?",
        "Is there a dog or a cat?",
        "Is there a dog running in the image?",
        "Is there only a dog in the image?",
        "Is there not a dog in the image?",
        "Isn't there a dog?",
        "Is this a photo of a dog?",
        "Is the man wearing a hat?",
        "Is there a problem with this image?",
        "Is there a dog? If so, describe it.",
        "There is a dog in the image.",
        "Gibt es einen Hund?",
        "",
    ]
    assert {text: name for text in others if (name := asked_object(text.format(**fillers)))} == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("An old accordion lies on a shelf, giving a sense of calm.", ["accordion", "shelf"]),
        ("The image is a black and white photograph of several tall lanterns.", ["lantern"]),
        (
            "A man wearing a blue jacket stands by a television. The jacket is wet.",
            ["man", "jacket", "television", "jacket"],
        ),
        ("There is no lamp, and it does not have a dog.", []),
    ],
)
def test_things_come_from_the_reply_and_not_only_from_a_list(text, words):
    assert [each.word for each in claims(text)] == words
