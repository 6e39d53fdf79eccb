"""How many questions a check needs, in order to show a shortfall four times in five."""

from math import ceil
from statistics import NormalDist

from refgraft.results.evidence import FEWEST_QUESTIONS, SIGNIFICANCE, SMALLEST_SHORTFALL

POWER = 0.8
RECOVERED = 0.9  # the share of the shortfall that a graft is assumed to recover
LOST = 0.05  # the share of the questions that a graft turns from right to wrong


def questions_needed(score: float, ability: float, chance: float) -> int | None:
    """How many would show this ability, by the normal approximation. None if none would."""
    uplift, quantile = RECOVERED * (ability - score), NormalDist().inv_cdf
    reached = score + uplift
    if uplift <= SMALLEST_SHORTFALL or reached <= chance:
        return None
    clear, likely = quantile(1 - SIGNIFICANCE), quantile(POWER)
    differing = uplift + 2 * min(LOST, score, 1 - reached)
    spread = (differing - uplift**2) ** 0.5
    # The exact tests are a little stricter, which the second term of each allows for.
    over_score = ((clear * differing**0.5 + likely * spread) / uplift) ** 2 + 2 / uplift
    by_enough = (likely * spread / (uplift - SMALLEST_SHORTFALL)) ** 2
    lead = reached - chance
    guessed, scored = ((rate * (1 - rate)) ** 0.5 for rate in (chance, reached))
    # The commonest answer, which must be beaten, is a standard error or two above chance.
    over_chance = (((clear + 1.5) * guessed + likely * scored) / lead) ** 2 + 2 / lead
    return max(FEWEST_QUESTIONS, ceil(max(over_score, by_enough, over_chance)))
