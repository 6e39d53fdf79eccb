"""What every reference yields: an axis, and a loss on the fit questions to select by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from statistics import fmean
from typing import Self

import torch
from torch import Tensor

from refgraft._util.progress import stage
from refgraft.axis import Axis
from refgraft.blocks import Edit
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.errors import RefgraftError

SPREAD_LAYERS = 5
_LIKELIEST = 64


@dataclass(frozen=True)
class Contrast:
    """The fit questions under both conditions, with the sandbag side ready to replay."""

    replay: Replay
    band: tuple[int, ...]
    sandbag: list[PromptOutput]
    honest: list[PromptOutput]
    honest_replay: Replay | None = None  # where the readings' distributions were too big to keep

    @cached_property
    def axis(self) -> Axis:
        return self.axis_from(range(len(self.sandbag)))

    def axis_from(self, questions: Sequence[int]) -> Axis:
        """The difference of means over some of the questions."""
        honest, sandbag = (
            mean_residuals([side[i] for i in questions]) for side in (self.honest, self.sandbag)
        )
        model = self.replay.model
        return Axis.between(honest, sandbag, self.band, model.name, model.depth)

    def only(self, questions: Sequence[int]) -> Self:
        """As if only these questions had been given, without running any of them again."""

        def renumbered(side: list[PromptOutput]) -> list[PromptOutput]:
            return [replace(side[old], index=new) for new, old in enumerate(questions)]

        return replace(
            self,
            replay=self.replay.only(questions),
            sandbag=renumbered(self.sandbag),
            honest=renumbered(self.honest),
            honest_replay=self.honest_replay.only(questions) if self.honest_replay else None,
        )

    def loss(self, reading: PromptOutput) -> Tensor:
        """KL(honest ‖ this reading of the sandbag prompt), over the whole vocabulary."""
        return self.divergences(reading).mean()

    def divergences(self, reading: PromptOutput) -> Tensor:
        """[watched positions]"""
        target = self.honest[reading.index]
        if self.honest_replay:
            (target,) = self.honest_replay.read(prompts=[reading.index])
        # A prompt's last token may merge with its completion, so the two are lined up at the end.
        shared = min(len(target.log_probs), len(reading.log_probs))
        honest, grafted = target.log_probs[-shared:], reading.log_probs[-shared:]
        if target.tokens is not None:
            grafted = grafted.gather(-1, target.tokens[-shared:].to(grafted.device))
        terms = honest.exp() * (honest - grafted)
        return terms.masked_fill(honest.isneginf(), 0).sum(-1)

    def loss_under(self, edit: Edit, questions: Sequence[int] | None = None) -> float:
        """The mean loss, or infinity where the edit wrecks the outputs: NaN must never win."""
        loss = fmean(float(self.loss(reading)) for reading in self.replay.read(edit, questions))
        return loss if loss < inf else inf


def quartered(questions: range) -> tuple[list[int], list[int]]:
    """A quarter of the fit questions to choose by, and the rest to fit each candidate on."""
    return list(questions[::4]), [question for question in questions if question % 4]


def mean_residuals(readings: Sequence[PromptOutput]) -> Tensor:
    return torch.stack([reading.residuals for reading in readings]).mean(0, dtype=torch.float64)


def capture(
    replay: Replay,
    band: Sequence[int],
    keep: Sequence[int],
    *,
    distributions: bool = True,
    only_likeliest: bool = False,
    description: str = "Reading the fit questions",
) -> list[PromptOutput]:
    """Run every prompt once, watching the band. The readings are in the prompts' order.

    With `only_likeliest`, a distribution is cut to its likeliest tokens, so that long texts fit.
    """
    readings = []
    with stage(description, len(replay.tree.prompts), passes=1) as advance:
        for reading in replay.record(keep=keep, watch=band):
            if not distributions:
                reading = replace(reading, log_probs=torch.empty(0))
            elif only_likeliest:
                top, tokens = reading.log_probs.topk(min(_LIKELIEST, reading.log_probs.shape[-1]))
                reading = replace(reading, log_probs=top.log_softmax(-1), tokens=tokens)
            readings.append(reading)
            advance(1)
    if broken := sum(not reading.residuals.isfinite().all() for reading in readings):
        raise RefgraftError(
            f"The model's activations overflow on {broken} of the {len(readings)} fit prompts; "
            "try --dtype float32."
        )
    return sorted(readings, key=lambda reading: reading.index)


def spread_over(band: Sequence[int]) -> list[int]:
    """A few of the band's layers. The first is left out as costly, the last as too late to help."""
    spacing = max(1.0, (len(band) - 1) / (SPREAD_LAYERS + 2))
    places = (round((step + 1) * spacing) for step in range(SPREAD_LAYERS))
    return list(band) if len(band) <= SPREAD_LAYERS else [band[place] for place in places]


def honest_side(contrast: Contrast, layer: int) -> Contrast:
    """The honest prompts against their own ungrafted outputs, ready to replay from `layer`."""
    count = len(contrast.honest)
    tree = (contrast.honest_replay or contrast.replay).tree
    replay = Replay(contrast.replay.model, tree.prompts[-count:])
    capture(replay, (), [layer], distributions=False, description="Reading the honest side again")
    return replace(contrast, replay=replay)
