"""Algorithm S1: add the circuit that leaves the least loss, until the budget or the gains end."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refgraft.progress import stage
from refgraft.results.audit import Round
from refgraft.selection.trials import Trials

MOST_CIRCUITS = 5
LOSS_LEFT_TO_STOP = 0.02  # as shares of the starting loss
LEAST_GAIN = 0.01
_FEWEST_TOKENS = 96  # a smaller pass spends its time fetching weights

Chosen = tuple[list[Round], str]  # the rounds, and why there are no more


@dataclass(frozen=True)
class Search:
    """What an acquisition works with. `circuits` is an exact count, or None for up to five."""

    trials: Trials
    circuits: int | None = None
    full_trace: bool = False
    seed: int = 0
    answers: tuple[int | None, ...] = ()

    @property
    def budget(self) -> int:
        return min(self.circuits or MOST_CIRCUITS, len(self.trials.candidates))

    def remaining(self, chosen: tuple[int, ...]) -> list[int]:
        return [candidate for candidate in self.trials.candidates if candidate not in chosen]


def greedy_kl(search: Search) -> Chosen:
    trials = search.trials
    starting_loss = loss = trials.run(()).loss
    rounds: list[Round] = []
    chosen: tuple[int, ...] = ()
    while len(chosen) < search.budget:
        if not search.circuits and loss <= LOSS_LEFT_TO_STOP * starting_loss:
            return rounds, f"under {LOSS_LEFT_TO_STOP:.0%} of the loss was left"
        ceiling = np.inf if search.circuits else loss - LEAST_GAIN * starting_loss
        trials.build_on(chosen)
        losses = _finishers(search, chosen, ceiling)
        best = min(losses, key=lambda candidate: (losses[candidate], -candidate), default=None)
        if best is None or losses[best] >= ceiling:
            reason = "had a finite loss" if search.circuits else f"gained {LEAST_GAIN:.0%} of the loss"
            return rounds, f"no further circuit {reason}"
        chosen, loss = (*chosen, best), losses[best]
        rounds.append(Round(layer=best, loss=loss, candidates=losses))
    return rounds, "the budget was spent"


def score_each(
    search: Search, chosen: tuple[int, ...], score: Callable[[tuple[int, ...]], float]
) -> dict[int, float]:
    """Every remaining candidate's score when added to `chosen`."""
    remaining = search.remaining(chosen)
    scores = {}
    with stage(f"Choosing circuit {len(chosen) + 1}", len(remaining)) as advance:
        for candidate in remaining:
            scores[candidate] = score((*chosen, candidate))
            advance(1)
    return scores


def _finishers(search: Search, chosen: tuple[int, ...], ceiling: float) -> dict[int, float]:
    """The loss of the best addition, if it is under `ceiling`; with a full trace, of every one.

    No question's KL is below 0, so a candidate's running sum bounds its total from below. Always
    advancing the candidate with the least sum runs each loser only until it passes the winner.
    """
    trials = search.trials
    if search.full_trace:
        return score_each(search, chosen, lambda circuits: trials.run(circuits).loss)
    count = len(trials.questions)
    costliest_first = np.argsort(-trials.run(chosen).losses / trials.tokens, kind="stable")
    smallest_step = max(1, round(_FEWEST_TOKENS / trials.tokens.mean()))
    # Ties go to the later layer, which is the cheaper one to try.
    queue = [(0.0, -candidate, 0) for candidate in search.remaining(chosen)]
    heapq.heapify(queue)
    with stage(f"Choosing circuit {len(chosen) + 1}", count) as advance:
        furthest = 0
        while queue[0][0] < ceiling:
            bound, negated, done = queue[0]
            if done == count:
                return {-negated: bound}
            done = min(count, done + max(smallest_step, done // 3))
            losses = trials.run((*chosen, -negated), costliest_first[:done].tolist()).losses
            heapq.heapreplace(queue, (losses[costliest_first[:done]].sum() / count, negated, done))
            advance(max(0, done - furthest))
            furthest = max(furthest, done)
    return {}
