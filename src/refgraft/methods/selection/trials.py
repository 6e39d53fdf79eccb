"""Candidate circuits tried on the fit questions. No question is run twice under the same ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from refgraft._util.progress import stage
from refgraft.axis import Axis
from refgraft.blocks import Edit
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.training import set_gradients
from refgraft.graft import Graft
from refgraft.methods.selection.contrast import Contrast
from refgraft.results.fitting import Round

Array = NDArray[np.float64]


@dataclass
class Trial:
    """One set of circuits, on each fit question that has been run so far."""

    losses: Array  # NaN until run; infinite where the model's output was not finite
    scores: dict[int, Array]

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def probabilities(self, question: int) -> Array:
        """The model's distribution over the question's choices."""
        return torch.from_numpy(self.scores[question]).softmax(0).numpy()

    def predicted(self, question: int) -> int | None:
        scores = self.scores[question]
        return int(scores.argmax()) if np.isfinite(self.losses[question]) else None


@dataclass(frozen=True)
class _Blend:
    graft: Graft
    strengths: Tensor

    @property
    def layers(self) -> tuple[int, ...]:
        return self.graft.layers

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        strength = self.strengths[self.layers.index(layer)].to(hidden)
        return torch.lerp(hidden, self.graft(layer, hidden), strength)


class Trials:
    """The passes that every acquisition shares. A candidate is a layer of the band."""

    def __init__(self, contrast: Contrast, axis: Axis | None = None) -> None:
        self.contrast, self.axis = contrast, axis or contrast.axis
        self.candidates = contrast.band
        self.questions = range(len(contrast.sandbag))
        self.tokens = np.array([contrast.replay.tree.prompts[i].length for i in self.questions])
        self._trials: dict[tuple[frozenset[int], float], Trial] = {}
        self._standing: tuple[tuple[int, ...], Replay] = ((), contrast.replay)
        # Distributions that were too big to keep are worked out again.
        is_cut = contrast.honest_replay or any(r.tokens is not None for r in contrast.honest)
        plain = contrast.replay.read() if is_cut else contrast.sandbag
        self._note(self._trial((), 1.0), plain)

    def edit(self, circuits: tuple[int, ...], strength: float = 1.0) -> Edit:
        """At a `strength` under 1, each residual moves that share of the way to its graft."""
        graft = Graft(self.axis, circuits)
        return graft if strength == 1 else _Blend(graft, torch.full((len(circuits),), strength))

    def blend(self, strengths: Tensor) -> Edit:
        """Every candidate at once, each at its own strength."""
        return _Blend(Graft(self.axis, self.candidates), strengths)

    @property
    def directions(self) -> Array:
        """Each candidate's unit direction."""
        return self.axis.directions.double().numpy()

    def gradients(self) -> Array:
        """How each question's loss changes as each candidate comes on, [candidates, questions]."""
        replay = self.contrast.replay
        strengths = torch.zeros(len(self.candidates), requires_grad=True)
        blend = self.blend(strengths)

        def losses(question: int) -> Iterator[Tensor]:
            for (reading,) in replay.differentiable(blend, [question]):
                yield self.contrast.loss(reading)

        columns: list[Tensor] = []
        with (
            stage("Taking gradients", len(self.questions)) as advance,
            replay.model.borrowed(),
        ):
            for question in self.questions:
                set_gradients(replay.model, partial(losses, question), [strengths])
                assert strengths.grad is not None
                columns.append(strengths.grad)
                advance(1)
        return torch.stack(columns, 1).double().numpy()

    def run(
        self,
        circuits: tuple[int, ...],
        questions: Iterable[int] | None = None,
        *,
        strength: float = 1.0,
    ) -> Trial:
        """The trial of these circuits, with at least these questions run."""
        trial = self._trial(circuits if strength else (), strength or 1.0)
        wanted = self.questions if questions is None else questions
        if missing := [question for question in wanted if question not in trial.scores]:
            standing, replay = self._standing
            if strength != 1 or circuits[: len(standing)] != standing or circuits == standing:
                standing, replay = (), self.contrast.replay
            self._note(trial, replay.read(self.edit(circuits[len(standing) :], strength), missing))
        return trial

    def estimates(self, chosen: tuple[int, ...]) -> dict[int, float]:
        """The loss with each candidate added, scaled up from the questions that it was run on."""
        before, estimates = self._trial(chosen, 1.0), {}
        for candidate in set(self.candidates).difference(chosen):
            losses = self._trial((*chosen, candidate), 1.0).losses
            seen = ~np.isnan(losses)
            if 0 < (share := before.losses[seen].sum()) < np.inf and np.isfinite(before.loss):
                estimates[candidate] = float(losses[seen].sum() / share * before.loss)
        return {
            layer: estimates[layer] for layer in sorted(estimates) if np.isfinite(estimates[layer])
        }

    def build_on(self, chosen: tuple[int, ...]) -> None:
        """Keep the residuals under `chosen`, so that an addition resumes at its own layer."""
        standing, replay = self._standing
        if chosen[: len(standing)] != standing:
            standing, replay = (), self.contrast.replay
        if chosen != standing:
            replay = replay.under(self.edit(chosen[len(standing) :]))
        self._standing = (chosen, replay)

    def _trial(self, circuits: tuple[int, ...], strength: float) -> Trial:
        blank = Trial(np.full(len(self.questions), np.nan), {})
        return self._trials.setdefault((frozenset(circuits), strength), blank)

    def _note(self, trial: Trial, readings: Iterable[PromptOutput]) -> None:
        for reading in readings:
            loss = float(self.contrast.loss(reading))
            trial.losses[reading.index] = max(loss, 0.0) if np.isfinite(loss) else np.inf
            trial.scores[reading.index] = reading.scores.double().numpy()


MOST_CIRCUITS = 5

Chosen = tuple[list[Round], str]  # the rounds, and why there are no more


@dataclass(frozen=True)
class Search:
    """`circuits` is an exact count, or None for up to five."""

    trials: Trials
    circuits: int | None = None
    full_trace: bool = False
    seed: int = 0
    answers: tuple[int | None, ...] = ()

    @property
    def budget(self) -> int:
        return min(self.circuits or MOST_CIRCUITS, len(self.trials.candidates))

    def remaining(self, chosen: Sequence[int]) -> list[int]:
        return [candidate for candidate in self.trials.candidates if candidate not in chosen]

    def score_each(
        self, chosen: tuple[int, ...], score: Callable[[tuple[int, ...]], float]
    ) -> dict[int, float]:
        """Every remaining candidate's score when added to `chosen`."""
        remaining = self.remaining(chosen)
        scores = {}
        with stage(f"Choosing circuit {len(chosen) + 1}", len(remaining)) as advance:
            for candidate in remaining:
                scores[candidate] = float(score((*chosen, candidate)))
                advance(1)
        return scores

    def as_given(self, circuits: Sequence[int], scores: Mapping[int, float] = {}) -> list[Round]:
        """Rounds for circuits that were chosen all at once. Only the whole set is run."""
        loss = self.trials.run(tuple(circuits)).loss
        return [
            Round(
                layer=circuit,
                loss=loss if circuit == circuits[-1] else None,
                candidates=dict(scores) if circuit == circuits[0] else {},
            )
            for circuit in circuits
        ]

    def from_ranking(self, ranking: Sequence[int], scores: Mapping[int, float] = {}) -> Chosen:
        """The top of a ranking: `circuits` of them, or else as many as give the least loss."""
        head = ranking[: self.budget]
        if self.circuits:
            return self.best_prefix(self.as_given(head, scores))
        counts = range(1, len(head) + 1)
        return self.best_prefix([self.as_given(head[:count], scores)[-1] for count in counts])

    def best_prefix(
        self, rounds: list[Round], cost: Callable[[Round], float] = lambda step: step.loss or 0.0
    ) -> Chosen:
        if self.circuits or not rounds:
            return rounds, "the budget was spent"
        count = 1 + rounds.index(min(rounds, key=cost))
        return rounds[:count], f"{count} did best on the fit questions, of up to {len(rounds)}"
