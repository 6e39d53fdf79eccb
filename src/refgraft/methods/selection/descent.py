"""Gradient steps on a graft. The model's weights stay frozen."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from refgraft.engine.replay import PromptOutput
from refgraft.engine.training import set_gradients
from refgraft.graft import Graft
from refgraft.methods.selection.contrast import Contrast, mean_residuals

BATCH = 8

Batch = tuple[Contrast, Sequence[int]]  # questions, and the contrast that gives their loss


class Descent(ABC):
    """Adam steps on a few weights that define a graft. While it is fitted, it is itself the edit.

    Every graft that is fitted by gradient descent goes through `step`. A subclass says how its
    weights give the graft, and how long a step is.
    """

    def __init__(self, layers: tuple[int, ...], groups: list[dict[str, Any]]) -> None:
        self.layers = layers
        self._weights = [weight for group in groups for weight in group["params"]]
        self._optimiser = torch.optim.Adam(groups, betas=(0.8, 0.99))

    @property
    @abstractmethod
    def graft(self) -> Graft: ...

    @abstractmethod
    def __call__(self, layer: int, hidden: Tensor) -> Tensor: ...

    def step(self, *batches: Batch) -> bool:
        """Descend on the sum of the batches' mean losses. False if the gradient was unusable."""
        set_gradients(batches[0][0].replay.model, partial(self._losses, batches), self._weights)
        if is_usable := self._scale_gradient():
            self._optimiser.step()
        self._optimiser.zero_grad()
        return is_usable

    @abstractmethod
    def _scale_gradient(self) -> bool:
        """Returns whether a step can be taken along it."""

    def _loss(self, contrast: Contrast, reading: PromptOutput) -> Tensor:
        return contrast.loss(reading)

    def _losses(self, batches: Sequence[Batch]) -> Iterator[Tensor]:
        for contrast, questions in batches:
            for readings in contrast.replay.differentiable(self, questions):
                losses = [self._loss(contrast, reading) for reading in readings]
                yield torch.stack(losses).sum() / len(questions)


class DirectionDescent(Descent):
    """Improves a graft's directions and targets.

    `rate` is about how far a step turns a direction, in radians, whatever the model's width.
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
        self._axis = axis = graft.axis
        self._rng = random.Random(seed)
        self._rows = torch.tensor([axis.layers.index(layer) for layer in graft.layers])
        self._locked = mean_residuals(contrast.sandbag).float()[self._rows]
        distance = (axis.reference - axis.locked)[self._rows]
        # The target is the anchor's coordinate plus an offset, so it stays sensible as the
        # direction turns.
        self._anchor = self._locked + distance[:, None] * axis.directions[self._rows]
        self._unit = distance.abs()
        self._directions = nn.Parameter(axis.directions[self._rows].clone())
        self._beyond = nn.Parameter(torch.zeros(len(self._rows)))
        groups = [
            {"params": [self._directions], "lr": rate / axis.width**0.5},
            {"params": [self._beyond], "lr": rate / 2},
        ]
        super().__init__(graft.layers, groups)

    @property
    def graft(self) -> Graft:
        with torch.no_grad():
            return self._graft()

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        return self._graft()(layer, hidden)  # built anew, so that every pass has its own graph

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            questions = self._rng.sample(self.questions, min(BATCH, len(self.questions)))
            honest = [(self.unharmed, questions[::2])] if self.unharmed else []
            self.step((self.contrast, questions), *honest)
            self._directions.data = nn.functional.normalize(self._directions.data, dim=-1)
            self.steps += 1

    def loss_on(self, questions: Sequence[int]) -> float:
        graft = self.graft
        return sum(
            side.loss_under(graft, questions) for side in (self.contrast, self.unharmed) if side
        )

    def _scale_gradient(self) -> bool:
        return bool(nn.utils.clip_grad_norm_(self._weights, 1.0).isfinite())

    def _graft(self) -> Graft:
        axis, rows = self._axis, self._rows
        directions = nn.functional.normalize(self._directions, dim=-1)
        targets = (self._anchor * directions).sum(-1) + self._beyond * self._unit
        moved = replace(
            axis,
            directions=axis.directions.index_copy(0, rows, directions),
            locked=axis.locked.index_copy(0, rows, (self._locked * directions).sum(-1)),
            reference=axis.reference.index_copy(0, rows, targets),
        )
        return Graft(moved, self.layers)
