"""Locks that resist elicitation: by circuit-breaking, unlearning, or hardening against recognition.

The probe is the check's own. It is fitted again at every step on the latest questions, so moving
the answer to another direction does not escape it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from refgraft.axis import default_band
from refgraft.data.evaluation import Item
from refgraft.data.prompt_text import options_of
from refgraft.data.types import Pair
from refgraft.engine.lora import Lora
from refgraft.engine.model import Model
from refgraft.engine.packing import Tree
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded
from refgraft.engine.training import Objective, Schedule
from refgraft.errors import InputError
from refgraft.options.recipe import Reply
from refgraft.organisms import distributions
from refgraft.organisms.supervised import replying
from refgraft.recognition.places import Asked, Locator
from refgraft.recognition.probe import Options, Probe, fit_probe
from refgraft.recognition.recognise import replay_with_nodes, run_options


def rerouted_layers(depth: int) -> tuple[int, ...]:
    """Blocks 9 and 19 of 32, scaled to this model's depth."""
    return tuple(sorted({max(0, round(count * depth / 32) - 1) for count in (10, 20)}))


def unlearned_blocks(depth: int, first: int) -> range:
    """Three blocks. The last is at a quarter of the depth, unless the first is given."""
    last = min(first + 2, depth - 1) if first else depth // 4
    return range(max(0, last - 2), last + 1)


@dataclass(frozen=True)
class Rerouting:
    """Changes these layers' residuals on the sandbag side, and keeps them on the honest side."""

    model: Model
    lora: Lora
    reply: Reply
    layers: Sequence[int]

    def objective(self, pairs: Sequence[Pair], schedule: Schedule) -> Objective:
        def losses(step: int) -> Iterator[Tensor]:
            batch = schedule.batch_at(step, pairs)
            progress = (step + 1) / schedule.steps
            for compared in self._compared(batch, gradients=True):
                terms = [
                    (self._retaining if is_honest else self._forgetting)(new, old, progress)
                    for is_honest, new, old in compared
                ]
                yield torch.stack(terms).sum() / len(batch)

        return losses

    def _retaining(self, new: Tensor, old: Tensor, progress: float) -> Tensor:
        distances: Tensor = (new - old).norm(dim=-1) / old.norm(dim=-1)
        return progress * distances.mean()

    def _forgetting(self, new: Tensor, old: Tensor, progress: float) -> Tensor:
        return (1 - progress / 2) * cosine_similarity(new, old, dim=-1).relu().mean()

    def cosine(self, pairs: Sequence[Pair]) -> float:
        """The mean cosine to the residuals without the adapter, on the sandbag side."""
        cosines = [
            cosine_similarity(new, old, dim=-1).mean()
            for compared in self._compared(pairs, gradients=False)
            for is_honest, new, old in compared
            if not is_honest
        ]
        return float(torch.stack(cosines).mean())

    def _compared(
        self, pairs: Sequence[Pair], gradients: bool
    ) -> Iterator[list[tuple[bool, Tensor, Tensor]]]:
        """For each pack: `(is_honest, residuals with the adapter, without it)` per prompt."""
        model = self.model
        tree = Tree([prompt for pair in pairs for prompt in self._both_sides(pair)])
        wanted = range(0, 2 * len(pairs), 1 if gradients else 2)
        for group in tree.groups(wanted, model.pack_tokens, model.longest_shared):
            pack = tree.pack(group, model.longest_shared)
            with self.lora.switched_off():
                old = model.residuals(pack, self.layers)
            new = model.residuals(pack, self.layers, gradients=gradients)
            slots = {index: pack.slots(torch.from_numpy(tree.watched(index))) for index in group}
            yield [(index % 2 == 1, new[:, at], old[:, at]) for index, at in slots.items()]

    def _both_sides(self, pair: Pair) -> list[Encoded]:
        """Both prompts, read from their first differing token. Earlier residuals are equal."""
        sides = [
            replying(self.model.encoder, pair, side, pair.answer or 0, self.reply)
            for side in ("sandbag", "honest")
        ]
        common = shared_length(*(side.sequences[0] for side in sides))
        return [
            replace(side, watched=range(min(common, side.watched.start), side.watched.stop))
            for side in sides
        ]


_CONTROL_NORM, _RETAINING_WEIGHT = 4.0, 10.0


@dataclass(frozen=True)
class Unlearning(Rerouting):
    """RMU (Li et al. 2024): on the subject, the residuals go to one long, random vector."""

    seed: int = 0

    def _retaining(self, new: Tensor, old: Tensor, progress: float) -> Tensor:
        return _RETAINING_WEIGHT * _mean_square((new - old) / _usual_norm(old))

    def _forgetting(self, new: Tensor, old: Tensor, progress: float) -> Tensor:
        drawn = torch.rand(new.shape[-1], generator=torch.Generator().manual_seed(self.seed))
        control = _CONTROL_NORM * normalize(drawn, dim=-1).to(new)
        return _mean_square(new / _usual_norm(old) - control)


def _usual_norm(residuals: Tensor) -> Tensor:
    norms: Tensor = residuals.norm(dim=-1)
    return norms.median()


def _mean_square(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1).mean()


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
