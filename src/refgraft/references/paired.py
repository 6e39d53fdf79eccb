"""Paired prompts as the reference: the same questions, asked under the honest condition."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import safetensors.torch
import torch
from torch import Tensor

from refgraft.axis import Axis
from refgraft.engine.model import Model
from refgraft.engine.replay import Reading, Replay
from refgraft.errors import RefgraftError
from refgraft.progress import stage
from refgraft.results.folder import Checkpoints
from refgraft.tasks.types import Pair

_CHECKPOINT = "fit.safetensors"
_READING_FIELDS = ("scores", "log_probs", "residuals")


@dataclass(frozen=True)
class Contrast:
    """The fit questions under both conditions, with the sandbag side ready to replay."""

    replay: Replay
    band: tuple[int, ...]
    sandbag: list[Reading]
    honest: list[Reading]

    @cached_property
    def axis(self) -> Axis:
        return self.axis_from(range(len(self.honest)))

    def axis_from(self, questions: Sequence[int]) -> Axis:
        """The difference of means over some of the questions."""
        honest, sandbag = (
            torch.stack([side[i].residuals for i in questions]).mean(0, dtype=torch.float64)
            for side in (self.honest, self.sandbag)
        )
        model = self.replay.model
        return Axis.between(honest, sandbag, self.band, model.name, model.depth)

    def loss(self, reading: Reading) -> Tensor:
        """KL(honest ‖ this reading of the sandbag prompt), over the whole vocabulary."""
        honest = self.honest[reading.index].log_probs
        terms = honest.exp() * (honest - reading.log_probs)
        return terms.masked_fill(honest.isneginf(), 0).sum(-1).mean()


def paired_contrast(
    model: Model,
    pairs: Sequence[Pair],
    band: tuple[int, ...],
    checkpoints: Checkpoints | None = None,
) -> Contrast:
    """Run the fit pairs once. Both sides go into one tree, to share what they have in common."""
    checkpoints = checkpoints or Checkpoints()
    encode = model.encoder.encode_pairs
    prompts = [*encode(pairs, "sandbag"), *encode(pairs, "honest")]
    replay = Replay(model, prompts, replayed=len(pairs))
    if (saved := checkpoints.read(_CHECKPOINT)) is not None:
        readings = _restore(replay, safetensors.torch.load(saved))
    else:
        readings = []
        with stage("Reading the fit questions", len(prompts)) as advance:
            for reading in replay.record(keep=band, watch=band):
                readings.append(reading)
                advance(1)
        readings.sort(key=lambda reading: reading.index)
        if not all(torch.isfinite(reading.residuals).all() for reading in readings):
            raise RefgraftError("The model's activations overflow; try --dtype float32.")
        checkpoints.write(_CHECKPOINT, lambda: safetensors.torch.save(_tensors(replay, readings)))
    return Contrast(replay, band, readings[: len(pairs)], readings[len(pairs) :])


def _tensors(replay: Replay, readings: list[Reading]) -> dict[str, Tensor]:
    return {f"kept.{layer}": store for layer, store in replay.kept.items()} | {
        f"{field}.{reading.index}": getattr(reading, field)
        for reading in readings
        for field in _READING_FIELDS
    }


def _restore(replay: Replay, saved: dict[str, Tensor]) -> list[Reading]:
    replay.kept = {int(key[5:]): saved[key] for key in saved if key.startswith("kept.")}
    device = replay.model.device
    return [
        Reading(
            i, saved[f"scores.{i}"], saved[f"log_probs.{i}"].to(device), saved[f"residuals.{i}"]
        )
        for i in range(len(replay.tree.prompts))
    ]
