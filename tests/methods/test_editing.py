"""Taking doubted things out of a description."""

import random
import re

import pytest

from ictlens.methods.plus.editing import without

CASES = {
    "A man walks. A cat sits by him. It is grey. The sky is blue.": "A man walks. The sky is blue.",
    "The image shows a man sitting with a small cat.": "The image shows a man sitting.",
    "The room has a bed, a cat, a lamp, and a rug.": "The room has a bed, a lamp, and a rug.",
    "I can see a grey cat and a lamp.": "I can see a lamp.",
    "There is a bed. A cat and a lamp are on it.": "There is a bed.",
    "There is a bed. The table is covered with a cat.": "There is a bed.",
    "There is a bed. The lamp is next to a cat.": "There is a bed.",
    "There is a bed. The lamp is between a cat and a rug.": "There is a bed.",
    "A cat is on the rug, and there is a bed.": "There is a bed.",
    "There is a bed. A cat is on the rug, and it is grey.": "There is a bed.",
    "The image shows a room with a focus on a cat.": "The image shows a room.",
    "A bed. It has a variety of cats, including tabbies, strays, and kittens.": "A bed.",
    "The image shows a game, focusing on a man and a cat.": "The image shows a game, focusing on a man.",
    "The image depicts a man and a cat on a bike.": "The image depicts a man on a bike.",
    "The image depicts two birds perched on a cat.": "The image depicts two birds.",
    "There is a bed, and there is a cat that": "There is a bed.",
    "Things:\n1. **Bed**: It is wide.\n2. **Cat**:\n   - It is grey.\n3. **Rug**: It is red.": (
        "Things:\n1. **Bed**: It is wide.\n2. **Rug**: It is red."
    ),
    "A bed.\n\n### Animals\n- A cat sleeps.\n\n### Floor\n- A rug.": "A bed.\n\n### Floor\n- A rug.",
    "A cat sleeps.": "A cat sleeps.",  # nothing would be left
}


def without_cats(text):
    return without(text, [found.span() for found in re.finditer("cat", text, re.IGNORECASE)])


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_a_thing_goes_with_its_place_in_a_list_its_phrase_or_its_sentence(text, expected):
    assert without_cats(text) == expected


def test_no_word_comes_in_and_no_doubted_one_stays():
    pieces, shuffler = re.findall(r"\S+\s*", " ".join(CASES)), random.Random(0)
    for _ in range(500):
        text = "".join(shuffler.choices(pieces, k=shuffler.randint(1, 40)))
        edited = without_cats(text)
        before, after = (re.findall("[a-z]+", each.lower().replace(" and ", " ")) for each in (text, edited))
        remaining = iter(before)
        assert all(word in remaining for word in after if word != "and")
        assert edited == text or "cat" not in after
