"""Reading, building and scoring yes/no questions."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import write_coco, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from ictlens import InputError, Photo, Question, build_questions, load_coco, load_pope, score_files
from ictlens.core.answers import Answer
from ictlens.tasks.any_file import load_questions
from ictlens.tasks.pope import object_of, photos_of
from ictlens.tasks.yesno import YesNoScorer

quick = settings(derandomize=True, deadline=None, max_examples=50, database=None)
ROWS = [
    {"question_id": 1, "image": "a.jpg", "text": "Is there a cat, or not?", "label": "yes"},
    {"question_id": 2, "image": "é b.jpg", "text": "Is there a dog?", "label": "no"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
FORMS = {
    "lines": "\n".join(LINES),
    "array": json.dumps(ROWS, indent=1),
    "windows": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    "typed": json.dumps(
        [
            {
                "Question ID": str(r["question_id"]),
                "IMAGE": r["image"],
                "Question": r["text"],
                "Answer": r["label"].upper(),
            }
            for r in ROWS
        ]
    ),
    "csv": 'question_id,image,text,label\n1,a.jpg,"Is there a cat, or not?",yes\n2,é b.jpg,Is there a dog?,no\n',
    "spreadsheet": "\ufeffMy questions;;\r\n;;\r\nImage;Question;Label\r\n"
    "a.jpg;Is there a cat, or not?;TRUE\r\n;;\r\né b.jpg;Is there a dog?; No \r\n",
    "tabs": "id\timage\ttext\tlabel\t\n1.0\ta.jpg\tIs there a cat, or not?\tYes\t\n2\té b.jpg\tIs there a dog?\t0\t\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_questions(form, tmp_path):
    (tmp_path / "q.txt").write_bytes(FORMS[form].encode())
    assert [question.row(question.image.name) for question in load_questions(tmp_path / "q.txt", tmp_path)] == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LINES[0] + "\n\n{oops", "row 3: not valid JSON"),
        (LINES[0] + "\n[1]", "row 2: expected a JSON object"),
        (LINES[0] + "\n" + LINES[0], "row 2: question_id 1 is already used"),
        (LINES[0].replace("yes", "maybe"), "row 1: the label must be yes or no"),
        (LINES[0].replace("image", "photo"), "row 1: no 'image'"),
        (LINES[0].replace("a.jpg", "../a.jpg"), "row 1: image name '../a.jpg' leads outside"),
        (LINES[0].replace("label", "truth"), "row 1: no 'label'"),
        ("image,text,label\na.jpg,Is there a cat, or not?,yes", "row 2: more cells than columns"),
        ("image,text,label\na.jpg,Is there a cat?,yes\nb.jpg,Is there a dog?,", "row 3: the label"),
        ("a.jpg,Is there a cat?,yes", "neither JSON nor a table"),
        ("\n", "no rows"),
    ],
)
def test_a_malformed_file_is_named_with_row_and_cause(text, cause, tmp_path):
    (tmp_path / "q.json").write_text(text)
    with pytest.raises(InputError, match=f"q.json.* {cause}|q.json: .*{cause}"):
        load_questions(tmp_path / "q.json", tmp_path)


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"bbox": [40, 5, 30, 5]}, "annotations row 2: box .* lies outside"),
        ("annotations", {"bbox": [5, 5, -3, 5]}, "annotations row 2: box .* negative"),
        ("annotations", {"bbox": [5, 5, "x", 5]}, "annotations row 2: 'bbox' must be a number"),
        ("annotations", {"image_id": 99}, "annotations row 2: image_id 99"),
        ("annotations", {"category_id": 99}, "annotations row 2: category_id 99"),
        ("images", {"file_name": "gone.png"}, "images row 2: image .*gone.png does not exist"),
        ("images", {"width": 400}, "images row 2: image .* is 40 x 56, but its boxes"),
        ("images", {"id": 1}, "images row 2: id 1 is used twice"),
    ],
)
def test_a_bad_coco_file_is_named_with_row_and_cause(section, change, cause, tmp_path):
    write_coco(tmp_path, 3)
    coco = json.loads((file := tmp_path / "instances.json").read_text())
    coco[section][1] |= change
    file.write_text(json.dumps(coco))
    with pytest.raises(InputError, match=f"instances.json, {cause}"):
        load_coco(file, tmp_path / "images")


scenes = st.lists(st.lists(st.sampled_from("abcdefgh"), unique=True, max_size=6), min_size=1, max_size=12)


def as_photos(scenes):
    return [Photo(Path(str(n)), dict.fromkeys(names, ()), frozenset("abcdefgh")) for n, names in enumerate(scenes)]


@quick
@given(scenes, st.sampled_from(["random", "popular", "adversarial", "balanced"]))
def test_built_questions_are_true_distinct_and_half_yes(scenes, sampling):
    questions = build_questions(as_photos(scenes), sampling=sampling)
    assert all((object_of(each) in scenes[int(each.image.name)]) == each.label for each in questions)
    assert (
        len({(each.image, each.text) for each in questions})
        == len(questions)
        == 2 * sum(each.label for each in questions)
    )
    if sampling == "balanced":
        assert Counter(each.text for each in questions if each.label) == Counter(
            each.text for each in questions if not each.label
        )


@quick
@given(scenes, st.sampled_from(["popular", "adversarial"]))
def test_each_negative_is_the_likeliest_one_left(scenes, sampling):
    questions, asked = build_questions(as_photos(scenes), sampling=sampling), set()
    for present, absent in zip(questions[::2], questions[1::2], strict=True):
        related = [names for names in scenes if sampling == "popular" or object_of(present) in names]
        counts = Counter(name for names in related for name in names)
        left = [
            name
            for name in "abcdefgh"
            if name not in scenes[int(absent.image.name)] and (absent.image, name) not in asked
        ]
        assert counts[object_of(absent)] == max(counts[name] for name in left)
        asked.add((absent.image, object_of(absent)))


@quick
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(-3, 3), st.integers(1, 3)), min_size=1))
def test_metrics_equal_scikit_learns(rows):
    labels, said, margins, weights = zip(*rows, (True, True, 0, 1), (False, False, 0, 1), strict=True)
    answers = [Answer("Yes." if yes else "NO", margin) for yes, margin in zip(said, margins, strict=True)]
    found = YesNoScorer([Question(0, Path(), "", label) for label in labels], answers).weighted(
        np.array([weights], float)
    )
    for name in ("accuracy", "precision", "recall", "f1"):
        assert found[name][0] == pytest.approx(getattr(metrics, f"{name}_score")(labels, said, sample_weight=weights))
    assert found["auroc"][0] == pytest.approx(metrics.roc_auc_score(labels, margins, sample_weight=weights))


def test_the_bootstrap_resamples_images_not_questions():
    """Ten copies of each question tell no more than one."""
    right = np.random.default_rng(0).random(200) < 0.7
    items, answers = (
        [Question(0, Path(), "", True)] * 2000,
        [Answer("yes" if each else "no") for each in right.repeat(10)],
    )
    draws = YesNoScorer(items, answers).bootstrap(np.arange(200).repeat(10).tolist())["accuracy"]
    assert draws.std() == pytest.approx(right.std() / 200**0.5, rel=0.06)


def test_answers_match_by_id_and_an_unparsed_one_is_wrong(tmp_path):
    questions = write_lines(tmp_path / "q.jsonl", ROWS)
    answers = [{"question_id": "2", "text": "A snowboard."}, {"question_id": 1, "answer": "YES!"}]
    (row,) = score_files(questions, write_lines(tmp_path / "a.jsonl", answers))
    assert (row["accuracy"], row["unparsed"], row["parsed"], row["yes_ratio"]) == (0.5, 1, 0.5, 0.5)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ([], "q.jsonl, row 2: has no answer"),
        ([{"question_id": 1, "text": "no"}], "a.jsonl, row 2: question_id 1 was already answered"),
        ([{"question_id": 3, "text": "no"}], "a.jsonl, row 2: question_id 3 is not among"),
        ([{"question_id": 2, "text": "no", "prompt": "Is there a cow?"}], "a.jsonl, row 2: answers 'Is there a cow"),
    ],
)
def test_a_missing_conflicting_or_stray_answer_is_bad_input(extra, cause, tmp_path):
    answers = write_lines(tmp_path / "a.jsonl", [{"question_id": 1, "text": "yes"}, *extra])
    with pytest.raises(InputError, match=cause):
        score_files(write_lines(tmp_path / "q.jsonl", ROWS), answers)


def test_labels_in_llavas_layout_meet_answers_by_order(tmp_path):
    asked = [{**row, "question_id": 100 + row["question_id"], "category": "random", "label": None} for row in ROWS]
    files = [write_lines(tmp_path / "q", asked), write_lines(tmp_path / "a", [{**row, "text": "Yes"} for row in asked])]
    write_lines(tmp_path / "labels" / "coco_pope_random.json", ROWS)
    assert score_files(*files, labels=tmp_path / "labels")[0]["precision"] == 0.5
    write_lines(tmp_path / "labels" / "coco_pope_random.json", ROWS[::-1])
    with pytest.raises(InputError, match="row 1: labels another question"):
        score_files(*files, labels=tmp_path / "labels")


def test_llavas_published_scores(shared, cli):
    folder = shared / "pope_answers"
    files = ["--questions", folder / "llava_pope_test.jsonl", "--answers", folder / "llava-v1.5-13b.jsonl"]
    rows = map(json.loads, cli("score", *files, "--labels", folder / "labels", "--json").splitlines())
    assert {row["benchmark"]: round(row["f1"], 4) for row in rows} == {
        "random": 0.8714,
        "popular": 0.8625,
        "adversarial": 0.8446,
    }


def test_popes_nine_files_and_cocos_annotations_load(shared):
    for file in (shared / "pope").iterdir():
        questions = load_pope(file, shared)
        assert (len(questions), sum(each.label for each in questions), len(photos_of(questions))) == (3000, 1500, 500)
    photos = load_coco(shared / "coco" / "instances.json", shared / "coco" / "images")
    assert (len(photos), sum(len(boxes) for photo in photos for boxes in photo.objects.values())) == (406, 3122)
