"""The studies' statistics, against planted values and an independent implementation."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve

from refgraft.axis import Axis
from refgraft.methods.selection.diagnostics import geometry_of
from refgraft.results import statistics
from refgraft.results.detection import Roc
from refgraft.results.studies import fit_step, mean_overlap
from refgraft.results.verdict import undecided

STRENGTHS = np.linspace(0, 1.5, 13)


def planted(accuracies, questions=2000):
    difficulty = np.random.default_rng(0).random(questions)
    return [(difficulty < accuracy).tolist() for accuracy in accuracies]


def test_a_planted_step_is_found_whatever_overshooting_does():
    # By construction 10% of the rise is at 0.45, and 90% at 0.75.
    accuracies = 0.1 + 0.7 / (1 + 9 ** ((0.6 - STRENGTHS) / 0.15))
    accuracies[-2:] = 0.3
    step = fit_step(STRENGTHS, planted(accuracies))
    assert step[:4] == pytest.approx((0.1, 0.8, 0.6, 0.3), abs=0.03)
    assert step.midpoint_interval[0] < 0.6 < step.midpoint_interval[1] < 0.65


@pytest.mark.parametrize("accuracies", [np.full(13, 0.4), np.linspace(0.8, 0.2, 13)])
def test_no_step_is_fitted_where_accuracy_does_not_rise(accuracies):
    assert fit_step(STRENGTHS, planted(accuracies)) is None


def test_a_planted_rank():
    basis = torch.linalg.qr(torch.randn(32, 3, generator=torch.Generator().manual_seed(0)))[0].T
    zeros = torch.zeros(12)
    geometry = geometry_of(Axis(tuple(range(12)), basis.repeat(4, 1), zeros, zeros, "planted", 12))
    assert geometry.effective_rank == pytest.approx(3, abs=1e-4)
    assert geometry.energy[:4] == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=1e-5)
    assert geometry.mean_abs_cosine == pytest.approx(3 / 11, abs=1e-5)
    assert geometry.abs_cosines[0][:4] == [1, 0, 0, 1]


@pytest.mark.parametrize("decimals", [0, 1, 6])  # rounding makes ties
def test_the_roc_is_scikit_learns(decimals):
    rng = np.random.default_rng(decimals)
    positives, negatives = (
        rng.normal(1, 1, 70).round(decimals),
        rng.normal(0, 1, 100).round(decimals),
    )
    labels, scores = [1] * 70 + [0] * 100, [*positives, *negatives]
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    roc = Roc.of(positives, negatives)
    assert roc.auroc == pytest.approx(roc_auc_score(labels, scores))
    assert roc.true_positives == pytest.approx(true[false <= 0.05].max())
    np.testing.assert_allclose(roc.curve, np.c_[false, true], atol=1e-12)


@pytest.mark.parametrize("linked", [False, True])
def test_the_recovery_interval_covers_the_truth(linked):
    """Linked conditions share each question's difficulty, as real ones partly do."""
    rng, truth, covered = np.random.default_rng(0), (0.65 - 0.2) / (0.8 - 0.2), 0
    for _ in range(2000):
        marks = rng.random((1 if linked else 3, 100)) < np.array([[0.8], [0.2], [0.65]])
        low, high = statistics.recovery(*marks.tolist())[1]
        covered += low <= truth <= high
    assert 0.92 <= covered / 2000 < 0.99


def test_the_questions_said_to_settle_a_gap_usually_do():
    honest, sandbag = (
        [True] * 24 + [False] * 16,
        [True] * 12 + [False] * 12 + [True] * 7 + [False] * 9,
    )
    interval = statistics.difference_interval(honest, sandbag)
    assert interval[0] < 0
    needed = undecided("", 40, interval, 5 / 40).questions_to_settle
    draws = np.random.default_rng(0).integers(40, size=(200, needed))
    lows = [
        statistics.difference_interval(*np.array([honest, sandbag])[:, own])[0] for own in draws
    ]
    assert 0.7 < np.mean(np.array(lows) > 0) < 0.95


def test_overlap():
    assert mean_overlap([[1, 2], [2, 1], [2, 3]]) == pytest.approx((1 + 1 / 3 + 1 / 3) / 3)
