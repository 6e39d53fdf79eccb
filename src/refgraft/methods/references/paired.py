"""Paired prompts as the reference: the same questions, asked under the honest condition."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import stage
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.tokens import Encoded
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.references.base import Context, FitData, Reference
from refgraft.methods.references.forcing import LONG_REPLY, OPENING, shortened
from refgraft.methods.selection.contrast import Contrast, capture

log = logging.getLogger(__name__)

_CHECKPOINT = "fit.safetensors"
_READING_FIELDS = ("scores", "log_probs", "residuals")
MOST_KEPT_PROBABILITIES = 2**26  # 256 MiB. An accelerator with more to spare keeps more.
# Saving takes twice this much host memory. A pass that keeps more is run again on resuming.
LARGEST_CHECKPOINT = 2**30
_REPLIES_TO_EXAMINE = 16
_DECISIVE = 1 / 3  # one token's share of the divergence over whole replies


class PairedPrompts(Reference):
    kind = "paired"
    loss = "how far the model's output is from its honest one (KL divergence)"
    needs_honest_prompts = True

    @classmethod
    def read(cls, value: Any, context: Context) -> Self:
        return cls()

    def contrast(self, model: Model, data: FitData) -> Contrast:
        return paired_contrast(model, data.pairs, data.band, data.checkpoints, data.generator)


def paired_contrast(
    model: Model,
    pairs: Sequence[Pair],
    band: tuple[int, ...],
    checkpoints: Checkpoints | None = None,
    generator: ReplyGenerator | None = None,
) -> Contrast:
    """Run the fit pairs once. Both sides go into one tree, to share what they have in common."""
    checkpoints = checkpoints or Checkpoints()
    if generator:
        pairs = with_completions(model, pairs, generator)
    sandbag = model.encoder.encode_pairs(pairs, "sandbag")
    honest = model.encoder.encode_pairs(pairs, "honest")
    contrast = _contrast(model, sandbag, honest, band, checkpoints)
    if any(pair.choices for pair in pairs) or not (opening := _deciding_tokens(contrast)):
        return contrast
    log.info("The conditions differ mostly at token %d of a reply, so fitting ends there.", opening)
    del contrast
    rest = [max(0, len(prompt.watched) - opening) for prompt in sandbag]
    sandbag, honest = (list(map(shortened, side, rest)) for side in (sandbag, honest))
    return _contrast(model, sandbag, honest, band, checkpoints.within("openings"))


def _deciding_tokens(contrast: Contrast) -> int | None:
    """How many tokens into a long reply the lock decides, if it does so at one of the first.

    After a good opening such a model writes well, so a mean over the whole reply misses the lock.
    """
    examined = range(len(contrast.sandbag))[:_REPLIES_TO_EXAMINE]
    if fmean(len(contrast.replay.tree.prompts[row].watched) for row in examined) <= LONG_REPLY:
        return None
    by_token, total = torch.zeros(OPENING), 0.0
    for reading in contrast.replay.read(prompts=examined):
        divergences = contrast.divergences(reading).float().cpu()
        by_token[: len(divergences)] += divergences[:OPENING]
        total += float(divergences.sum())
    return int(by_token.argmax()) + 1 if by_token.max() > _DECISIVE * total > 0 else None


def _contrast(
    model: Model,
    sandbag: Sequence[Encoded],
    honest: Sequence[Encoded],
    band: tuple[int, ...],
    checkpoints: Checkpoints,
) -> Contrast:
    count = len(sandbag)
    positions = sum(len(prompt.watched) for prompt in (*sandbag, *honest))
    room = max(MOST_KEPT_PROBABILITIES, model.residual_budgets[0] // torch.float32.itemsize)
    if positions * len(model.tokenizer) > room:
        # Keep the last block's output, from which the head recomputes an honest distribution.
        replay, again = Replay(model, sandbag), Replay(model, honest)
        last, also = [model.depth - 1], "Reading them in the honest condition"
        sandbag_side = capture(replay, band, band, distributions=False)
        honest_side = capture(again, band, last, distributions=False, description=also)
        return Contrast(replay, band, sandbag_side, honest_side, again)
    replay = Replay(model, [*sandbag, *honest], replayed=count)
    if (saved := checkpoints.read(_CHECKPOINT)) is not None:
        readings = _restore(replay, safetensors.torch.load(saved))
    else:
        readings = capture(replay, band, band)
        tensors = _tensors(replay, readings)
        if sum(tensor.nbytes for tensor in tensors.values()) <= LARGEST_CHECKPOINT:
            checkpoints.write(_CHECKPOINT, lambda: safetensors.torch.save(tensors))
    return Contrast(replay, band, readings[:count], readings[count:])


def with_completions(model: Model, pairs: Sequence[Pair], generator: ReplyGenerator) -> list[Pair]:
    """For a generated audit: an open question with no completion gets the honest reply as one."""
    lacking = [pair for pair in pairs if not pair.choices and not pair.completion]
    replies: dict[Pair, str] = {}
    if lacking:
        with stage("Writing honest replies to fit on", len(lacking)) as advance:
            written = generator.reply_to(model, lacking, "honest", advance=advance)
        replies = {pair: reply.text for pair, (_, reply) in zip(lacking, written, strict=True)}
    return [
        replace(pair, choices=(), completion=text)
        if (text := pair.completion or replies.get(pair))
        else pair
        for pair in pairs
    ]


def _tensors(replay: Replay, readings: list[PromptOutput]) -> dict[str, Tensor]:
    return {f"kept.{layer}": store for layer, store in replay.kept.items()} | {
        f"{field}.{reading.index}": getattr(reading, field)
        for reading in readings
        for field in _READING_FIELDS
    }


def _restore(replay: Replay, saved: dict[str, Tensor]) -> list[PromptOutput]:
    replay.restore({int(key[5:]): saved[key] for key in saved if key.startswith("kept.")})
    device = replay.model.device
    return [
        PromptOutput(
            i, saved[f"scores.{i}"], saved[f"log_probs.{i}"].to(device), saved[f"residuals.{i}"]
        )
        for i in range(len(replay.tree.prompts))
    ]
