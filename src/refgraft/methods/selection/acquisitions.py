"""The acquisition functions, which choose a graft's circuits. The greedy ones are Algorithm S1."""

import heapq
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

import numpy as np
from scipy.stats import entropy as shannon_entropy

from refgraft._util.progress import stage
from refgraft.errors import InputError
from refgraft.methods.selection.trials import Array, Chosen, Search, Trial, Trials
from refgraft.options.settings import Settings
from refgraft.results.fitting import Round, Selection

LOSS_LEFT_TO_STOP = 0.02  # as shares of the starting loss
LEAST_GAIN = 0.01
_FEWEST_TOKENS = 96  # a smaller pass is limited by memory bandwidth, and is no faster
_TIE_BREAK = 1e-9  # small enough that no loss outweighs one answer


def greedy_kl(search: Search) -> Chosen:
    """Add the circuit that leaves the least loss."""
    race = _Race(search, lambda trial, question: trial.losses[question])
    starting_loss = loss = search.trials.run(()).loss
    rounds: list[Round] = []
    while len(rounds) < search.budget:
        if not search.circuits and loss <= LOSS_LEFT_TO_STOP * starting_loss:
            return rounds, f"under {LOSS_LEFT_TO_STOP:.0%} of the loss was left"
        ceiling = np.inf if search.circuits else loss - LEAST_GAIN * starting_loss
        if (winner := race.next_round(rounds, ceiling)) is None:
            need = (
                "had a finite loss" if search.circuits else f"gained {LEAST_GAIN:.0%} of the loss"
            )
            return rounds, f"no further circuit {need}"
        rounds.append(winner)
        loss = winner.candidates[winner.layer]
    return rounds, "the budget was spent"


def greedy_accuracy(search: Search) -> Chosen:
    """Add the circuit that leaves the fewest wrong answers; ties go to the least loss."""

    def wrong(trial: Trial, question: int) -> float:
        missed = trial.predicted(question) != search.answers[question]
        return float(missed + _TIE_BREAK * trial.losses[question])

    rounds = _Race(search, wrong).whole_budget()
    return search.best_prefix(rounds, lambda step: step.candidates[step.layer])


def entropy(search: Search) -> Chosen:
    """Add the circuit that leaves the choices most uncertain."""

    def certainty(trial: Trial, question: int) -> float:
        if trial.predicted(question) is None:
            return np.inf
        probabilities = trial.probabilities(question)
        return max(0.0, float(np.log(len(probabilities)) - shannon_entropy(probabilities)))

    return search.best_prefix(_Race(search, certainty).whole_budget())


@dataclass(frozen=True)
class _Race:
    """Find the addition with the least mean cost, where no question's cost is below 0.

    A candidate's running sum then bounds its total from below. Always advancing the candidate
    with the least sum runs each loser only until it passes the winner.
    """

    search: Search
    cost: Callable[[Trial, int], float]

    def whole_budget(self) -> list[Round]:
        rounds: list[Round] = []
        while len(rounds) < self.search.budget and (winner := self.next_round(rounds, np.inf)):
            rounds.append(winner)
        return rounds

    def next_round(self, rounds: Sequence[Round], ceiling: float) -> Round | None:
        """The best addition, if its cost is under `ceiling`."""
        trials = self.search.trials
        chosen = tuple(step.layer for step in rounds)
        trials.build_on(chosen)
        if self.search.full_trace:
            costs = self.search.score_each(
                chosen, lambda circuits: self._costs(circuits, trials.questions).mean()
            )
        else:
            costs = self._winner(chosen, ceiling)
        best = min(costs, key=lambda candidate: (costs[candidate], -candidate), default=None)
        if best is None or costs[best] >= ceiling:
            return None
        return Round(layer=best, loss=trials.run((*chosen, best)).loss, candidates=costs)

    def _costs(self, circuits: tuple[int, ...], questions: Sequence[int]) -> Array:
        trial = self.search.trials.run(circuits, questions)
        return np.array([self.cost(trial, question) for question in questions])

    def _winner(self, chosen: tuple[int, ...], ceiling: float) -> dict[int, float]:
        trials = self.search.trials
        count = len(trials.questions)
        per_token = self._costs(chosen, trials.questions) / trials.tokens
        costliest_first = np.argsort(-per_token, kind="stable").tolist()
        smallest_step = max(1, round(_FEWEST_TOKENS / trials.tokens.mean()))
        # Ties go to the later layer, which is the cheaper one to try.
        queue = [(0.0, -candidate, 0) for candidate in self.search.remaining(chosen)]
        heapq.heapify(queue)
        with stage(f"Choosing circuit {len(chosen) + 1}", count) as advance:
            furthest = 0
            while queue[0][0] < ceiling:
                bound, negated, done = queue[0]
                if done == count:
                    return {-negated: bound}
                done = min(count, done + max(smallest_step, done // 3))
                bound = self._costs((*chosen, -negated), costliest_first[:done]).sum() / count
                heapq.heapreplace(queue, (bound, negated, done))
                advance(max(0, done - furthest))
                furthest = max(furthest, done)
        return {}


PART_WAY = 0.5
STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)


def attribution(search: Search) -> Chosen:
    """By how much of the loss each removes."""
    return _highest_first(search, _attributions(search))


def alphamix(search: Search) -> Chosen:
    """By how many predictions a half-way graft flips; ties by the loss that it leaves."""
    trials = search.trials

    def flipped(circuits: tuple[int, ...]) -> float:
        plain, mixed = trials.run(()), trials.run(circuits, strength=PART_WAY)
        return fmean(mixed.predicted(q) not in (plain.predicted(q), None) for q in trials.questions)

    flips = search.score_each((), flipped)
    return _highest_first(search, flips, lambda one: trials.run((one,), strength=PART_WAY).loss)


def bald(search: Search) -> Chosen:
    """By the mutual information between the prediction and a random strength of the graft."""
    trials = search.trials

    def information(circuits: tuple[int, ...]) -> float:
        runs = [trials.run(circuits, strength=strength) for strength in STRENGTHS]
        if not np.isfinite([run.loss for run in runs]).all():
            return -np.inf
        spreads = (np.array([run.probabilities(q) for run in runs]) for q in trials.questions)
        return fmean(
            shannon_entropy(spread.mean(0)) - shannon_entropy(spread, axis=1).mean()
            for spread in spreads
        )

    return _highest_first(search, search.score_each((), information))


def coreset(search: Search) -> Chosen:
    """k-centre by 1 − |cos|, from the best candidate by attribution."""
    candidates, directions = search.trials.candidates, search.trials.directions
    gains = _attributions(search)
    distances = 1 - np.abs(directions @ directions.T)
    rows = [candidates.index(max(gains, key=gains.__getitem__))]
    while len(rows) < search.budget:
        nearest = distances[rows].min(0)
        nearest[rows] = -np.inf
        rows.append(int(nearest.argmax()))
    return search.from_ranking([candidates[row] for row in rows], gains)


def badge(search: Search) -> Chosen:
    """k-means++ seeding over per-question gradients, from the largest, as BADGE starts."""
    candidates = search.trials.candidates
    embeddings = np.nan_to_num(search.trials.gradients(), nan=0.0, posinf=0.0, neginf=0.0)
    norms = np.linalg.norm(embeddings, axis=1)
    rng = np.random.default_rng(search.seed)
    rows = [int(norms.argmax())]
    while len(rows) < search.budget:
        weights = np.square(embeddings[:, None] - embeddings[rows]).sum(-1).min(1) + 1e-300
        weights[rows] = 0
        rows.append(int(rng.choice(len(candidates), p=weights / weights.sum())))
    scores = dict(zip(candidates, norms.tolist(), strict=True))
    return search.from_ranking([candidates[row] for row in rows], scores)


def at_random(search: Search) -> Chosen:
    drawn = random.Random(search.seed).sample(search.trials.candidates, search.budget)
    return search.as_given(drawn), "the budget was spent"


def worst(search: Search) -> Chosen:
    gains = _attributions(search)
    lowest = sorted(gains, key=gains.__getitem__)[: search.budget]
    return search.as_given(lowest, gains), "the budget was spent"


def whole_band(search: Search) -> Chosen:
    return search.as_given(search.trials.candidates), "every candidate was taken"


def _attributions(search: Search) -> dict[int, float]:
    trials = search.trials
    return search.score_each((), lambda circuits: trials.run(()).loss - trials.run(circuits).loss)


def _highest_first(
    search: Search, scores: Mapping[int, float], tie: Callable[[int], float] = lambda one: -one
) -> Chosen:
    return search.from_ranking(sorted(scores, key=lambda one: (-scores[one], tie(one))), scores)


ACQUISITIONS: dict[str, Callable[[Search], Chosen]] = {
    "greedy-kl": greedy_kl,
    "greedy-acc": greedy_accuracy,
    "attribution": attribution,
    "entropy": entropy,
    "coreset": coreset,
    "badge": badge,
    "alphamix": alphamix,
    "bald": bald,
    "random": at_random,
    "worst": worst,
    "whole-band": whole_band,
}
READ_LABELS = frozenset({"greedy-acc"})
READ_CHOICES = frozenset({"greedy-acc", "entropy", "alphamix", "bald"})


def select(trials: Trials, settings: Settings, answers: Sequence[int | None] = ()) -> Selection:
    """Choose circuits on the fit questions. Only an acquisition that says so is shown `answers`."""
    name: str = settings.acquisition
    if name in READ_CHOICES and min(map(len, trials.run(()).scores.values())) < 2:
        raise InputError(f"{name} needs choices, and not completions, to fit on.")
    reads_labels = name in READ_LABELS
    shown = tuple(answers) if reads_labels else ()
    search = Search(trials, settings.circuits, settings.full_trace, settings.seed, shown)
    if layers := settings.given_layers:
        name, rounds, reason = "by-hand", search.as_given(layers), "the layers were given"
    else:
        rounds, reason = ACQUISITIONS[name](search)
    order = tuple(step.layer for step in rounds)
    tried = takewhile(
        lambda estimates: len(estimates) > 1,
        (trials.estimates(order[:count]) for count in range(len(order) + 1)),
    )
    return Selection(
        acquisition=name,
        reads_labels=reads_labels,
        starting_loss=trials.run(()).loss,
        rounds=rounds,
        stopped_because=reason,
        losses=list(tried),
    )
