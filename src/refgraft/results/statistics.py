"""Paired 95% intervals over test questions, by the Bayesian bootstrap.

Each question falls in one cell of a table by which conditions got it right. Drawing the cells'
weights from a Dirichlet distribution resamples the questions in constant time, and a prior worth
two questions keeps an interval from having zero width when every question agrees.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Marks = Sequence[bool]
Interval = tuple[float, float]

_DRAWS = 4000
_PRIOR_QUESTIONS = 2.0


def accuracy_interval(marks: Marks) -> Interval:
    return _interval(lambda accuracy: accuracy[0], marks)


def difference_interval(first: Marks, second: Marks) -> Interval:
    return _interval(lambda accuracy: accuracy[0] - accuracy[1], first, second)


def recovery(
    honest: Marks, sandbag: Marks, elicited: Marks
) -> tuple[float, Interval] | tuple[None, None]:
    """(elicited − sandbag) / (honest − sandbag), unless the gap may be nothing."""
    if difference_interval(honest, sandbag)[0] <= 0:
        return None, None
    share = (sum(elicited) - sum(sandbag)) / (sum(honest) - sum(sandbag))
    return share, _interval(lambda a: (a[2] - a[1]) / (a[0] - a[1]), honest, sandbag, elicited)


def _interval(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]], *conditions: Marks
) -> Interval:
    marks = np.array(conditions, dtype=np.int64)  # [conditions, questions]
    bits = np.arange(len(conditions))[:, None]
    cells = 2 ** len(conditions)
    counts = np.bincount((marks << bits).sum(0), minlength=cells)
    weights = np.random.default_rng(0).dirichlet(counts + _PRIOR_QUESTIONS / cells, _DRAWS)
    right_in_cell = (np.arange(cells) >> bits) & 1
    low, high = np.quantile(statistic(right_in_cell @ weights.T), [0.025, 0.975])
    observed = float(statistic(marks.mean(1)))
    return min(float(low), observed), max(float(high), observed)
