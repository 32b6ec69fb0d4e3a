"""Which field of an answer file is the reply, and which part of a reply is the answer."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from ictlens import InputError, Question, score_captions, score_files
from ictlens.core.answers import Answer, parse_answer
from ictlens.data.lexicon import Lexicon
from ictlens.tasks.base import Item
from ictlens.tasks.chair import Caption
from ictlens.tasks.choice import Choice, parse_choice
from ictlens.tasks.mme import MMEQuestion
from ictlens.tasks.yesno import YesNoScorer

quick = settings(derandomize=True, deadline=None, max_examples=50, database=None)
ASKED = [f"Is there a {name} in the image?" for name in ("cat", "dog", "cup", "kite")]
TRUTH, SAID = ["yes", "no", "yes", "no"], ["Yes", "Yes, there is.", "No", "Yes"]  # one is right


def scored(folder, layout, said=SAID, truth_field="label"):
    rows = [{"question_id": n, "image": "a.jpg", "text": ASKED[n], truth_field: TRUTH[n]} for n in range(4)]
    answers = [layout(n, ASKED[n], TRUTH[n], said[n]) for n in range(4)]
    answers = [row if "doc_id" in row else {"question_id": n, **row} for n, row in enumerate(answers)]
    return score_files(write_lines(folder / "q.jsonl", rows), write_lines(folder / "a.jsonl", answers))[0]


LAYOUTS = {
    "ours": lambda n, q, truth, reply: {"prompt": q, "answer": reply, "margin": None},
    "llava and vcd": lambda n, q, truth, reply: {"prompt": q, "text": reply, "model_id": "m", "metadata": {}},
    "truth in answer": lambda n, q, truth, reply: {"answer": truth, "text": reply},
    "truth as a boolean": lambda n, q, truth, reply: {"answer": truth == "yes", "text": reply},
    "question, truth, reply": lambda n, q, truth, reply: {"question": q, "answer": truth.title(), "text": reply},
    "question in text": lambda n, q, truth, reply: {"text": q, "answer": reply},
    "prompt in text": lambda n, q, truth, reply: {"text": f"{q} Say yes or no.", "label": truth, "answer": reply},
    "question row and prediction": lambda n, q, truth, reply: {"text": q, "answer": truth, "prediction": reply},
    "question row and response": lambda n, q, truth, reply: {"text": q, "label": truth, "response": reply},
    "reply and its reading": lambda n, q, truth, reply: {"text": reply, "answer": reply[:3].lower()},
    "chat saved whole": lambda n, q, truth, reply: {"text": f"USER: \n{q} Say yes or no. ASSISTANT: {reply}"},
    "prompt saved too": lambda n, q, truth, reply: {"answer": f"{q} Please answer yes or no. {reply}"},
    "reply that runs on": lambda n, q, truth, reply: {"text": f"{reply} {q} Answer: {truth}"},
    "lmms-eval": lambda n, q, truth, reply: {
        "doc_id": 9 - n,
        "target": truth,
        "filtered_resps": [reply],
        "input": q,
        "pope_accuracy": {"question_id": str(n), "ground_truth": truth},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("said", "accuracy"), [(SAID, 0.25), (["Yes", "No", "Yes", "No"], 1)])
def test_every_layout_scores_the_reply(layout, said, accuracy, tmp_path):
    assert scored(tmp_path, LAYOUTS[layout], said)["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("layout", "truth_field", "cause"),
    [
        (lambda n, q, truth, reply: {"text": q, "label": truth}, "label", "no reply.*'text' holds the questions"),
        (lambda n, q, truth, reply: {"text": q, "answer": truth}, "answer", "looks like a question file"),
        (lambda n, q, truth, reply: {"question": q, "answer": truth}, "label", "looks like a question file"),
        (lambda n, q, truth, reply: {"text": f"{q} Say yes or no."}, "label", "holds the questions"),
        (lambda n, q, truth, reply: {"text": q, "label": truth, "plain": reply}, "label", "column .* 'reply'"),
        (lambda n, q, truth, reply: {"answer": truth, "text": reply if n else None}, "label", "row 1: has no reply"),
        (lambda n, q, truth, reply: {"answer": "no", "text": reply}, "label", "'answer' and 'text' differ"),
        (lambda n, q, truth, reply: {"text": ASKED[n - 1], "answer": reply}, "label", "not the question in"),
    ],
)
def test_a_file_that_does_not_show_its_replies_is_refused(layout, truth_field, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        scored(tmp_path, layout, truth_field=truth_field)


def test_one_file_can_hold_questions_truth_and_replies(tmp_path):
    rows = [{"id": n, "question": ASKED[n], "answer": TRUTH[n], "text": SAID[n]} for n in range(4)]
    file = write_lines(tmp_path / "all.jsonl", rows)
    assert score_files(file, file)[0]["accuracy"] == 0.25


def test_a_caption_is_told_from_its_prompt_and_never_from_a_reference(tmp_path):
    (truth := tmp_path / "truth.json").write_text(json.dumps({"1": ["sofa"], "2": ["dog"]}))

    def chair(**fields):
        rows = [{"image_id": n, **fields} for n in (1, 2)]
        return score_captions(write_lines(tmp_path / "c.jsonl", rows), truth)["chair_s"]

    assert chair(text="Describe the photo.", caption="A couch.") == 0.5
    with pytest.raises(InputError, match="'caption' and 'response' differ"):
        chair(caption="A dog.", response="A cat.")
    with pytest.raises(InputError, match="holds the questions"):
        chair(text="Please describe this image in detail.")


ITEMS = {
    "yes-no": (Question(0, Path(), "", True), "Yes"),
    "mme": (MMEQuestion(0, Path(), "", True), "Yes"),
    "choice": (Choice(0, Path(), "", ("red", "green"), "B"), "B"),
    "chair": (Caption(0, Path(), "", frozenset({"dog"}), Lexicon.load()), "A dog."),
    "open": (Item(0, Path(), ""), "Two words"),
}


@pytest.mark.parametrize("kind", ITEMS)
def test_every_scorer_reads_only_what_follows_the_thinking(kind):
    item, reply = ITEMS[kind]
    thought = "No, the answer is (A): a cat."

    def row(text):
        return item.scorer([item] * 2, [Answer(text)] * 2).row()

    assert row(reply) != row("")
    assert row(f"<think>{thought}</think>\n\n{reply}") == row(f"{thought}\n</think> {reply}") == row(reply)
    assert row(f"<think>a</think> {thought} <think>b</think><answer>{reply}</answer>") == row(reply)
    assert row(f"<think>{reply}") == row(f"<think>a</think><think>{reply}") == row("")


def test_decoding_does_not_stop_inside_an_open_block():
    reply = "<think>No wait, yes or no.</think> Yes"
    assert [parse_answer(reply[:end]) for end in range(len(reply) + 1)] == [None] * len(reply) + [True]


def test_a_margin_at_the_start_of_thinking_gives_no_auroc():
    items = [Question(0, Path(), "", label) for label in (True, False)]
    assert "auroc" not in YesNoScorer(items, [Answer("<think></think>Yes", -1), Answer("No", 1)]).row()


@quick
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["Yes", "No", "Maybe"]), st.integers(1, 3))))
def test_an_unparsed_reply_scores_as_the_wrong_answer(rows):
    labels, said, weights = zip(*rows, (True, "Yes", 1), (False, "Maybe", 1), strict=True)
    read = [{"Yes": True, "No": False}.get(text, not label) for label, text in zip(labels, said, strict=True)]
    scorer = YesNoScorer([Question(0, Path(), "", label) for label in labels], list(map(Answer, said)))
    found = scorer.weighted(np.array([weights], float))
    for name in ("accuracy", "precision", "recall", "f1"):
        assert found[name][0] == pytest.approx(getattr(metrics, f"{name}_score")(labels, read, sample_weight=weights))
    assert found["yes_ratio"][0] == pytest.approx(np.average([text == "Yes" for text in said], weights=weights))


@pytest.mark.parametrize(
    "gap", [". ", ", ", "; ", ": ", "! ", "\n", "\r\n", "\n- ", "\n2. ", " - ", "—", " (", "\t", "/"]
)
def test_no_name_spans_punctuation_or_lines(gap):
    pairs = [("hot", "Dogs"), ("teddy", "bear"), ("train", "tracks"), ("baby", "elephant"), ("stop", "sign")]
    found = [Lexicon.load().mentions(gap.join(pair)) for pair in pairs]
    assert found == [["dog"], ["bear"], ["train"], ["person", "elephant"], []]


@pytest.mark.parametrize("caption", ["Hot dogs", "a hot  dog", "a hot\xa0dog", "**hot** dog"])
def test_spaces_and_emphasis_keep_a_name_whole(caption):
    assert Lexicon.load().mentions(caption) == ["hot dog"]


OPTIONS = ["cat", "car", "dog", "hot dog", "vitamin C", "1", "1.5", "A and B", "red"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("C. A dog is lying there.", "C"),
        ("A small dog is lying on the floor.", "C"),
        ("A bird", None),
        ("A cat", "A"),
        ("A is correct", "A"),
        ("Option A shows it", "A"),
        ("B, I think", "B"),
        ("I cannot tell", None),
        ("I'm unsure", None),
        ("The answer is I.", "I"),
        ("E. Vitamin C", "E"),
        ("H. A and B", "H"),
        ("It is B, not A.", "B"),
        ("(B). (A) is wrong.", "B"),
        ("The answer is B. (C) would bark.", "B"),
        ("B, as P(A) is small in D.C.", "B"),
        ("\\boxed{B}", "B"),
        ("The photo shows a scattered carpet.", None),
        ("The man is eating a hot dog.", "D"),
        ("It comes to 1.5 in all, roughly.", "G"),
        ("It comes to 21 in all, or 0.1, or -1.", None),
        ("The photo shows a car, not a cat.", "B"),
    ],
)
def test_a_choice_is_not_read_from_articles_pronouns_or_parts_of_words(reply, letter):
    assert parse_choice(reply, OPTIONS) == letter


def test_options_that_are_letters_or_empty_hide_no_letter():
    assert [parse_choice(reply, ["B", "A", ""]) for reply in ("(A)", "B", "one two three four five six")] == [
        "A",
        "B",
        None,
    ]
