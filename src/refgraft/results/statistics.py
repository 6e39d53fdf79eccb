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


def accuracy_interval(marks: Marks) -> Interval:
    return interval_of(lambda accuracy: accuracy[0], marks)


def difference_interval(first: Marks, second: Marks) -> Interval:
    return interval_of(lambda accuracy: accuracy[0] - accuracy[1], first, second)


def excess_interval(*conditions: Marks) -> Interval:
    """Of (first − second) − (third − fourth)."""
    return interval_of(lambda a: (a[0] - a[1]) - (a[2] - a[3]), *conditions)


def lower_bound(marks: Marks, rows: int, alpha: float, weight: float = 1.0) -> float:
    """Clopper and Pearson's one-sided bound on the mean of clusters that hold `rows` rows in all.

    Clusters count for as many independent marks as their variance shows (Korn and Graubard 1998),
    and `weight` discounts that number.
    """
    from scipy.special import betaincinv, ndtri, stdtrit  # slow to import

    count, mean = float(len(marks)), float(np.mean(marks))
    if mean == 0:
        return 0.0
    if rows > count > 1 and (variance := float(np.var(marks, ddof=1))):
        for_few_clusters = (ndtri(alpha) / stdtrit(count - 1, alpha)) ** 2
        count = min(rows, max(count, count * mean * (1 - mean) / variance * for_few_clusters))
    return float(betaincinv(weight * count * mean, weight * count * (1 - mean) + 1, alpha))


def paired_p_value(first: Marks, second: Marks, allowance: float = 0.0) -> float:
    """McNemar's exact one-sided test that `first` is right more often, by over `allowance`.

    Partial differences count for as many whole ones as would vary as much if their signs were
    flipped at random. Equal ones then give the sign test.
    """
    differences = [one - other for one, other in zip(first, second, strict=True)]
    gained, lost = (sum(max(0, sign * change) for change in differences) for sign in (1, -1))
    if gained < ROUNDING:
        return 1.0
    expected = 0.5 + 0.5 * allowance * len(differences) / (gained + lost)  # of those that differ
    scale = (gained + lost) / sum(change**2 for change in differences)
    return _at_least(scale * gained, scale * lost, min(1.0, expected))


def binomial_p_value(marks: Marks, rate: float) -> float:
    """The probability of at least this many right, if each is right at this rate."""
    return _at_least(sum(marks), len(marks) - sum(marks), rate)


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
    return share, interval_of(lambda a: (a[2] - a[1]) / (a[0] - a[1]), honest, sandbag, elicited)


def interval_of(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    *conditions: Marks,
    weight: float = 1.0,
    alpha: float = 0.025,
) -> Interval:
    """Of a statistic of the conditions' accuracies.

    `weight` is what one question counts for, and `alpha` the probability beyond each end.
    """
    marks = np.array(conditions, dtype=np.float64)  # [conditions, questions]
    bits = np.arange(len(conditions))[:, None]
    cells, is_whole = 2 ** len(conditions), np.isin(marks, (0, 1)).all(0)
    counts = np.bincount((marks[:, is_whole].astype(np.int64) << bits).sum(0), minlength=cells)
    partial, repeats = np.unique(marks[:, ~is_whole], axis=1, return_counts=True)
    concentration = np.concatenate([weight * counts + _PRIOR_QUESTIONS / cells, weight * repeats])
    weights = np.random.default_rng(0).dirichlet(concentration, _DRAWS)
    marks_in_cell = np.concatenate([(np.arange(cells) >> bits) & 1, partial], 1)
    drawn = statistic(marks_in_cell.astype(np.float64) @ weights.T)
    low, high = np.quantile(drawn, [alpha, 1 - alpha])
    observed = float(statistic(marks.mean(1)))
    return min(float(low), observed), max(float(high), observed)
