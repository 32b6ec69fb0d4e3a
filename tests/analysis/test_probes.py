"""Probes and shifts against scikit-learn and plain arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from ictlens import InputError, Shift, mean_shift, train_probes
from ictlens.analysis.folds import assign_folds
from ictlens.analysis.similarity import best_pairing, cka, project, ridge, rotation
from ictlens.analysis.sparse import best_heads, sparse_logistic, sparse_ridge
from ictlens.analysis.svm import fit_svms

quick = settings(derandomize=True, deadline=None, max_examples=30, database=None)


def sides(rows=60, shape=(3, 5, 8), seed=0):
    return torch.randn(2, rows, *shape, generator=torch.Generator().manual_seed(seed))


@quick
@given(st.integers(0, 999), st.integers(4, 90), st.sampled_from([0.02, 1, 30]), st.sampled_from([0, 0.5, 4]))
def test_the_batched_svm_reaches_linear_svcs_optimum(seed, rows, scale, gap):
    y = torch.arange(rows) % 2 * 2.0 - 1
    x = scale * (torch.randn(3, rows, 6, generator=torch.Generator().manual_seed(seed)) + 2 + gap * y[:, None])
    x = torch.nn.functional.pad(x, (0, 1), value=1.0)
    for features, weights in zip(x.double(), fit_svms(x, y).double(), strict=True):
        theirs = LinearSVC(tol=1e-10, dual=False, fit_intercept=False, max_iter=10**5).fit(features, y).coef_[0]
        ours, best = (
            w @ w / 2 + (1 - y * (features @ w)).relu().square().sum() for w in (weights, torch.tensor(theirs))
        )
        assert ours <= best * 1.001 + 1e-7


def test_features_too_large_for_float32_still_solve():
    trusted, untrusted = sides() * 100 + 1e5
    trusted[:, 1, 2, :4] += 2000
    assert train_probes(trusted, untrusted).accuracy[1, 2] == 1


@pytest.mark.parametrize("estimator", [None, LogisticRegression(), KNeighborsClassifier(3)], ids=str)
def test_accuracy_equals_a_scikit_learn_loop(estimator):
    trusted, untrusted = sides()
    trusted, groups = trusted + 0.4, [row // 3 for row in range(60)]
    scores = train_probes(trusted, untrusted, groups=groups, estimator=estimator)
    x, y, fold = torch.cat([trusted, untrusted]), np.arange(120) < 60, scores.folds
    for layer, head in np.ndindex(3, 5):
        probe, own = estimator or LinearSVC(tol=1e-8), x[:, layer, head]
        right = [accuracy_score(y[~part], probe.fit(own[part], y[part]).predict(own[~part])) for part in (fold, ~fold)]
        assert float(scores.accuracy[layer, head]) == pytest.approx(np.mean(right))


@quick
@given(
    st.lists(st.integers(0, 9), min_size=2, max_size=40).filter(lambda groups: len(set(groups)) > 1), st.integers(0, 9)
)
def test_no_group_is_in_both_folds_and_order_does_not_matter(groups, seed):
    labels = [True] * len(groups) + [False] * len(groups)
    fold = assign_folds(labels, groups * 2, seed).tolist()
    first, second = (
        {group for group, at in zip(groups * 2, fold, strict=True) if at == side} for side in (True, False)
    )
    assert first and second and not first & second
    assert assign_folds(labels, groups[::-1] * 2, seed).tolist() == fold[::-1]


@pytest.mark.parametrize("estimator", [None, LogisticRegression(), KNeighborsClassifier(9)], ids=str)
@pytest.mark.parametrize("n_trusted", [180, 20])
def test_uneven_sides_score_chance_on_noise_and_still_show_a_signal(estimator, n_trusted):
    rows = sides(200)[0]
    rows[:n_trusted, 2, 1] += 1
    scores = train_probes(rows[:n_trusted], rows[n_trusted:], estimator=estimator, floor=True)
    noise = scores.accuracy.flatten().sort().values[:-1]
    assert scores.top_heads(1) == [(2, 1)] and scores.accuracy[2, 1] > 0.75
    assert float(noise.mean()) == pytest.approx(0.5, abs=0.05) and noise.max() < 0.7 and scores.floor < 0.7


def test_uneven_sides_equal_scikit_learns_balanced_svm_and_accuracy():
    x, y = sides(100)[0], np.arange(100) < 80
    x[:80] += 0.4
    scores = train_probes(x[:80], x[80:])
    fold = scores.folds.numpy()
    for layer, head in np.ndindex(3, 5):
        probe, own = LinearSVC(tol=1e-8, class_weight="balanced"), x[:, layer, head].numpy()
        right = [balanced_accuracy_score(y[~at], probe.fit(own[at], y[at]).predict(own[~at])) for at in (fold, ~fold)]
        assert float(scores.accuracy[layer, head]) == pytest.approx(np.mean(right))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_strided_half_precision_rows_score_as_their_float32_copy(dtype):
    halves = (300 * sides()).to(dtype)[:, :, ::2, 1:4]
    found, expected = train_probes(*halves), train_probes(*halves.float().contiguous())
    assert torch.equal(found.accuracy, expected.accuracy) and torch.equal(found.margin, expected.margin)


def test_no_result_depends_on_the_default_device():
    (a, b), label, weight = sides(), torch.arange(60) % 2 == 0, torch.ones(60)

    def results():
        return [
            train_probes(a, b[:30], floor=True).margin,
            train_probes(a.numpy(), b, estimator=LogisticRegression()).top_heads(3),
            fit_svms(a[:, 0].transpose(0, 1) * 100 + 1e5, label * 2.0 - 1),
            best_heads(a, label, weight, 2),
            sparse_logistic(a, [(0, 1)], label, weight, 0.1)[0],
            sparse_ridge(a, [(0, 1)], label.float(), weight)[0],
            best_pairing(cka(a[:3, 0], b[:3, 0]))[1],
            ridge(a[:, 0, 0], b[:, 0, 0], 0.1),
            rotation(4, torch.Generator().manual_seed(0)),
            project(a[:, 0, 0].bfloat16(), "pca"),
        ]

    with torch.device("meta"):
        found = results()
    np.testing.assert_equal([np.asarray(each) for each in found], [np.asarray(each) for each in results()])


def test_a_tie_in_accuracy_goes_to_the_wider_margin():
    trusted, untrusted = sides()
    for head, gap in {(0, 0): 6, (2, 4): 30, (1, 3): 12}.items():
        trusted[:, head[0], head[1]] += gap
    scores = train_probes(trusted, untrusted)
    assert scores.top_heads(3) == [(2, 4), (1, 3), (0, 0)]
    assert (scores.accuracy == 1).sum() == 3


def test_a_head_that_is_always_zero_scores_chance():
    trusted, untrusted = sides() * (torch.arange(5) > 0)[:, None]
    scores = train_probes(trusted, untrusted[:40])
    assert scores.margin[:, 0].eq(0).all() and scores.accuracy.isfinite().all()


def test_shifts_equal_their_formulas():
    trusted, untrusted = sides()
    difference = (trusted - untrusted).mean(0)
    close(mean_shift(trusted.numpy(), list(untrusted.split(7))).vectors, difference)
    direction = difference[2, 1] / difference[2, 1].norm()
    spread = np.std((torch.cat([trusted, untrusted])[:, 2, 1] @ direction).numpy())
    close(mean_shift(trusted, untrusted, scale="spread").vectors[2, 1], direction * float(spread))


def test_on_another_librarys_hook_point_a_shift_moves_the_last_position():
    vectors = sides()[0, 0]
    _, hook = Shift(vectors).hooks(2)[1]
    moved = hook(torch.zeros(2, 4, 5, 8), hook=object())
    assert not moved[:, :-1].any() and torch.equal(moved[0, -1], 2 * vectors[1])


def test_a_random_shift_keeps_heads_and_norms_only():
    shift = Shift(sides()[0, 0]).keep([(0, 1), (2, 2)])
    control = shift.randomised(seed=1)
    close(control.vectors.norm(dim=-1), shift.vectors.norm(dim=-1))
    assert torch.cosine_similarity(control.vectors, shift.vectors, dim=-1).abs().max() < 0.9
    close((shift - 3 * control + -shift).vectors, -3 * control.vectors)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda a, b: train_probes(a, b[:, :2]), "different heads"),
        (lambda a, b: train_probes(a[0], b[0]), "row, layer, head, d_head"),
        (lambda a, b: train_probes(a / 0, b), "NaN"),
        (lambda a, b: train_probes(a, b, groups=[0] * 60), "two groups"),
        (lambda a, b: train_probes(a, b, groups=[0, 1]), "2 groups for"),
        (lambda a, b: train_probes(a, b).top_heads(16), "has 15 heads"),
        (lambda a, b: mean_shift(a, b).hooks(float("nan")), "finite"),
        (lambda a, b: mean_shift(a, b).hooks(positions="first"), "positions"),
    ],
)
def test_bad_input_names_its_cause(attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt(*sides())
