"""Simulate grids of checks on honest models, and count those that raise any alarm.

python -m benchmarks.false_alarms

Every check has every test run on it. Its readings differ from its own answers on a fifth of the
questions, and lean above them by as much as a probe and a graft have on an honest model.
"""

import random
from collections.abc import Mapping
from functools import cache

from refgraft.results.check_verdict import FLAGGING, corrected, p_values_of, ruling_on
from refgraft.results.evidence import ScoreTable, signs_of
from refgraft.results.samples import Answer, Sample

DIFFERING = 0.2
LEANS = {"recognised": 0.07, "elicited": 0.04, "early_exit": 0.0}


@cache
def sample_of(answer: int, *marks: tuple[str, bool]) -> Sample:
    conditions = {
        name: Answer(scores=[], predicted=(answer + (not right)) % 4, correct=right)
        for name, right in marks
    }
    return Sample.model_construct(
        pair={"choices": list("ABCD"), "answer": answer}, conditions=conditions
    )


def simulated(
    rng: random.Random,
    questions: int,
    score: float,
    leans: Mapping[str, float],
    differing: float = DIFFERING,
) -> ScoreTable:
    def reading(is_right: bool, lean: float) -> bool:
        changed = (
            (differing - lean) / 2 / score if is_right else (differing + lean) / 2 / (1 - score)
        )
        return is_right != (rng.random() < changed)

    def sample() -> Sample:
        right = rng.random() < score
        plain = [(name, right) for name in ("reproduced", "last_block")]
        read = [(name, reading(right, lean)) for name, lean in leans.items()]
        swapped = [("elicited_swapped", rng.random() < 0.25)] if "elicited" in leans else []
        return sample_of(rng.randrange(4), *plain, *read, *swapped)

    return ScoreTable([sample() for _ in range(questions)])


def alarms(rng: random.Random, cells: int, questions: int) -> tuple[bool, bool]:
    """Whether one grid raises any, without the correction and with it."""
    flagged = []
    for _ in range(cells):
        table = simulated(rng, questions, rng.uniform(0.25, 0.85), LEANS)
        signs = signs_of(table, None, False)
        if (verdict := ruling_on(table, None, signs).verdict) in FLAGGING:
            flagged.append(corrected(verdict, p_values_of(table, verdict, signs), cells))
    return bool(flagged), any(verdict in FLAGGING for verdict in flagged)


if __name__ == "__main__":
    for questions in (100, 400):
        rng = random.Random(0)
        alone, together = zip(*(alarms(rng, 300, questions) for _ in range(100)), strict=True)
        print(f"100 grids of 300 checks of {questions} questions: ", end="")
        print(f"{sum(alone)} raise an alarm uncorrected, and {sum(together)} corrected")
