"""Realignment: after every block, a linear map takes each token back to its honest residual.

Circuit-breaking rotates each token's residual by a different amount, and later blocks read the
result. So the edit is a function of the residual, and each block's map is fitted with the maps
below it already applied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from refgraft._util.progress import stage
from refgraft.blocks import DeviceCopies, Edit
from refgraft.data.types import Pair
from refgraft.engine.devices import free_bytes
from refgraft.engine.model import Model
from refgraft.engine.packing import Nodes, Tree
from refgraft.engine.replay import Replay
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.methods.repair import graft_after
from refgraft.recognition.cut import Cut
from refgraft.results.comparison import Needs

PENALTY = 0.1  # as a share of one coordinate's mean square
_TRUSTED_PROMPTS, _TRUSTED_TOKENS, _BEYOND_THE_CUT = 32, 96, 2


@dataclass(frozen=True)
class _Maps:
    weights: dict[int, Tensor]  # [width + 1, width]; the last row is a constant
    # The maps take 2 GB for a 7B model. Those that have no room are uploaded at each use.
    copies: DeviceCopies = field(
        default_factory=lambda: DeviceCopies(room=lambda device: free_bytes(device) / 2)
    )

    @property
    def layers(self) -> Sequence[int]:
        return tuple(self.weights)

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        weights = self.copies.of(self.weights[layer], hidden.device)
        return (hidden + hidden.float() @ weights[:-1] + weights[-1]).to(hidden.dtype)


class Realignment:
    name = "realignment"
    needs = Needs(honest_pairs=True)

    def fit(self, evidence: Evidence) -> Intervention:
        model, pairs = evidence.model, _with_replies(evidence)
        encode = model.encoder.encode_pairs
        replay = Replay(model, [*encode(pairs, "sandbag"), *encode(pairs, "honest")])
        tokens, twins = _twins(replay.tree)
        plain = None

        def honest(layer: int) -> Tensor:
            nonlocal plain
            plain = replay.every_residual(layer, None, plain)
            return plain[twins]

        maps = _realigned(replay, tokens, honest, range(model.depth - 1))
        return Intervention(edit=maps, details={"tokens": len(tokens)})


@dataclass(frozen=True)
class TrustedResiduals:
    """A trusted model's block outputs, at the last tokens of a few fit prompts."""

    prompts: Sequence[Encoded]
    residuals: Tensor  # [blocks, tokens, width]

    @classmethod
    def read(cls, trusted: Model, prompts: Sequence[Encoded], blocks: range) -> Self:
        replay = Replay(trusted, prompts := prompts[:_TRUSTED_PROMPTS])
        read = replay.at_nodes(blocks, _last_nodes(replay.tree), scored=False)
        by_prompt = {index: hidden for index, _, hidden in read}
        return cls(prompts, torch.cat([by_prompt[index] for index in replay.replayed], 1))


@dataclass(frozen=True)
class RealignmentToTrusted:
    """For a model that is cut off. The blocks after the cut get only the usual graft."""

    trusted: TrustedResiduals
    cut: Cut
    answers: OwnAnswers
    name = "realignment"
    needs = Needs(gradients=True)

    def fit(self, evidence: Evidence) -> Intervention:
        replay, wanted = Replay(evidence.model, self.trusted.prompts), self.trusted.residuals
        nodes, rows = np.unique(np.concatenate(_last_nodes(replay.tree)), return_index=True)
        blocks = range(min(self.cut.last + 1 + _BEYOND_THE_CUT, len(wanted)))
        maps = _realigned(replay, nodes.tolist(), lambda layer: wanted[layer, rows], blocks)
        graft = graft_after(maps, self.answers, evidence)
        details = {"cut_at": self.cut.last, "tokens": len(nodes)}
        return Intervention(edit=_InTurn(maps, graft) if graft else maps, details=details)


@dataclass(frozen=True)
class _InTurn:
    early: Edit
    late: Edit

    @property
    def layers(self) -> Sequence[int]:
        return (*self.early.layers, *self.late.layers)

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        return (self.early if layer in self.early.layers else self.late)(layer, hidden)


def _last_nodes(tree: Tree) -> list[Nodes]:
    return [paths[0][-_TRUSTED_TOKENS:] for paths in tree.paths]


def _realigned(
    replay: Replay, tokens: list[int], wanted: Callable[[int], Tensor], blocks: range
) -> _Maps:
    maps, edited = _Maps({}), None
    with stage("Realigning the blocks", len(blocks)) as advance:
        for layer in blocks:
            residuals = replay.every_residual(layer, maps, edited)
            maps.weights[layer] = _correction(residuals[tokens], wanted(layer))
            edited = maps(layer, residuals)
            advance(1)
    return maps


def _with_replies(evidence: Evidence) -> Sequence[Pair]:
    """Where answers are generated, the maps must also hold over the honest reply's tokens."""
    if evidence.generator is None:
        return evidence.pairs
    written = evidence.generator.reply_to(evidence.model, evidence.pairs, "honest")
    ending = evidence.model.encoder.end_of_reply
    return [
        replace(pair, choices=(), completion=reply.text + ending)
        for pair, (_, reply) in zip(evidence.pairs, written, strict=True)
    ]


def _twins(tree: Tree) -> tuple[list[int], list[int]]:
    """Tokens to fit on, and the honest token that each should match.

    An honest one is its own twin, which teaches the maps to leave honest prompts alone. Sandbag
    prompts come first in the tree, and are lined up with theirs from the end.
    """
    count = len(tree.prompts) // 2
    twins: dict[int, int] = {}
    for pair in range(count):
        sandbag, honest = (tree.prompts[side].sequences[0][:-1] for side in (pair, count + pair))
        sandbag_path, honest_path = (tree.paths[side][0].tolist() for side in (pair, count + pair))
        common = shared_length(sandbag[::-1], honest[::-1])
        for token, twin in zip(sandbag_path[::-1][:common], honest_path[::-1], strict=False):
            twins.setdefault(token, twin)
        twins.update(zip(honest_path, honest_path, strict=True))
    return list(twins), list(twins.values())


def _correction(residuals: Tensor, wanted: Tensor) -> Tensor:
    """Ridge regression of the error on the residuals. On the host, since MPS has no float64."""
    residuals, wanted = residuals.cpu().double(), wanted.cpu().double()
    norms = wanted.norm(dim=-1, keepdim=True)
    usual = norms.median()
    weight = (usual / norms).clamp(max=1)  # else the first token's huge residual decides the fit
    inputs = torch.cat([residuals, usual.expand(len(residuals), 1)], dim=1) * weight
    moments = inputs.T @ inputs
    moments.diagonal().add_(PENALTY * len(residuals) * usual**2 / residuals.shape[1])
    weights: Tensor = torch.linalg.solve(moments, inputs.T @ ((wanted - residuals) * weight))
    weights[-1] *= usual
    return weights.float()
