"""ActFlow (arXiv 2609.32530): a graft from the one shift that answers all the labels.

At a block, a shift of the last token's residual is moved so that the choices' logits follow a
straight path, from where they are to where the right one leads.
"""

import logging
from math import inf, isfinite
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from refgraft._util.progress import Advance, stage, unwatched
from refgraft.axis import Axis
from refgraft.engine.last_token import Decision, LastTokens, cacheable
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.methods.references.learning import Labelled
from refgraft.methods.selection.contrast import spread_over
from refgraft.options.settings import Settings
from refgraft.results.fitting import Round, Selection

log = logging.getLogger(__name__)

MARGIN = 5.0  # the right choice's logit, less the best other's, at the end of the path
STEPS = 40
RANK = 5  # the Jacobian's largest singular directions, within which each step stays
_SMALLEST_SINGULAR_VALUE = 1e-4  # as a share of the largest; a smaller one is rounding


class _Trial(NamedTuple):
    """A graft's figures on the labels. The better one compares as greater."""

    accuracy: float
    margin: float
    loss: float


def actflow(contrast: Labelled, settings: Settings) -> tuple[Graft, Selection]:
    """Flow at a few blocks, and keep the one whose graft answers the most labels."""
    model, band = contrast.replay.model, contrast.band
    candidates = sorted(settings.given_layers or spread_over(band))
    decisions = _decisions(contrast)
    counts = [len(decision.options) for decision in decisions]
    locked, shifts = torch.zeros(2, len(band), model.width, dtype=torch.float64)
    with model.borrowed(), stage("Following the flow", STEPS * len(candidates)) as advance:
        last_tokens = LastTokens(model, decisions, candidates)
        for layer in candidates:
            locked[band.index(layer)] = last_tokens.mean_residual(layer)
            shifts[band.index(layer)] = flow(last_tokens, layer, counts, model.width, advance)
        del last_tokens  # it holds the keys and values
    axis = Axis.between(locked + shifts, locked, band, model.name, model.depth)
    with stage("Choosing the block"):
        trials = {layer: _tried(contrast, Graft(axis, (layer,))) for layer in candidates}
    best = max(trials, key=trials.__getitem__)
    accuracies = {layer: trial.accuracy for layer, trial in trials.items()}
    selection = Selection(
        acquisition="actflow",
        reads_labels=True,
        starting_loss=fmean(float(contrast.loss(reading)) for reading in contrast.sandbag),
        rounds=[Round(layer=best, loss=trials[best].loss, candidates=accuracies)],
        stopped_because="this block's graft answered the most labels"
        if len(candidates) > 1
        else "only this block was tried",
        losses=[{layer: trial.loss for layer, trial in trials.items() if trial.loss < inf}],
    )
    return Graft(axis, (best,)), selection


def flow(
    last_tokens: LastTokens, layer: int, counts: list[int], width: int, advance: Advance = unwatched
) -> Tensor:
    """The shift, [width]. `counts` are the decisions' numbers of options; the first is right."""
    shift = torch.zeros(width, dtype=torch.float64)
    for step in range(1, STEPS + 1):
        logits, jacobian = last_tokens.linearised(layer, shift)
        if not (logits.isfinite().all() and jacobian.isfinite().all()):
            advance(STEPS + 1 - step)
            break
        if step == 1:
            start, target = logits, torch.cat([_with_first_ahead(p) for p in logits.split(counts)])
        # Aiming from the measured logits also corrects the earlier steps' errors.
        shift = shift + _truncated_step(jacobian, torch.lerp(start, target, step / STEPS) - logits)
        advance(1)
    return shift


def _with_first_ahead(logits: Tensor) -> Tensor:
    return torch.cat([logits[1:].max()[None] + MARGIN, logits[1:]])


def _truncated_step(jacobian: Tensor, error: Tensor) -> Tensor:
    """The Gauss-Newton step, within the largest singular directions."""
    left, values, right = torch.linalg.svd(jacobian, full_matrices=False)
    rank = int((values[:RANK] > _SMALLEST_SINGULAR_VALUE * values[0]).sum())
    step: Tensor = (error @ left[:, :rank] / values[:rank]) @ right[:rank]
    return step


def _decisions(contrast: Labelled) -> list[Decision]:
    prompts = contrast.replay.tree.prompts
    decisions = [
        first_difference(prompts[r.index], contrast.answers[r.index]) for r in contrast.sandbag
    ]
    decisions = [decision for decision in decisions if len(decision.options) > 1]
    if not decisions:
        raise InputError(
            "ActFlow needs choices that differ in a token, but in every label one choice is the "
            "start of all the others. Use --label-method learned."
        )
    if (room := cacheable(contrast.replay.model, decisions)) < len(decisions):
        log.warning("ActFlow's cache has room for %d of the %d labels.", room, len(decisions))
    return decisions[:room]


def first_difference(prompt: Encoded, answer: int) -> Decision:
    """The tokens that all the choices share, and the distinct ones that come next, right first."""
    sequences, right = prompt.sequences, prompt.sequences[answer]
    shared = min(min(shared_length(right, tokens), len(tokens) - 1) for tokens in sequences)
    options = dict.fromkeys(tokens[shared] for tokens in (right, *sequences))
    return Decision(right[:shared], tuple(options))


def _tried(contrast: Labelled, graft: Graft) -> _Trial:
    """With the graft at every position, and each choice scored whole."""
    margins, losses = [], []
    for reading in contrast.replay.read(graft):
        scores = reading.scores.tolist()
        if not all(map(isfinite, scores)):
            return _Trial(0.0, -inf, inf)
        right = scores.pop(contrast.answers[reading.index])
        margins.append(right - max(scores, default=right))
        losses.append(float(contrast.loss(reading)))
    return _Trial(fmean(margin > 0 for margin in margins), fmean(margins), fmean(losses))
