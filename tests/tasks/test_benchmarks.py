"""MME, CHAIR, multiple choice, and hub copies."""

import io
import json

import pytest
from conftest import picture, write_lines
from layouts import PAIR, write_hub_copy, write_mme

from ictlens import InputError, evaluate, load_chair, load_choices, load_mme, load_mmmu, load_pope, score_captions
from ictlens.core.answers import Answer
from ictlens.core.photo_ids import coco_id
from ictlens.data.lexicon import Lexicon
from ictlens.tasks.choice import parse_choice
from ictlens.tasks.mme import MMEScorer


def test_mme_scores_200_for_perfect_answers_and_50_for_all_yes(tmp_path):
    questions = load_mme(write_mme(tmp_path))
    names = list(dict.fromkeys(question.benchmark for question in questions))
    assert len(names) == 14 and len(load_mme(tmp_path, categories="paper")) == 5 * 4
    for name in names:
        items = [question for question in questions if question.benchmark == name]
        assert MMEScorer(items, [Answer("Yes, it is." if item.label else "no") for item in items]).row()["score"] == 200
        assert MMEScorer(items, [Answer("Yes")] * 4).row()["score"] == 50
    late = MMEScorer(items, [Answer(text) for text in ("yes", "no", "yes", "I say no")]).row()
    assert (late["accuracy"], late["accuracy_plus"], late["score"]) == (0.75, 0.5, 125)
    assert items[0].prompt("yes-no").count("Please answer") == 1


def test_an_unpaired_mme_question_is_refused(tmp_path, model):
    with pytest.raises(InputError, match="two questions per image"):
        evaluate(model, load_mme(write_mme(tmp_path, ["color"]))[:3])
    with pytest.raises(InputError, match="no MME category 'existence'"):
        load_mme(tmp_path, categories="paper")
    (tmp_path / "color" / "b.txt").write_text(PAIR.splitlines()[0])
    with pytest.raises(InputError, match=r"b\.txt, row 1: MME needs two questions per image, but b\.png has 1"):
        load_mme(tmp_path)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Children, mice and knives on the benches; two buses.", ["person", "mouse", "knife", "bench", "bus"]),
        ("A teddy bear and a bear.", ["teddy bear", "bear"]),
        ("A toilet with its seat up.", ["toilet"]),
        ("A passenger train passes a passenger on a seat.", ["train", "person", "chair"]),
        ("Wine glasses by the man's bow tie at home plate", ["wine glass", "person", "tie"]),
    ],
)
def test_mentions_follow_chairs_rules(caption, expected):
    assert Lexicon.load().mentions(caption) == expected


def test_chair_by_hand(tmp_path):
    (tmp_path / "truth.json").write_text(json.dumps({"1": ["cat", "couch"], "2": ["dog"]}))
    captions = [{"image_id": 1, "caption": "A cat, a dog and a puppy."}, {"image_id": 2, "caption": "A dog."}]
    row = score_captions(write_lines(tmp_path / "c.jsonl", captions), tmp_path / "truth.json")
    assert [row[name] for name in ("chair_s", "chair_i", "object_recall", "length")] == [1 / 2, 2 / 4, 2 / 3, 4.5]


def test_chair_matches_operas_published_figures(shared, cli):
    folder = shared / "chair"
    files = ["--answers", folder / "llava-1.5_opera.jsonl", "--objects", folder / "ground_truth_objects.json"]
    row = json.loads(cli("score", *files, "--words", folder / "synonyms.txt", "--json"))
    assert (100 * row["chair_s"], 100 * row["chair_i"]) == pytest.approx((44.6, 12.8), abs=0.5)


def test_objects_in_reference_captions_count_as_true(photos, tmp_path):
    folder = photos[0].image.parents[1]
    references = {
        "images": [{"id": 7, "file_name": "photo1.png"}],
        "annotations": [{"image_id": 7, "caption": "A sofa."}],
    }
    (tmp_path / "captions.json").write_text(json.dumps(references))
    plain, more = (
        load_chair(folder / "instances.json", folder / "images", captions=file)
        for file in (None, tmp_path / "captions.json")
    )
    assert more[0].truth - plain[0].truth == {"couch"} and more[1].truth == plain[1].truth


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("(B)", "B"),
        ("B", "B"),
        ("The answer is C.", "C"),
        ("Answer: B", "B"),
        ("(A) or B", "A"),
        ("red", None),
        ("D", None),
        ("BAD", None),
    ],
)
def test_a_choice_is_read_as_mmmu_reads_it_without_the_guess(reply, letter):
    assert parse_choice(reply, ["red", "green", "blue"]) == letter


def test_choices_load_from_a_file(tmp_path):
    rows = [{"image": "a.png", "question": "Which?", "options": "['red', 'green']", "answer": "b"}]
    (item,) = load_choices(write_lines(tmp_path / "q.jsonl", rows), tmp_path)
    assert item.prompt("yes-no").startswith("Which?\n\n(A) red\n(B) green\n\nAnswer with the option's letter")
    assert item.scorer([item] * 2, [Answer("B"), Answer("?")]).row() == {"n": 2, "accuracy": 0.5, "parsed": 0.5}
    with pytest.raises(InputError, match="row 1: the answer must be a letter from A to B"):
        load_choices(write_lines(tmp_path / "q.jsonl", [{**rows[0], "answer": "AB"}]), tmp_path)


def jpeg(seed):
    picture(seed).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def test_hub_copies_load_with_their_images(tmp_path):
    asked = [{"question": "Is there a cat?", "answer": answer, "image": jpeg(0)} for answer in ("Yes", "No")]
    source = {"image_source": "COCO_val2014_000000310196", "category": "popular"}
    rows = [{**row, **source, "id": str(n), "question_id": str(n + 1)} for n, row in enumerate(asked)]
    pope = load_pope(write_hub_copy(tmp_path / "pope", rows))
    assert [(each.id, each.label, each.benchmark) for each in pope] == [
        (1, True, "coco_pope_popular"),
        (2, False, "coco_pope_popular"),
    ]
    assert pope[0].image.read_bytes() == jpeg(0) and coco_id(pope[0].image.name) == 310196

    rows = [{**row, "question_id": "color/0001.png", "category": "color"} for row in asked]
    assert [each.benchmark for each in load_mme(write_hub_copy(tmp_path / "mme", rows))] == ["mme-color"] * 2

    row = {"id": "v_1", "question": "Which?", "options": "['a', 'b']", "answer": "A", "image_1": jpeg(1)}
    rows = [{**row, "question_type": kind} for kind in ("multiple-choice", "open")]
    copy = write_hub_copy(tmp_path / "mmmu", rows, config="Art", split="validation", column="image_1")
    assert [(each.id, each.options) for each in load_mmmu("Art", source=copy)] == [("v_1", ("a", "b"))]
