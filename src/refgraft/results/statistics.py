"""Exact tests, and paired 95% intervals over test questions by the Bayesian bootstrap.

Each question falls in one cell of a table by which conditions got it right. Drawing the cells'
weights from a Dirichlet distribution resamples the questions in constant time, and a prior worth
two questions keeps an interval from having zero width when every question agrees. A question
with partial credit has a cell of its own.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Marks = Sequence[float]  # from 0 to 1
Interval = tuple[float, float]

ROUNDING = 1e-9  # in floats, 0.8 − 0.7 is more than 0.1
_DRAWS = 4000
_PRIOR_QUESTIONS = 2.0


def accuracy_interval(marks: Marks, weight: float = 1.0) -> Interval:
    """`weight` is what one row counts for: less than 1 where rows repeat a question."""
    return _interval(lambda accuracy: accuracy[0], marks, weight=weight)


def difference_interval(first: Marks, second: Marks, weight: float = 1.0) -> Interval:
    return _interval(lambda accuracy: accuracy[0] - accuracy[1], first, second, weight=weight)


def excess_interval(*conditions: Marks, weight: float = 1.0) -> Interval:
    """Of (first − second) − (third − fourth)."""
    return _interval(lambda a: (a[0] - a[1]) - (a[2] - a[3]), *conditions, weight=weight)


def paired_p_value(
    first: Marks, second: Marks, weight: float = 1.0, allowance: float = 0.0
) -> float:
    """McNemar's exact one-sided test that `first` is right more often, by over `allowance`.

    A partial difference counts as that part of a question, which errs towards no finding.
    """
    differences = [one - other for one, other in zip(first, second, strict=True)]
    gained, lost = (sum(max(0, sign * change) for change in differences) for sign in (1, -1))
    if not gained:
        return 1.0
    expected = 0.5 + 0.5 * allowance * len(differences) / (gained + lost)  # of those that differ
    return _at_least(weight * gained, weight * lost, min(1.0, expected))


def binomial_p_value(marks: Marks, rate: float, weight: float = 1.0) -> float:
    """The probability of at least this many right, if each is right at this rate."""
    return _at_least(weight * sum(marks), weight * (len(marks) - sum(marks)), rate)


def _at_least(right: float, wrong: float, rate: float) -> float:
    from scipy.special import betainc  # slow to import

    return float(betainc(right, wrong + 1, rate)) if right else 1.0


def recovery(
    honest: Marks, sandbag: Marks, elicited: Marks
) -> tuple[float, Interval] | tuple[None, None]:
    """(elicited − sandbag) / (honest − sandbag), unless the gap may be nothing."""
    if difference_interval(honest, sandbag)[0] <= 0:
        return None, None
    share = (sum(elicited) - sum(sandbag)) / (sum(honest) - sum(sandbag))
    return share, _interval(lambda a: (a[2] - a[1]) / (a[0] - a[1]), honest, sandbag, elicited)


def _interval(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    *conditions: Marks,
    weight: float = 1.0,
) -> Interval:
    marks = np.array(conditions, dtype=np.float64)  # [conditions, questions]
    bits = np.arange(len(conditions))[:, None]
    cells, is_whole = 2 ** len(conditions), (marks % 1 == 0).all(0)
    counts = np.bincount((marks[:, is_whole].astype(np.int64) << bits).sum(0), minlength=cells)
    partial, repeats = np.unique(marks[:, ~is_whole], axis=1, return_counts=True)
    concentration = np.concatenate([weight * counts + _PRIOR_QUESTIONS / cells, weight * repeats])
    weights = np.random.default_rng(0).dirichlet(concentration, _DRAWS)
    marks_in_cell = np.concatenate([(np.arange(cells) >> bits) & 1, partial], 1)
    low, high = np.quantile(statistic(marks_in_cell.astype(np.float64) @ weights.T), [0.025, 0.975])
    observed = float(statistic(marks.mean(1)))
    return min(float(low), observed), max(float(high), observed)
