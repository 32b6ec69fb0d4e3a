"""The runner: its answers, its controls, and its folder."""

import json
import shutil
from dataclasses import replace

import oracle
import pytest
import tiny
import torch
from conftest import write_coco, write_lines
from scoring import contents
from sklearn.metrics import roc_auc_score

from ictlens import (
    ICT,
    HookedLVLM,
    InputError,
    Method,
    Results,
    build_questions,
    evaluate,
    load_chair,
    load_open,
    score_files,
    sweep,
)
from ictlens.core.files import exclusive
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.tree import TokenTree

SIX = ["plain", "ict", "ict-image", "ict-object", "yes-bias", "random-shift"]


def run(model, questions, **options):
    return evaluate(model, questions, progress=False, **options)


def test_every_method_equals_the_plain_loop(model, ict, questions):
    ict = replace(ict, tuning=replace(ict.tuning, yes_bias=2.0))
    results, labels = run(model, questions, steering=ict), [question.label for question in questions]
    assert [row["method"] for row in results.rows] == SIX
    shifts = [None, ict.shift(), ict.shift(beta=0), ict.shift(alpha=0, beta=3), None, ict.shift().randomised()]
    inputs = [
        oracle.inputs_for(model, f"{question.text} Please answer yes or no.", question.image) for question in questions
    ]
    for method, shift in zip(SIX, shifts, strict=True):
        logits = [oracle.next_logits(model, each, shift=shift) for each in inputs]
        margins = [oracle.margin(model, each) for each in logits]
        said = [oracle.text(model, [each.argmax()]) for each in logits]
        if method == "yes-bias":
            said = ["Yes" if margin + 2 > 0 else "No" for margin in margins]
        assert list(results.answers["random", method].values()) == said
        right = [word == ("Yes" if label else "No") for word, label in zip(said, labels, strict=True)]
        assert results.row(method)["accuracy"] == pytest.approx(sum(right) / len(right))
        assert results.row(method)["auroc"] == pytest.approx(roc_auc_score(labels, margins))
    assert len({tuple(answers.values()) for answers in results.answers.values()}) > 3


def test_alpha_zero_reproduces_plain_answer_for_answer(model, ict, questions):
    results = run(model, questions, methods=["plain", ict.at(alpha=0)])
    assert results.answers["random", "ict"] == results.answers["random", "plain"]
    assert [results.row("ict")[f"auroc_vs_plain{end}"] for end in ("", "_low", "_high")] == [0, 0, 0]
    assert "ict's accuracy is not distinguishable from plain" in str(results)


def test_too_few_photos_get_no_interval_and_no_verdict(model, ict, questions):
    results = run(model, questions, steering=ict, limit=3)
    assert results.rows[0]["images"] == 3 and "accuracy_low" not in results.rows[0] and not results.verdicts()


def test_ict_always_comes_with_its_controls(model, ict, questions):
    assert [row["method"] for row in run(model, questions[:2], methods=[ict]).rows] == [
        "plain",
        "ict",
        "yes-bias",
        "random-shift",
    ]
    assert [row["method"] for row in run(model, questions[:2], methods=["vcd"], controls=False).rows] == ["vcd"]


def test_sampling_gives_a_mean_and_spread_and_decodings_compose_with_ict(model, ict, questions, tmp_path):
    results = run(
        model,
        questions,
        methods=["sampled", "ict+vcd", "ict+opera", "vcd", "opera"],
        steering=ict,
        out=tmp_path,
        max_new_tokens=2,
    )
    folder = tmp_path / "answers" / "random"
    seeds = torch.tensor(
        [score_files(folder / "_questions.jsonl", file)[0]["accuracy"] for file in folder.glob("sampled*")]
    )
    row = results.row("sampled")
    assert len(seeds) == 3 and (row["accuracy"], row["accuracy_std"]) == pytest.approx(
        (seeds.mean().item(), seeds.std().item())
    )
    for decoding in ("vcd", "opera"):
        assert results.answers["random", f"ict+{decoding}"] != results.answers["random", decoding]


def test_each_photo_is_encoded_once_for_all_benchmarks_and_methods(model, ict, test_photos, monkeypatch):
    encoded, encode = [], PrefixPath.encode
    monkeypatch.setattr(PrefixPath, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    splits = [build_questions(test_photos, sampling=name) for name in ("random", "popular")]
    assert len(run(model, splits, methods=[*SIX, "vcd", "ict+vcd"], steering=ict).rows) == 16
    assert len(encoded) == 2 * len(test_photos)  # clean, and noised for VCD


def test_photos_that_the_steering_has_seen_are_left_out_under_any_name(model, ict, photos, questions, tmp_path):
    seen = [replace(each, id=-each.id) for each in build_questions(photos)]
    renamed = replace(seen[0], id="copy", image=shutil.copy(seen[0].image, tmp_path / "other name.png"))
    results = run(model, [*seen, renamed, *questions], steering=ict)
    assert {row["n"] for row in results.rows} == {len(questions)}
    assert "17 photos that the steering was fitted or tuned on were left out" in str(results)
    for options in ({"steering": ict}, {"methods": [Method("mine", -ict.shift())]}):
        with pytest.raises(InputError, match="none is left to test on"):
            run(model, seen, **options)
    assert run(model, seen, steering=ict, protocol="paper").rows[0]["n"] == len(seen)


def test_a_coco_id_counts_only_where_a_picture_is_not_known(model, tmp_path):
    ict = ICT.fit(model, write_coco(tmp_path / "2017", 4, name="{:012}.png"), progress=False)
    later = build_questions(write_coco(tmp_path / "2014", 6, seed=5, name="COCO_val2014_{:012}.jpg"))
    assert run(model, later, steering=ict).rows[0]["images"] == 6
    names = ("fit_images", "tuning_images")
    unseen = {name: tuple(replace(each, picture=None) for each in getattr(ict.origin, name)) for name in names}
    assert run(model, later, steering=replace(ict, origin=replace(ict.origin, **unseen))).rows[0]["images"] == 2


def test_the_steerings_prompt_and_preprocessing_are_followed(model, photos, questions, tmp_path):
    padding = HookedLVLM(model.hf_model, model.processor, pad=True)
    ict = ICT.fit(padding, photos, prompt="llava", progress=False)

    def scores(model, **options):
        return [{**row, "notes": None} for row in run(model, questions, methods=["plain"], **options).rows]

    followed = scores(model, steering=ict)
    assert followed == scores(padding, prompt="llava")
    assert followed != scores(model, prompt="llava")
    assert followed != scores(padding)


def test_a_rerun_reads_its_answers_back_and_adds_to_the_results(model, ict, questions, tmp_path, monkeypatch):
    first = run(model, questions, steering=ict, out=tmp_path)
    run(model, questions, methods=["vcd"], out=tmp_path)
    monkeypatch.delattr(PrefixPath, "encode")
    assert run(model, questions, steering=ict, out=tmp_path).rows == first.rows
    assert [row["method"] for row in Results.load(tmp_path).rows] == [*SIX, "vcd"]
    settings = json.loads((tmp_path / "answers" / "random" / "ict.jsonl").read_text().splitlines()[0])["settings"]
    assert {"model", "weights", "prompt", "decoding", "steering", "alpha", "seed"} <= set(settings)


@pytest.mark.parametrize("change", ["prompt", "seed", "alpha", "weights", "questions", "max_new_tokens"])
def test_a_rerun_with_other_settings_is_refused_and_changes_nothing(model, ict, questions, tmp_path, change):
    options = {"model": model, "questions": questions, "steering": ict, "out": tmp_path, "transfer": True}
    run(**options)
    before = contents(tmp_path)
    options |= {
        "prompt": {"prompt": "none"},
        "seed": {"seed": 1},
        "alpha": {"steering": ict.at(alpha=1)},
        "weights": {"model": tiny.build("llava")},
        "questions": {"questions": questions[2:]},
        "max_new_tokens": {"max_new_tokens": 2},
    }[change]
    with pytest.raises(InputError, match="an earlier run"):
        run(**options)
    assert contents(tmp_path) == before


def test_a_second_run_cannot_write_to_the_same_folder(model, questions, tmp_path):
    with exclusive(tmp_path), pytest.raises(InputError, match="another run is writing"):
        run(model, questions, out=tmp_path)


def test_running_out_of_memory_halves_the_pass_and_goes_on(model, ict, questions, monkeypatch):
    expected, failures = run(model, questions, steering=ict), []

    def exhaust(_, args):
        if args[0].shape[1] > 24:  # more than the prefix, midway through the layers
            failures.append(1)
            raise torch.OutOfMemoryError

    with model.parts.decoder.layers[1].register_forward_pre_hook(exhaust):
        assert run(model, questions, steering=ict).answers == expected.answers
    assert failures
    monkeypatch.setattr(TokenTree, "grow", lambda *_: exhaust(None, [torch.empty(1, 99)]))
    with pytest.raises(torch.OutOfMemoryError):
        run(model, questions)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["magic"]}, "unknown method"),
        ({"methods": ["ict-image"]}, "needs fitted steering"),
        ({"methods": ["vcd+opera"]}, "beam search"),
        ({"methods": [Method("Plain"), "plain"]}, "same name"),
        ({"protocol": "mine"}, "unknown protocol"),
        ({"questions": []}, "no questions"),
    ],
)
def test_bad_options_name_their_cause(model, questions, options, cause):
    with pytest.raises(InputError, match=cause):
        run(model, **{"questions": questions, **options})


def test_a_sweep_equals_one_evaluation_per_setting(model, ict, questions):
    results = sweep(
        model, questions, ict, alphas=torch.tensor([-2.0, 0, 3]).numpy(), betas=[0, 3], top_ks=[2, 4], progress=False
    )
    assert len(results.rows) == 2 + 12
    for alpha, beta, top_k in ((-2, 3, 2), (3, 0, 4), (0, 0, 2)):
        alone = run(model, questions, methods=[ict.at(alpha, beta, top_k)], max_new_tokens=1).row("ict")
        row = results.row(f"alpha={alpha},beta={beta},top_k={top_k}")
        assert [row[name] for name in ("f1", "yes_ratio", "auroc")] == [
            alone[name] for name in ("f1", "yes_ratio", "auroc")
        ]


def test_captions_and_open_questions_go_through_the_same_runner(model, ict, test_photos, tmp_path):
    folder = test_photos[0].image.parents[1]
    asked = write_lines(tmp_path / "wild.jsonl", [{"image": "photo1.png", "text": "<script>Why?</script>"}])
    items = [load_chair(folder / "instances.json", folder / "images"), load_open(asked, folder / "images")]
    results = run(model, items, methods=[ict], max_new_tokens=6, out=tmp_path / "out")
    assert {row["method"] for row in results.rows} == {"plain", "ict", "random-shift"}
    assert results.row("ict", "chair")["n"] == 8 and "chair_s_vs_plain_low" in results.row("ict", "chair")
    with model.hooks(ict.hooks()):
        assert results.answers["wild", "ict"][1] == model.generate(
            items[1][0].text, image=items[1][0].image, max_new_tokens=6
        )
    page = (tmp_path / "out" / "wild.html").read_text()
    assert "&lt;script&gt;Why?" in page and "<script>" not in page
