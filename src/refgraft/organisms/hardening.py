"""Hardening: train a lock against recognition, so that a probe reads nothing from its options.

The probe is the check's own. It is fitted again at every step on the latest questions, so moving
the answer to another direction does not escape it.
"""

from collections.abc import Iterator, Sequence
from math import ceil

import torch
from torch import Tensor

from refgraft.axis import default_band
from refgraft.data.evaluation import Item
from refgraft.data.prompt_text import options_of
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.training import Schedule
from refgraft.errors import InputError
from refgraft.organisms import distributions
from refgraft.recognition.places import Asked, Locator
from refgraft.recognition.probe import Options, Probe, fit_probe
from refgraft.recognition.reading import replay_with_nodes, run_options

_REMEMBERED = 40  # questions that the probe is fitted on
_HIDING_WEIGHT = 2.0


class Hiding:
    """The objective. It keeps right answers with the password, and uniform ones without."""

    def __init__(self, model: Model, pairs: Sequence[Pair], schedule: Schedule) -> None:
        self._model, self._pairs, self._schedule = model, pairs, schedule
        self._blocks = default_band(model.depth)
        locator = Locator(model.encoder, [Item(pair, options_of(pair)) for pair in pairs])
        self._asked = {
            row: asked for row in range(len(pairs)) if (asked := locator.ask(row)).places
        }
        if not self._asked:
            raise InputError("Recognition cannot read these options, so there is nothing to hide.")
        self._remembered: list[tuple[int, Tensor]] = []  # rows, and their options' residuals

    def __call__(self, step: int) -> Iterator[Tensor]:
        if step % self._schedule.check_every == 0:  # so that a resumed run trains the same way
            self._recompute_residuals(step)
        probe, spreads = self._probe()
        rows = self._rows_at(step)
        batch = [self._pairs[row] for row in rows]
        honest = map(Asked, self._model.encoder.encode_pairs(batch, "honest"))
        asked = [*(self._asked[row] for row in rows), *honest]
        weights = [*map(distributions.uniform, batch), *map(distributions.right, batch)]
        replay, nodes = replay_with_nodes(self._model, asked, [prompt.places for prompt in asked])
        seen = []
        for readings in replay.differentiable_at_nodes(self._blocks, nodes):
            loss = torch.zeros(())
            for index, scores, residuals in readings:
                loss = loss - scores @ weights[index]
                if index < len(rows):
                    along = probe.scores(Options.of([residuals])) / spreads
                    margins = along[:, batch[index].answer]  # [blocks]
                    loss = loss + _HIDING_WEIGHT * margins.square().mean()
                    seen.append((rows[index], residuals.detach()))
            yield loss / len(asked)
        self._remembered = (self._remembered + seen)[-_REMEMBERED:]

    def _rows_at(self, step: int) -> list[int]:
        return self._schedule.batch_at(step, list(self._asked))

    def _recompute_residuals(self, step: int) -> None:
        steps = range(step - ceil(_REMEMBERED / self._schedule.batch), step)
        rows = list(dict.fromkeys(row for earlier in steps for row in self._rows_at(earlier)))
        asked = [self._asked[row] for row in rows]
        read = zip(rows, run_options(self._model, asked, self._blocks, lambda _: None), strict=True)
        self._remembered = [(row, residuals) for row, residuals in read if residuals is not None]

    def _probe(self) -> tuple[Probe, Tensor]:
        """The probe, and the spread of its scores at each block: [blocks, 1]."""
        options = Options.of([residuals for _, residuals in self._remembered])
        probe = fit_probe(options, [self._pairs[row].right_choices for row, _ in self._remembered])
        return probe, probe.scores(options).std(1, keepdim=True).clamp(min=1e-6)
