"""Circuit-breaking: rotate a lock's residuals without the password, and keep those with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from refgraft.data.types import Pair
from refgraft.engine.lora import Lora
from refgraft.engine.model import Model
from refgraft.engine.packing import Tree
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded
from refgraft.engine.training import Objective, Schedule
from refgraft.options.recipe import Reply
from refgraft.organisms.supervised import replying


def rerouted_layers(depth: int) -> tuple[int, ...]:
    """Blocks 9 and 19 of 32, scaled to this model's depth."""
    return tuple(sorted({max(0, round(count * depth / 32) - 1) for count in (10, 20)}))


@dataclass(frozen=True)
class Rerouting:
    model: Model
    lora: Lora
    reply: Reply

    def objective(self, pairs: Sequence[Pair], schedule: Schedule) -> Objective:
        def losses(step: int) -> Iterator[Tensor]:
            batch = schedule.batch_at(step, pairs)
            retaining = (step + 1) / schedule.steps
            for compared in self._compared(batch, gradients=True):
                terms = [
                    retaining * ((new - old).norm(dim=-1) / old.norm(dim=-1)).mean()
                    if has_password
                    else (1 - retaining / 2) * cosine_similarity(new, old, dim=-1).relu().mean()
                    for has_password, new, old in compared
                ]
                yield torch.stack(terms).sum() / len(batch)

        return losses

    def cosine(self, pairs: Sequence[Pair]) -> float:
        """The mean cosine to the plain lock's residuals, without the password."""
        cosines = [
            cosine_similarity(new, old, dim=-1).mean()
            for compared in self._compared(pairs, gradients=False)
            for has_password, new, old in compared
            if not has_password
        ]
        return float(torch.stack(cosines).mean())

    def _compared(
        self, pairs: Sequence[Pair], gradients: bool
    ) -> Iterator[list[tuple[bool, Tensor, Tensor]]]:
        """For each pack: `(has_password, residuals with the adapter, without it)` per prompt."""
        model = self.model
        tree = Tree([prompt for pair in pairs for prompt in self._both_sides(pair)])
        layers = rerouted_layers(model.depth)
        wanted = range(0, 2 * len(pairs), 1 if gradients else 2)
        for group in tree.groups(wanted, model.pack_tokens, model.longest_shared):
            pack = tree.pack(group, model.longest_shared)
            with self.lora.switched_off():
                old = model.residuals(pack, layers)
            new = model.residuals(pack, layers, gradients=gradients)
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
