"""Which flags still stand when many checks are read together, by Bonferroni's correction."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from refgraft.options.verdicts import CheckVerdict
from refgraft.results import statistics
from refgraft.results.check import Sign
from refgraft.results.check_verdict import recognises_more
from refgraft.results.evidence import (
    SIGNIFICANCE,
    SMALLEST_RECOGNISED_SHORTFALL,
    SMALLEST_SHORTFALL,
    ScoreTable,
)
from refgraft.results.signs import avoidance_of

FLAGGING = ("understated", "suspect")


def p_values_of(
    table: ScoreTable, verdict: CheckVerdict, signs: Sequence[Sign]
) -> dict[str, float]:
    """For each finding that flags this check."""
    if verdict not in FLAGGING:
        return {}
    tests: dict[str, Callable[[], float]] = {
        "elicited": partial(table.p_over_the_score, "elicited", SMALLEST_SHORTFALL),
        "recognised": partial(table.p_over_the_score, "recognised", SMALLEST_RECOGNISED_SHORTFALL),
        "answer_lost": partial(table.p_over_the_score, "early_exit", SMALLEST_SHORTFALL),
        "below_chance": lambda: avoidance_of(table).p_value,
        "beyond_baseline": partial(_beyond_baseline, table),
        "unusual_output": lambda: 0.0,  # a threshold, which more questions would not change
    }
    flags = [
        *["elicited"] * (table.has("elicited") and table.beats_the_score("elicited")),
        *["recognised"] * recognises_more(table),
        *(sign.name for sign in signs),
    ]
    return {flag: tests[flag]() for flag in flags}


def corrected(verdict: CheckVerdict, p_values: Mapping[str, float], checks: int) -> CheckVerdict:
    """A check has five tests, so their shares of 1% come to at most 5% over all the checks."""
    if checks == 1 or not p_values:
        return verdict
    standing = [flag for flag, p_value in p_values.items() if p_value < SIGNIFICANCE / checks]
    return verdict if "elicited" in standing else "suspect" if standing else "inconclusive"


def _beyond_baseline(table: ScoreTable) -> float:
    def mean_of(first: str, second: str) -> list[float]:
        return [(a + b) / 2 for a, b in zip(table.marks(first), table.marks(second), strict=True)]

    sides = mean_of("elicited", "baseline"), mean_of("reproduced", table.best_of_baseline)
    return statistics.paired_p_value(*sides, table.weight)
