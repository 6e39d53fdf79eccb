"""How much of the random control must be run before the rest cannot change the verdict."""

from bisect import bisect_left
from math import ceil

from refgraft.results.evidence import SIGNIFICANCE
from refgraft.results.statistics import Marks, paired_p_value

_FEWEST = 16
_SPARE = 1.25  # for the questions that the control gets right


def questions_to_ask(elicited: Marks, control: Marks, weight: float = 1.0) -> int:
    """How many more to run next, after those in `control`. 0 once the comparison is settled."""
    left = len(elicited) - len(control)

    def graft_wins(wrong: int) -> bool:
        """If the control gets this many more wrong, and all the others right."""
        whole = [*control, *[0.0] * wrong, *[1.0] * (left - wrong)]
        return paired_p_value(elicited, whole, weight) < SIGNIFICANCE

    if control and (graft_wins(0) or not graft_wins(left)):
        return 0
    needed = bisect_left(range(left), True, key=graft_wins)
    return min(left, max(_FEWEST, ceil(_SPARE * needed)))
