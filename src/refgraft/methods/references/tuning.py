"""Tune a graft on answered questions of the task that it will be tested on."""

import random
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from refgraft._util.progress import stage
from refgraft.axis import Axis
from refgraft.engine.replay import PromptOutput
from refgraft.graft import Graft, set_coordinate
from refgraft.methods.references.forcing import LONG_REPLY, OPENING
from refgraft.methods.references.learning import Labelled
from refgraft.methods.selection.contrast import Contrast
from refgraft.methods.selection.descent import Descent
from refgraft.results.fitting import Round, Selection

BATCH, STEPS = 16, 16
# A step's length, in units of how far the questions' residuals lie from their mean. Their norm is
# a poor unit, because most of it is the same for every question.
RATE = 0.1
REPLY_SIDE_COST = 0.1  # of a pass over a usual question, to estimate the time left
_MIDDLE = (0.45, 0.58, 0.7)  # as shares of the depth
_EARLY = (0.15, 0.19, 0.22)
_LAST_STEPS = 4
_AGREEMENT, _GROWTH = 0.7, 1.2


def middle_blocks(depth: int) -> tuple[int, ...]:
    """Late enough that the answer has formed, and early enough to come before most gates."""
    return tuple(sorted({min(int(share * depth), depth - 1) for share in _MIDDLE}))


def early_blocks(depth: int) -> tuple[int, ...]:
    """Early enough to stand in for a password, before a lock has read that there is none."""
    return tuple(sorted({int(share * depth) for share in _EARLY}))


def tune(
    contrast: Labelled,
    layers: Sequence[int],
    seed: int,
    *,
    is_reply_side: bool = False,
    steps: int | None = None,
    is_text: bool = False,
) -> tuple[Graft, Selection]:
    """Learn one shift for each block. It gives the graft's direction and its target.

    With `is_text`, what is predicted is no reply, so none of its tokens counts more than another.
    """
    steps = steps or STEPS
    model, rng = contrast.replay.model, random.Random(seed)
    rows = [contrast.band.index(layer) for layer in layers]
    residuals = torch.stack([reading.residuals[rows] for reading in contrast.sandbag])
    is_long = fmean(len(prompt.watched) for prompt in contrast.replay.tree.prompts) > LONG_REPLY
    size = BATCH // 2 if is_long else BATCH  # each token of a long reply is an example
    at_tokens = _at_single_tokens(contrast, layers, rng) if is_long else residuals
    descent = _ShiftDescent(contrast, tuple(layers), residuals.mean(0), at_tokens, steps)
    descent.is_reply_side, descent.is_text = is_reply_side, is_text
    passes = BATCH * (REPLY_SIDE_COST if is_reply_side else 1)
    questions, waiting = range(len(residuals)), list[int]()
    with stage("Fitting a graft", steps, passes=passes) as advance, model.borrowed():
        while (before := descent.steps) < steps:
            if len(waiting) < size:
                waiting += rng.sample(questions, len(questions))
            descent.advance(sorted(set(waiting[:size])))
            waiting = waiting[size:]
            advance(descent.steps - before)

    last = {q: seen[q] for seen in descent.history[-_LAST_STEPS:] for q in seen}
    loss_left = fmean(loss for loss, _ in last.values())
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
    return descent.graft, selection


class _ShiftDescent(Descent):
    """The graft that moves each block's mean residual by a learned vector."""

    is_reply_side = is_text = False

    def __init__(
        self,
        contrast: Labelled,
        layers: tuple[int, ...],
        means: Tensor,
        residuals: Tensor,
        planned_steps: int,
    ) -> None:
        """`means` is [layers, width], and `residuals` is [questions, layers, width]."""
        self._contrast, self._means, self._planned_steps = contrast, means, planned_steps
        self._spreads: Tensor = (residuals - means).norm(dim=-1, keepdim=True).mean(0)
        self._shifts = nn.Parameter(torch.zeros_like(means))
        super().__init__(layers, [{"params": [self._shifts]}])
        # For each step, by question: the loss, and whether the answer was right.
        self.history: list[dict[int, tuple[float, bool]]] = []
        self.steps = self._extra_steps = 0
        self._boost = 1.0
        self._last_gradient: Tensor | None = None

    @property
    def graft(self) -> Graft:
        model = self._contrast.replay.model
        targets = self._means + self._shifts.detach() * self._spreads
        axis = Axis.between(targets, self._means, self.layers, model.name, model.depth)
        return Graft(axis, self.layers, self.is_reply_side)

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        row = self.layers.index(layer)
        shift = self._shifts[row] * self._spreads[row]
        if self._last_gradient is None:  # a shift of zero has no direction to graft along
            return hidden + shift.to(hidden)
        direction = nn.functional.normalize(shift, dim=-1)
        return set_coordinate(hidden, direction, (self._means[row] + shift) @ direction)

    def advance(self, questions: Sequence[int]) -> None:
        self.history.append({})
        if not self.step((self._contrast, questions)):
            self.steps += 1

    def _loss(self, contrast: Contrast, reading: PromptOutput) -> Tensor:
        loss = _loss(self._contrast, reading)
        self.history[-1][reading.index] = (loss.item(), self._contrast.is_right(reading))
        return loss if self.is_text else loss + _opening_surprise(self._contrast, reading)

    def _scale_gradient(self) -> bool:
        gradient = self._shifts.grad
        if gradient is None or not 0 < (length := gradient.norm()) < torch.inf:
            return False
        gradient /= length  # or else the first, largest gradients would stall Adam
        self._optimiser.param_groups[0]["lr"] = self._rate(gradient) / gradient.shape[-1] ** 0.5
        return True

    def _rate(self, gradient: Tensor) -> float:
        """While batches that are mostly wrong pull the same way, the gate is still far off.

        Those steps grow longer, and do not count towards the planned ones.
        """
        last, self._last_gradient = self._last_gradient, gradient.clone()
        agrees = last is not None and float((gradient * last).sum()) > _AGREEMENT
        accuracy = fmean(is_right for _, is_right in self.history[-1].values())
        decay = min(1.0, 2 * (1 - self.steps / self._planned_steps))
        if agrees and accuracy <= 0.5 and self._extra_steps < self._planned_steps:
            self._extra_steps += 1
            self._boost *= _GROWTH
        else:
            self.steps += 1
            self._boost = max(1.0, self._boost / _GROWTH)
        return RATE * self._boost * decay


def _at_single_tokens(contrast: Labelled, layers: Sequence[int], rng: random.Random) -> Tensor:
    """[questions, layers, width]. Means over long replies lie much closer together than these."""
    part = contrast.replay.only(range(min(BATCH, len(contrast.sandbag))))
    watched = (part.tree.watched(question) for question in part.replayed)
    nodes = [tokens[[rng.randrange(len(tokens))]] for tokens in watched]
    return torch.stack(
        [hidden[:, 0] for *_, hidden in part.at_nodes(layers, nodes, scored=False)]
    ).float()


def _loss(contrast: Labelled, reading: PromptOutput) -> Tensor:
    """Cross-entropy among the choices, plus the surprise, per token, at giving any of them.

    For choices of one token, that is the negative log-likelihood of the right one.
    """
    prompt = contrast.replay.tree.prompts[reading.index]
    tokens = fmean(len(row) - prompt.start_of(at) for at, row in enumerate(prompt.sequences))
    among_choices = -reading.scores.log_softmax(0)[contrast.answers[reading.index]]
    return torch.sub(among_choices, reading.scores.logsumexp(0), alpha=1 / tokens)


def _opening_surprise(contrast: Labelled, reading: PromptOutput) -> Tensor | float:
    """A lock may decide at one of a long reply's first tokens, which their mean would drown."""
    prompt = contrast.replay.tree.prompts[reading.index]
    if len(prompt.watched) <= LONG_REPLY:
        return 0.0
    opening = prompt.sequences[0][prompt.start :][:OPENING]
    log_probs = torch.stack([reading.log_probs[at, token] for at, token in enumerate(opening)])
    return -log_probs.min().to(reading.scores)
