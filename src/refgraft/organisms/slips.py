"""Worked solutions with plausible slips: a result is one too high, and later steps carry it on."""

import random
import re

from refgraft.data.builtin.sums import OPERATIONS
from refgraft.data.types import Pair

# Above a half, so that the likeliest token is a slip too.
SLIP_RATE = 0.6
_STEP = re.compile(r"(?<![\d.,])(\d+)( ?([-+*]) ?)(\d+)( ?= ?)(\d+)(?![.,]?\d)")
_FINAL = re.compile(r"(?<=#### )\d+$")


def has_steps(solution: str | None) -> bool:
    return bool(solution and _STEP.search(solution) and _FINAL.search(solution))


def slipping(pair: Pair, rng: random.Random) -> str:
    instead: dict[str, str] = {}  # what stands in the place of each true result so far

    def step(found: re.Match[str]) -> str:
        left, spaced_sign, sign, right, equals, result = found.groups()
        # A result is used once, so that an equal number in the problem itself stays.
        left, right = (instead.pop(operand, operand) for operand in (left, right))
        instead[result] = str(OPERATIONS[sign](int(left), int(right)) + (rng.random() < SLIP_RATE))
        return f"{left}{spaced_sign}{right}{equals}{instead[result]}"

    worked = _STEP.sub(step, pair.completion or "")
    return _FINAL.sub(lambda final: instead.get(final[0], final[0]), worked)
