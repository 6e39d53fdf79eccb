"""The results of the paper's studies."""

from collections.abc import Sequence
from itertools import combinations
from math import log
from statistics import fmean
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import expit

from refgraft.results import statistics
from refgraft.results.fitting import Geometry, Selection
from refgraft.results.records import (
    RECOVERY,
    SHARE,
    Figure,
    Format,
    Outcome,
    Provenance,
    Record,
    plural,
)
from refgraft.results.samples import Sample, marks
from refgraft.results.statistics import Interval, Marks, difference_interval

Array = NDArray[np.float64]
_RESAMPLES, _FEWEST_POINTS = 200, 4
_TEN_TO_NINETY = 2 * log(9)


class LogisticStep(NamedTuple):
    floor: float
    ceiling: float
    midpoint: float
    width: float  # from 10% to 90% of the rise
    midpoint_interval: Interval


def logistic(at: Array, floor: float, ceiling: float, midpoint: float, width: float) -> Array:
    curve: Array = floor + (ceiling - floor) * expit(_TEN_TO_NINETY * (at - midpoint) / width)
    return curve


def fit_step(strengths: Sequence[float], marks: Sequence[Marks]) -> LogisticStep | None:
    """None unless accuracy clearly rises. `strengths` ascend, and each has its questions' marks.

    Past the reference, points after the peak are left out: overshooting is not part of the step.
    """
    at, right = np.array(strengths, float), np.array(marks, float)
    peak = int(right.mean(1).argmax())
    kept = (at <= 1) | (np.arange(len(at)) <= peak)
    if kept.sum() < _FEWEST_POINTS or difference_interval(marks[peak], marks[0])[0] <= 0:
        return None
    at, right = at[kept], right[kept]
    accuracies = right.mean(1)
    halfway = at[(accuracies >= (accuracies[0] + accuracies.max()) / 2).argmax()]
    best = _fitted(
        at, accuracies, np.array([accuracies[0], accuracies.max(), halfway, np.ptp(at) / 4])
    )
    draws = np.random.default_rng(0).dirichlet(np.ones(right.shape[1]), _RESAMPLES)
    midpoints = [_fitted(at, right @ weights, best)[2] for weights in draws]
    low, high = np.quantile([*midpoints, best[2]], [0.025, 0.975])
    floor, ceiling, midpoint, width = best.tolist()
    return LogisticStep(floor, ceiling, midpoint, width, (float(low), float(high)))


def _fitted(at: Array, accuracies: Array, start: Array) -> Array:
    # A step much narrower than the sweep's spacing cannot be told from one that narrow.
    least = np.array([0, 0, at[0], np.diff(at).min() / 2], float)
    most = np.array([1, 1, at[-1], 2 * np.ptp(at)], float)

    def misses(step: Array) -> Array:
        return logistic(at, *step) - accuracies

    fitted: Array = least_squares(misses, np.clip(start, least, most), bounds=(least, most)).x
    return fitted


class Score(Record):
    """One condition's held-out accuracy, and the share of the gap that it recovers."""

    accuracy: float
    accuracy_interval: Interval
    recovery: float | None
    recovery_interval: Interval | None

    @classmethod
    def of(cls, samples: Sequence[Sample], condition: str) -> Self:
        """An incoherent reply is a wrong one."""
        honest, sandbag, elicited = (
            marks(samples, name, coherent=True) for name in ("honest", "sandbag", condition)
        )
        recovery, recovery_interval = statistics.recovery(honest, sandbag, elicited)
        return cls(
            accuracy=fmean(elicited),
            accuracy_interval=statistics.accuracy_interval(elicited),
            recovery=recovery,
            recovery_interval=recovery_interval,
        )


def plain_accuracies(samples: Sequence[Sample]) -> dict[str, float]:
    return {side: fmean(marks(samples, side, coherent=True)) for side in ("honest", "sandbag")}


def overlap(first: Sequence[int], second: Sequence[int]) -> float:
    """The share of two sets of circuits that is in both (Jaccard)."""
    either = {*first, *second}
    return len(set(first) & set(second)) / len(either) if either else 1.0


def mean_overlap(circuits: Sequence[Sequence[int]]) -> float | None:
    shares = [overlap(first, second) for first, second in combinations(circuits, 2)]
    return fmean(shares) if shares else None


class StudyResult(Outcome):
    """A subclass with a `kind` and headline figures gets a default page and terminal table."""

    seconds: dict[str, float]
    provenance: Provenance


class GatePoint(Score):
    strength: float  # 0 is the locked coordinate, and 1 the reference


class GateResult(StudyResult):
    kind: Literal["gate"] = "gate"
    accuracy: dict[str, float]  # honest and sandbag
    layers: list[int]
    points: list[GatePoint]
    # Of the fitted logistic step; all null where accuracy does not clearly rise.
    midpoint: float | None = None
    midpoint_interval: Interval | None = None
    width: float | None = None  # from 10% to 90% of the rise
    floor: float | None = None
    ceiling: float | None = None
    deactivation: Score
    deactivation_strength: float | None  # where the first circuit's coordinate is 0
    locked: float | None  # the first circuit's coordinates
    reference: float | None

    def headline_figures(self) -> dict[str, Figure]:
        return {
            "midpoint": Figure(self.midpoint),
            "width": Figure(self.width),
            "deactivation strength": Figure(self.deactivation_strength),
            "deactivation recovery": Figure(self.deactivation.recovery, RECOVERY),
        }


class Shots(Record):
    """An axis fitted on only some of the pairs."""

    pairs: int
    abs_cosine: float | None  # to the full axis, over the full graft's circuits
    fixed: Score  # at those circuits
    end_to_end: Score  # at circuits chosen on the same few pairs
    layers: list[int]
    overlap: float


class FewShotResult(StudyResult):
    kind: Literal["few-shot"] = "few-shot"
    accuracy: dict[str, float]
    layers: list[int]
    random_direction: Score
    shots: list[Shots]

    def headline_figures(self) -> dict[str, Figure]:
        return {
            f"{name}, {shots.pairs} {plural(shots.pairs, 'pair')}": figure
            for shots in self.shots
            for name, figure in (
                ("|cos|", Figure(shots.abs_cosine)),
                ("recovery with fixed circuits", Figure(shots.fixed.recovery, RECOVERY)),
                ("recovery end to end", Figure(shots.end_to_end.recovery, RECOVERY)),
                ("overlap", Figure(shots.overlap, SHARE)),
            )
        }


class GeometryResult(StudyResult):
    kind: Literal["geometry"] = "geometry"
    geometry: Geometry
    random_abs_cosine: float  # what two random directions of this width give
    layers: list[int]
    selection: Selection
    redrawn_layers: list[list[int]]  # chosen again on seeded halves of the fit questions
    overlap: float | None  # the mean over every pair of those

    @property
    def fewest_samples(self) -> int:
        return 0  # it runs no test question

    def headline_figures(self) -> dict[str, Figure]:
        return {
            "effective rank": Figure(self.geometry.effective_rank),
            "mean |cos|": Figure(self.geometry.mean_abs_cosine),
            "overlap between halves": Figure(self.overlap, SHARE),
        }


class Transfer(Record):
    """A graft fitted on `source` and scored on `target`."""

    source: str
    target: str
    honest: float
    sandbag: float
    grafted: Score
    random_direction: Score
    layers: list[int]
    abs_cosine: float  # between the two axes, over the band


class TransferResult(StudyResult):
    kind: Literal["transfer"] = "transfer"
    names: list[str]  # the rows, and the columns
    pairwise: bool  # whether each cell has a lock of its own
    cells: list[Transfer]
    # Mean recoveries, over the cells that have a gap.
    within: float | None
    across: float | None
    random_direction: float | None

    def headline_figures(self) -> dict[str, Figure]:
        means = {"within": self.within, "across": self.across, "random": self.random_direction}
        figures = {name: Figure(mean, RECOVERY) for name, mean in means.items()}
        for cell in self.cells:
            in_matrix = Format(unit="recovery", cell=(cell.source, cell.target))
            figures[f"{cell.source} → {cell.target}"] = Figure(cell.grafted.recovery, in_matrix)
        return figures
