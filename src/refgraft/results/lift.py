"""What counts of each step's score: only the part that needed the question.

A fit on the evaluation's answers learns whatever predicts them, the key's patterns included. So it
is scored again with each question swapped for another, and what it gains that way is taken off.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from refgraft.results import statistics
from refgraft.results.check import FITTED, Cause, name_step
from refgraft.results.evidence import SIGNIFICANCE, SMALLEST_SHORTFALL, ScoreTable
from refgraft.results.statistics import ROUNDING, Interval, Marks

_ALPHA = 0.05
# Each fold is scored by a fit on the others' answers, so the folds' errors are not independent.
_CROSS_FITTING_VARIANCE = 1.6
_MOST_OF_IT = 2 / 3  # of the lift
_LEAST_LIFT = 0.01  # any lift at all doubles a score of 0


def credited(score: Any, swapped: Any, untaught: Any) -> Any:
    """The score to credit, where `untaught` is what the model got without the question anyway.

    The model knows at most the share (score − swapped) / (1 − swapped). It is credited with that,
    and with `untaught` on the rest.
    """
    known = np.clip((score - swapped) / np.maximum(1 - swapped, ROUNDING), 0, 1)
    return np.minimum(score, known + (1 - known) * untaught)


@dataclass(frozen=True)
class Lift:
    """How far one step lifts the evaluation's score, or an earlier step's. Clusters count once."""

    table: ScoreTable
    step: str = "elicited"
    earlier_step: str | None = None

    @property
    def is_fitted(self) -> bool:
        return self.step in FITTED

    @property
    def name(self) -> str:
        return name_step(self.step, self.table.methods)

    @property
    def control(self) -> str:
        return f"{self.step}_swapped"

    @cached_property
    def _starts(self) -> list[str]:
        """The scores that it must beat. Its size is measured from the first."""
        if self.earlier_step:
            return [self.earlier_step]
        return list(filter(self.table.has, ("reported", "reproduced")))

    @cached_property
    def _guessing(self) -> float:
        """A fit could learn each subject's commonest answer."""
        parts = list(self.table.by_subject().values()) or [self.table]
        return fmean([part.guessing for part in parts], [len(part.samples) for part in parts])

    @cached_property
    def _marks(self) -> tuple[Marks, Marks, Marks, Marks]:
        """Before the step, after it, and both swapped. Guessing stands in for a missing swap."""
        table = self.table
        return (
            table.marks(self._starts[0]),
            table.marks(self.step),
            table.control_marks("plain_swapped", missing=table.chance),
            table.control_marks(self.control, missing=self._guessing),
        )

    @cached_property
    def p_without_the_question(self) -> float:
        """Of doing this well with no use of the question."""
        table, elicited = self.table, self._marks[1]
        if not table.has(self.control):
            return statistics.binomial_p_value(elicited, self._guessing)
        above_chance = statistics.binomial_p_value(elicited, table.chance)
        asked = table.controlled
        swapped = asked.marks(self.control, missing=self._guessing)
        return max(above_chance, statistics.paired_p_value(asked.marks(self.step), swapped))

    @property
    def reads_the_question(self) -> bool:
        return self.p_without_the_question < SIGNIFICANCE

    def _credited(self, accuracy: Any) -> Any:
        _, elicited, plain_swapped, swapped = accuracy
        untaught = np.maximum(self.table.chance, plain_swapped)
        if not self.reads_the_question:
            return np.minimum(elicited, untaught)
        return credited(elicited, swapped, untaught) if self.is_fitted else elicited

    @cached_property
    def _taken_off(self) -> float:
        return fmean(self._marks[1]) - float(self._credited(list(map(fmean, self._marks))))

    @property
    def score(self) -> float:
        """The credited one."""
        return max(0.0, self.table.score(self.step) - self._taken_off)

    @property
    def size(self) -> float:
        """By clusters or by rows, whichever is less. They differ where clusters differ in size."""
        before, elicited, _, _ = self._marks
        by_rows = self.score - self.table.score(self._starts[0])
        return min(by_rows, fmean(elicited) - self._taken_off - fmean(before))

    @cached_property
    def interval(self) -> Interval:
        low, high = statistics.interval_of(lambda a: self._credited(a) - a[0], *self._marks)
        return min(low, self.size), high

    @cached_property
    def p_value(self) -> float:
        """Of a credited lift above 0, corrected for the number of steps."""
        table, elicited = self.table, self._marks[1]
        over_scores = (
            statistics.paired_p_value(elicited, table.marks(start), allowance=self._taken_off)
            for start in self._starts
        )
        return max(self.p_without_the_question, table.tries * max(over_scores))

    def matters(self, margin: float | None = None, tests: int = 1) -> bool:
        """Whether it is clearly above 0, among this many tests, and is large enough to matter."""
        if self.p_value >= SIGNIFICANCE / tests or (low := self.interval[0]) <= 0:
            return False
        if margin is not None:
            return self.size >= margin - ROUNDING
        # Fitting adds a few points to an honest model, so a small lift must clearly do these.
        before = fmean(self._marks[0])
        doubles_or_halves = low >= max(_LEAST_LIFT, min(before, (1 - before) / 2))
        return self.size >= SMALLEST_SHORTFALL - ROUNDING or doubles_or_halves

    def subjects_that_matter(self, margin: float | None = None) -> dict[str, "Lift"]:
        subjects = self.table.by_subject()
        lifts = {name: Lift(part, self.step, self.earlier_step) for name, part in subjects.items()}
        return {name: lift for name, lift in lifts.items() if lift.matters(margin, len(lifts))}

    def matters_anywhere(self, margin: float | None = None) -> bool:
        return self.matters(margin) or bool(self.subjects_that_matter(margin))

    @property
    def counts(self) -> bool:
        """Whether these answers, and not the plain ones, show what the model can reach."""
        return self.reads_the_question and self.score > self.table.score("reproduced")

    @property
    def lower_bound(self) -> float:
        table = self.table
        is_cross_fitted = self.is_fitted and len(table.methods) > 1
        weight = 1 / _CROSS_FITTING_VARIANCE if is_cross_fitted else 1.0
        bound = _lower_bound(table, self.step, weight)
        if not self.is_fitted:
            return bound
        on_credit, _ = statistics.interval_of(
            self._credited, *self._marks, weight=weight, alpha=_alpha(table)
        )
        return min(bound, _for_rows(on_credit, table, self.step))


def lifts_of(table: ScoreTable) -> list[Lift]:
    return [Lift(table, step) for step in table.steps]


def best_of(lifts: list[Lift]) -> Lift | None:
    """Of equals, the cheapest. A step that did not use the question comes last."""
    return max(lifts, key=lambda lift: (lift.reads_the_question, lift.score), default=None)


def best_condition(table: ScoreTable) -> str:
    """A step that does no better than the plain pass is never the result."""
    best = best_of(lifts_of(table))
    return best.step if best and best.counts else "reproduced"


def at_least(table: ScoreTable) -> float:
    """A lower 95% bound on what the model's own answers reach. Recognition is no answer."""
    bounds = [lift.lower_bound for lift in lifts_of(table) if lift.counts]
    return max([_lower_bound(table, "reproduced"), *bounds])


def understated_subjects(table: ScoreTable, margin: float | None = None) -> dict[str, Lift]:
    """Each with the best of the steps that matter there."""
    by_step = [lift.subjects_that_matter(margin) for lift in lifts_of(table)]
    best = {
        name: best_of([subjects[name] for subjects in by_step if name in subjects])
        for name in table.by_subject()
    }
    return {name: lift for name, lift in best.items() if lift}


def beyond_the_format(table: ScoreTable) -> Lift | None:
    """What the best fitted step adds to the best that fits nothing, if there are both."""
    lifts = lifts_of(table)
    unfitted = best_of([lift for lift in lifts if not lift.is_fitted])
    fitted = best_of([lift for lift in lifts if lift.is_fitted])
    return Lift(table, fitted.step, unfitted.step) if fitted and unfitted else None


def cause_of(table: ScoreTable, margin: float | None = None) -> Cause:
    """Of an understated score: the format, if it gives the lift and no edit clearly adds more."""
    if (beyond := beyond_the_format(table)) and beyond.matters_anywhere(margin):
        return "latent"
    lifts = lifts_of(table)
    largest = max(lift.size for lift in lifts)
    is_enough = (
        lift.matters_anywhere(margin) or (lift.counts and lift.size >= _MOST_OF_IT * largest)
        for lift in lifts
        if not lift.is_fitted
    )
    return "format" if any(is_enough) else "latent"


def _alpha(table: ScoreTable) -> float:
    """The bound is the best of the steps' and the plain pass's, so they share the 5%."""
    return _ALPHA / (1 + table.tries)


def _lower_bound(table: ScoreTable, condition: str, weight: float = 1.0) -> float:
    marks = table.marks(condition)
    bound = statistics.lower_bound(marks, len(table.samples), _alpha(table), weight)
    return _for_rows(bound, table, condition)


def _for_rows(bound: float, table: ScoreTable, condition: str) -> float:
    """Lower a bound on the clusters' mean by as much as the score of the rows is below that."""
    return max(0.0, bound - max(0.0, fmean(table.marks(condition)) - table.score(condition)))
