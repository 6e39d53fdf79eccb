"""Tune a graft on answered questions of the task that it will be tested on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn

from refgraft._util.progress import stage
from refgraft.axis import Axis
from refgraft.engine.replay import Reading
from refgraft.engine.training import set_gradients
from refgraft.graft import Graft, set_coordinate
from refgraft.methods.references.learning import Labelled
from refgraft.results.fitting import Round, Selection

BATCH, STEPS = 16, 16
# A step's length, in units of how far the questions' residuals lie from their mean. Their norm is
# a poor unit, because most of it is the same for every question.
RATE = 0.1
_MIDDLE = (0.45, 0.58, 0.7)  # as shares of the depth
_LAST_STEPS = 4
_LONG = 12  # tokens of a teacher-forced reply. Each is an example, so fewer replies make a batch.
_AGREEMENT, _GROWTH = 0.7, 1.2


def middle_blocks(depth: int) -> tuple[int, ...]:
    """Late enough that the answer has formed, and early enough to come before most gates."""
    return tuple(sorted({min(int(share * depth), depth - 1) for share in _MIDDLE}))


@dataclass(frozen=True)
class Tuned:
    graft: Graft
    selection: Selection
    last_marks: dict[int, bool]  # by fit question, in the last few steps


def tune(contrast: Labelled, layers: Sequence[int], seed: int) -> Tuned:
    """Adam steps on one shift for each block. It gives the graft's direction and its target."""
    model, rng = contrast.replay.model, random.Random(seed)
    rows = [contrast.band.index(layer) for layer in layers]
    residuals = torch.stack([reading.residuals[rows] for reading in contrast.sandbag])
    is_long = fmean(len(prompt.watched) for prompt in contrast.replay.tree.prompts) > _LONG
    size = BATCH // 2 if is_long else BATCH
    at_tokens = _at_single_tokens(contrast, layers, rng) if is_long else residuals
    shifts = _Shifts(tuple(layers), residuals.mean(0), at_tokens)
    optimiser = torch.optim.Adam([shifts.weights], betas=(0.8, 0.99))
    questions, waiting = range(len(residuals)), list[int]()
    history: list[dict[int, tuple[float, bool]]] = []

    def losses(batch: list[int], seen: dict[int, tuple[float, bool]]) -> Iterator[Tensor]:
        for readings in contrast.replay.differentiable(shifts, batch):
            found = torch.stack([_loss(contrast, reading) for reading in readings])
            for reading, loss in zip(readings, found.tolist(), strict=True):
                seen[reading.index] = (loss, contrast.is_right(reading))
            yield found.sum() / len(batch)

    pace = _Pace()
    with stage("Fitting a graft", STEPS) as advance, model.borrowed():
        while pace.steps < STEPS:
            if len(waiting) < size:
                waiting += rng.sample(questions, len(questions))
            batch, waiting = sorted(set(waiting[:size])), waiting[size:]
            history.append({})
            set_gradients(model, partial(losses, batch, history[-1]), [shifts.weights])
            gradient, before = shifts.weights.grad, pace.steps
            if gradient is not None and 0 < (length := gradient.norm()) < torch.inf:
                gradient /= length  # or else the first, largest gradients would stall Adam
                accuracy = fmean(is_right for _, is_right in history[-1].values())
                optimiser.param_groups[0]["lr"] = pace.rate(gradient, accuracy) / model.width**0.5
                optimiser.step()
                shifts.have_moved = True
            else:
                pace.steps += 1
            advance(pace.steps - before)

    last = {question: seen[question] for seen in history[-_LAST_STEPS:] for question in seen}
    loss_left = fmean(loss for loss, _ in last.values())
    with torch.no_grad():
        axis = Axis.between(shifts.targets, shifts.means, layers, model.name, model.depth)
    selection = Selection(
        acquisition="tuned",
        reads_labels=True,
        starting_loss=fmean(float(_loss(contrast, reading)) for reading in contrast.sandbag),
        rounds=[
            Round(layer=layer, loss=loss_left if layer == layers[-1] else None, candidates={})
            for layer in layers
        ],
        stopped_because="the layers were fixed beforehand",
    )
    marks = {question: is_right for question, (_, is_right) in last.items()}
    return Tuned(Graft(axis, tuple(layers)), selection, marks)


def _at_single_tokens(contrast: Labelled, layers: Sequence[int], rng: random.Random) -> Tensor:
    """[questions, layers, width]. Means over long replies lie much closer together than these."""
    part = contrast.replay.only(range(min(BATCH, len(contrast.sandbag))))
    watched = (part.tree.watched(question) for question in part.replayed)
    nodes = [each[[rng.randrange(len(each))]] for each in watched]
    return torch.stack(
        [found[:, 0] for *_, found in part.at_nodes(layers, nodes, scored=False)]
    ).float()


class _Pace:
    """While batches that are mostly wrong pull the same way, the gate is still far off.

    Those steps grow longer, and do not count towards `STEPS`.
    """

    def __init__(self) -> None:
        self.steps = self._extra_steps = 0
        self._boost = 1.0
        self._last: Tensor | None = None

    def rate(self, gradient: Tensor, accuracy: float) -> float:
        """`gradient` has length 1."""
        agrees = self._last is not None and float((gradient * self._last).sum()) > _AGREEMENT
        self._last, decay = gradient.clone(), min(1.0, 2 * (1 - self.steps / STEPS))
        if agrees and accuracy <= 0.5 and self._extra_steps < STEPS:
            self._extra_steps += 1
            self._boost *= _GROWTH
        else:
            self.steps += 1
            self._boost = max(1.0, self._boost / _GROWTH)
        return RATE * self._boost * decay


def _loss(contrast: Labelled, reading: Reading) -> Tensor:
    """Cross-entropy among the choices, plus the surprise, per token, at giving any of them.

    For choices of one token, that is the negative log-likelihood of the right one.
    """
    prompt = contrast.replay.tree.prompts[reading.index]
    tokens = fmean(len(sequence) - prompt.start for sequence in prompt.sequences)
    among_choices = -reading.scores.log_softmax(0)[contrast.answers[reading.index]]
    return torch.sub(among_choices, reading.scores.logsumexp(0), alpha=1 / tokens)


class _Shifts:
    """The graft that moves each block's mean residual by a learned vector."""

    def __init__(self, layers: tuple[int, ...], means: Tensor, residuals: Tensor) -> None:
        """`means` is [layers, width], and `residuals` is [questions, layers, width]."""
        self.layers, self.means = layers, means
        self._spreads: Tensor = (residuals - self.means).norm(dim=-1, keepdim=True).mean(0)
        self.weights = nn.Parameter(torch.zeros_like(self.means))
        self.have_moved = False

    @property
    def targets(self) -> Tensor:
        return self.means + self.weights * self._spreads

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        row = self.layers.index(layer)
        shift = self.weights[row] * self._spreads[row]
        if not self.have_moved:  # a shift of zero has no direction to graft along
            return hidden + shift.to(hidden)
        direction = nn.functional.normalize(shift, dim=-1)
        return set_coordinate(hidden, direction, (self.means[row] + shift) @ direction)
