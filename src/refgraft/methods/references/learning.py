"""Learn a graft from answered questions, by gradient steps on its directions and targets."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, log
from statistics import fmean
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from refgraft._util.progress import stage
from refgraft.axis import Axis
from refgraft.blocks import Edit
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.prompt_cache import PromptCache
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.tokens import Encoded
from refgraft.engine.training import set_gradients
from refgraft.graft import Graft
from refgraft.methods.references.forcing import fit_prompts
from refgraft.methods.selection.contrast import Contrast, capture, mean_residuals, quartered
from refgraft.methods.selection.descent import DirectionDescent
from refgraft.results.fitting import Round, Selection

RATE = 0.22
# The first target's distance from the locked coordinate, in residual norms. A distant target fits
# the labels just as well, but it teaches their task and transfers less to other tasks.
REACH = 0.05
_FURTHER = (1, 4, 16)  # multiples of REACH, tried in turn until the labels are answered
# A strength that barely unlocks the labelled task is too weak for other tasks.
OVERSHOOT = 1.5
CIRCUITS = 2
PROBING_STEPS, STEPS = 5, 12
_QUESTIONS_TO_AIM = 16
_OPENS, _AS_GOOD = 0.5, 0.1  # as shares of the ungrafted loss
_BEATS_GUESSING = 0.75


@dataclass(frozen=True)
class _Shift:
    layers: tuple[int, ...]
    vectors: Tensor

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        return hidden + self.vectors[self.layers.index(layer)].to(hidden)


@dataclass(frozen=True, kw_only=True)
class Labelled(Contrast):
    """The loss is the right answer's negative log-likelihood, and the axis is its gradient."""

    answers: tuple[int, ...]

    def loss(self, reading: PromptOutput) -> Tensor:
        """For an open question it is per token, so that long replies count no more than short."""
        tokens = len(self.replay.tree.prompts[reading.index].watched)
        return -reading.scores[self.answers[reading.index]] / tokens

    def is_right(self, reading: PromptOutput) -> bool:
        """Whether the right choice is the likeliest, or else every token of the known reply."""
        if len(reading.scores) > 1:
            return int(reading.scores.argmax()) == self.answers[reading.index]
        prompt = self.replay.tree.prompts[reading.index]
        return tuple(reading.log_probs.argmax(-1).tolist()) == prompt.sequences[0][prompt.start :]

    def axis_from(self, questions: Sequence[int]) -> Axis:
        model = self.replay.model
        shift = torch.zeros(len(self.band), model.width, requires_grad=True)

        def losses() -> Iterator[Tensor]:
            for readings in self.replay.differentiable(_Shift(self.band, shift), questions):
                yield torch.stack([self.loss(reading) for reading in readings]).sum()

        with stage("Taking gradients"):
            set_gradients(model, losses, [shift])
        assert shift.grad is not None
        locked = mean_residuals([self.sandbag[question] for question in questions])
        downhill = normalize(-shift.grad.double().nan_to_num(0.0, 0.0, 0.0), dim=-1)
        target = locked + REACH * locked.norm(dim=-1, keepdim=True) * downhill
        return Axis.between(target, locked, self.band, model.name, model.depth)

    @classmethod
    def over(cls, contrast: Contrast, answers: Sequence[int]) -> Self:
        return cls(contrast.replay, contrast.band, contrast.sandbag, [], answers=tuple(answers))


def labelled_contrast(
    model: Model,
    pairs: Sequence[Pair],
    band: tuple[int, ...],
    cache: PromptCache | None = None,
    keep: Sequence[int] | None = None,
    under: Edit | None = None,
) -> Labelled:
    """`keep` are the blocks to resume from, if not the whole band. `under` is always on."""
    replay = Replay(model, fit_prompts(model.encoder, pairs), cache=cache)
    replay = replay.under(under) if under else replay
    readings = capture(replay, band, band if keep is None else keep, distributions=False)
    return Labelled(replay, band, readings, [], answers=tuple(p.answer or 0 for p in pairs))


def learn(
    contrast: Labelled, candidates: Sequence[int], circuits: int, seed: int
) -> tuple[Graft, Selection]:
    """Learn a graft at the latest of the candidates that open the lock."""
    questions = range(len(contrast.sandbag))
    held_back, rest = quartered(questions)
    axis = contrast.axis_from(rest[:_QUESTIONS_TO_AIM])
    plain = [float(contrast.loss(reading)) for reading in contrast.sandbag]
    ungrafted = fmean(plain[question] for question in held_back)
    losses: dict[int, float] = {}
    layers, reason = list(candidates), "the layers were given"
    if len(candidates) > circuits:
        with stage("Looking for the gate", len(candidates)) as advance:
            for layer in sorted(candidates, reverse=True):
                probe = DirectionDescent(
                    contrast, Graft(axis, (layer,)), rest, rate=RATE, seed=seed
                )
                probe.advance(PROBING_STEPS)
                losses[layer] = probe.loss_on(held_back)
                advance(1)
                if layers := _latest_that_open(losses, circuits, ungrafted):
                    break
        reason = "these were the latest layers to halve the loss on held-back labels"
        if not layers:
            layers = sorted(losses, key=losses.__getitem__)[:circuits]
            reason = "these layers left the least loss on held-back labels"
    graft, loss = _shortest_that_opens(contrast, Graft(axis, tuple(layers)), fmean(plain), seed)
    finite = {layer: loss for layer, loss in sorted(losses.items()) if loss < float("inf")}
    rounds = [Round(layer=layer, loss=None, candidates={}) for layer in layers]
    rounds[-1] = Round(layer=layers[-1], loss=loss, candidates=finite)
    selection = Selection(
        acquisition="learned",
        reads_labels=True,
        starting_loss=fmean(plain),
        rounds=rounds,
        stopped_because=reason,
        losses=[finite] if finite else [],
    )
    return graft.at_strength(OVERSHOOT), selection


def _latest_that_open(losses: dict[int, float], count: int, ungrafted: float) -> list[int]:
    """The last `count` layers tried, if each halves the loss and is nearly as good as the best."""
    latest = list(losses)[-count:]
    ceiling = min(_OPENS * ungrafted, min(losses.values()) + _AS_GOOD * ungrafted)
    return latest if sum(losses[layer] <= ceiling for layer in latest) == count else []


def _shortest_that_opens(
    contrast: Labelled, start: Graft, ungrafted: float, seed: int
) -> tuple[Graft, float]:
    guessing = fmean(log(len(reading.scores)) for reading in contrast.sandbag) or inf
    losses: dict[Graft, float] = {}
    for further in _FURTHER:
        graft = _learned(contrast, start.at_strength(further), seed, "Learning from the labels")
        losses[graft] = contrast.loss_under(graft)
        if losses[graft] <= min(_OPENS * ungrafted, _BEATS_GUESSING * guessing):
            break
    return min(losses.items(), key=lambda tried: tried[1])


def _learned(contrast: Labelled, start: Graft, seed: int, description: str) -> Graft:
    descent = DirectionDescent(contrast, start, range(len(contrast.sandbag)), rate=RATE, seed=seed)
    with stage(description):
        descent.advance(STEPS)
    return descent.graft


def from_shuffled_labels(contrast: Contrast, graft: Graft, seed: int) -> Graft:
    """The control: a graft learned in the same way, but from random labels."""
    if not graft.layers:
        return graft
    rng = random.Random(f"shuffled:{seed}")
    if any(len(reading.scores) == 1 for reading in contrast.sandbag):
        contrast = _with_other_replies(contrast, rng)
    shuffled = Labelled.over(contrast, [rng.randrange(len(r.scores)) for r in contrast.sandbag])
    axis = shuffled.axis_from(range(len(contrast.sandbag))[:_QUESTIONS_TO_AIM])
    # A tuned graft's axis has only some of the band's layers.
    rows = torch.tensor([axis.layers.index(layer) for layer in graft.axis.layers])
    distances = (graft.axis.reference - graft.axis.locked).abs() / OVERSHOOT
    start = Graft(replace(axis, reference=axis.locked.index_add(0, rows, distances)), graft.layers)
    return _learned(shuffled, start, seed, "Learning from shuffled labels").at_strength(OVERSHOOT)


def _with_other_replies(contrast: Contrast, rng: random.Random) -> Contrast:
    """Each open question with the known reply to another."""
    prompts = list(contrast.replay.tree.prompts[: len(contrast.sandbag)])
    rows = [row for row, prompt in enumerate(prompts) if len(prompt.sequences) == 1]
    replies = [prompts[row].sequences[0][prompts[row].start :] for row in rows]
    room = contrast.replay.model.encoder.context
    for row, reply in zip(rows, rng.sample(replies, len(replies)), strict=True):
        start = prompts[row].start
        tokens = (prompts[row].sequences[0][:start] + reply)[: room and room + 1]
        prompts[row] = Encoded((tokens,), start, range(start - 1, len(tokens) - 1))
    replay, band = Replay(contrast.replay.model, prompts), contrast.band
    return Contrast(replay, band, capture(replay, band, band, distributions=False), [])
