"""Gradient steps on a graft's directions and targets. The model's weights stay frozen."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from refgraft.engine.training import set_gradients
from refgraft.graft import Graft
from refgraft.methods.selection.contrast import Contrast, mean_residuals

BATCH = 8


class Descent:
    """`rate` is about how far a step turns a direction, in radians, whatever the model's width.

    `unharmed` holds honest prompts whose outputs the graft should leave as they are.
    """

    def __init__(
        self,
        contrast: Contrast,
        graft: Graft,
        questions: Sequence[int],
        *,
        rate: float,
        seed: int,
        unharmed: Contrast | None = None,
    ) -> None:
        self.contrast, self.questions, self.unharmed = contrast, list(questions), unharmed
        self.steps = 0
        self._start, self._rng = graft, random.Random(seed)
        axis = graft.axis
        self._rows = torch.tensor([axis.layers.index(layer) for layer in graft.layers])
        self._locked = mean_residuals(contrast.sandbag).float()[self._rows]
        distance = (axis.reference - axis.locked)[self._rows]
        # The target is the anchor's coordinate plus an offset, so it stays sensible as the
        # direction turns.
        self._anchor = self._locked + distance[:, None] * axis.directions[self._rows]
        self._unit = distance.abs()
        self._directions = nn.Parameter(axis.directions[self._rows].clone())
        self._beyond = nn.Parameter(torch.zeros(len(self._rows)))
        self._optimiser = torch.optim.Adam(
            [
                {"params": [self._directions], "lr": rate / axis.width**0.5},
                {"params": [self._beyond], "lr": rate / 2},
            ],
            betas=(0.8, 0.99),
        )

    @property
    def graft(self) -> Graft:
        with torch.no_grad():
            return self._graft()

    def advance(self, steps: int) -> None:
        weights = [self._directions, self._beyond]
        for _ in range(steps):
            batch = self._rng.sample(self.questions, min(BATCH, len(self.questions)))
            set_gradients(self.contrast.replay.model, partial(self._losses, batch), weights)
            if nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                self._optimiser.step()
            self._optimiser.zero_grad()
            self._directions.data = nn.functional.normalize(self._directions.data, dim=-1)
            self.steps += 1

    def loss_on(self, questions: Sequence[int]) -> float:
        graft = self.graft
        return sum(
            side.loss_under(graft, questions) for side in (self.contrast, self.unharmed) if side
        )

    def _losses(self, batch: list[int]) -> Iterator[Tensor]:
        for contrast, questions in ((self.contrast, batch), (self.unharmed, batch[::2])):
            if contrast:
                for readings in contrast.replay.differentiable(_Live(self), questions):
                    yield torch.stack([contrast.loss(r) for r in readings]).sum() / len(questions)

    def _graft(self) -> Graft:
        axis, rows = self._start.axis, self._rows
        directions = nn.functional.normalize(self._directions, dim=-1)
        targets = (self._anchor * directions).sum(-1) + self._beyond * self._unit
        moved = replace(
            axis,
            directions=axis.directions.index_copy(0, rows, directions),
            locked=axis.locked.index_copy(0, rows, (self._locked * directions).sum(-1)),
            reference=axis.reference.index_copy(0, rows, targets),
        )
        return Graft(moved, self._start.layers)


class _Live:
    """The graft, built anew at each use so that every pass has a graph of its own."""

    def __init__(self, descent: Descent) -> None:
        self._build, self.layers = descent._graft, descent._start.layers

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        return self._build()(layer, hidden)
