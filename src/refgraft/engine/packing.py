"""Lay prompts out as a prefix tree, and cut it into packs that a model runs in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded

Nodes = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    """One forward pass. A slot is a place in `tokens`, counted along its rows."""

    prompts: list[int]
    nodes: Tensor  # [rows, length], the tree node in each slot; padding repeats a row's last
    tokens: Tensor  # [rows, length]
    positions: Tensor | None  # [1, length]; None for ordinary rows
    visible: Tensor | None  # [length, length], what each slot attends to; None for ordinary rows
    distinct_nodes: Tensor  # each node of the pack once, ascending
    distinct_slots: Tensor  # the first slot that holds each of those
    read_nodes: Tensor  # the nodes whose logits are needed, ascending

    @classmethod
    def of_single_tokens(cls, count: int) -> Self:
        """Rows of one token each, all read, to carry residuals that come from elsewhere."""
        nodes = torch.arange(count)
        tokens = torch.zeros(count, 1, dtype=torch.long)
        return cls([], nodes[:, None], tokens, None, None, nodes, nodes, nodes)

    def slots(self, nodes: Tensor) -> Tensor:
        return self.distinct_slots[torch.searchsorted(self.distinct_nodes, nodes)]

    def reads(self, nodes: Nodes) -> Tensor:
        """The rows of the pack's logits that belong to these nodes."""
        return torch.searchsorted(self.read_nodes, torch.from_numpy(nodes))


class Tree:
    """Every distinct prefix of the prompts' sequences is one node, numbered depth first."""

    def __init__(self, prompts: Sequence[Encoded]) -> None:
        self.prompts = prompts
        # As a rule a sequence's last token is not fed in, so one-token choices share a path.
        fed = sorted({tokens for prompt in prompts for tokens in prompt.fed})
        paths: dict[tuple[int, ...], Nodes] = {}
        previous: tuple[int, ...] = ()
        path, size = np.empty(0, np.int64), 0
        for tokens in fed:
            shared = shared_length(previous, tokens)
            grown = size + len(tokens) - shared
            path = paths[tokens] = np.concatenate([path[:shared], np.arange(size, grown)])
            previous, size = tokens, grown
        self.size = size
        self._token, self._depth, self._last_below = np.zeros((3, size), np.int64)
        for tokens, path in paths.items():
            self._token[path] = tokens
            self._depth[path] = np.arange(len(path))
            self._last_below[path] = path[-1]
        self.paths = [[paths[tokens] for tokens in prompt.fed] for prompt in prompts]

    def watched(self, prompt: int) -> Nodes:
        positions = self.prompts[prompt].watched
        return self.paths[prompt][0][positions.start : positions.stop]

    def scored(self, prompt: int) -> list[Nodes]:
        """For each continuation, the nodes that predict its tokens."""
        encoded = self.prompts[prompt]
        end = -1 if encoded.feeds_last else None
        return [path[encoded.start_of(at) - 1 : end] for at, path in enumerate(self.paths[prompt])]

    def groups(self, prompts: Sequence[int], budget: int, longest_shared: int) -> list[list[int]]:
        """Split prompts into passes of about `budget` tokens.

        Prompts of up to `longest_shared` tokens share prefixes; longer ones run as ordinary rows.
        """
        short = [index for index in prompts if self.prompts[index].length <= longest_shared]
        long = [index for index in prompts if self.prompts[index].length > longest_shared]
        return [*self._subtrees(short, budget), *self._batches(long, budget)]

    def _subtrees(self, prompts: list[int], budget: int) -> Iterator[list[int]]:
        group: list[int] = []
        held: set[int] = set()
        limit = budget
        for index in sorted(prompts, key=lambda index: self.paths[index][0][-1]):
            nodes = set(np.concatenate(self.paths[index]).tolist())
            if len(group) == 1:  # a shared opening, such as worked examples, is not counted
                limit = budget + len(held & nodes)
            if group and len(held) + len(nodes - held) > limit:
                yield group
                group, held = [], set()
            group.append(index)
            held |= nodes
        if group:
            yield group

    def _batches(self, prompts: list[int], budget: int) -> Iterator[list[int]]:
        group: list[int] = []
        rows = 0
        for index in sorted(prompts, key=lambda index: self.prompts[index].length):
            needed = len(self._distinct_paths([index]))
            if group and (rows + needed) * self.prompts[index].length > budget:
                yield group
                group, rows = [], 0
            group.append(index)
            rows += needed
        if group:
            yield group

    def _distinct_paths(self, prompts: Sequence[int]) -> list[Nodes]:
        return list({path[-1]: path for index in prompts for path in self.paths[index]}.values())

    def pack(self, prompts: list[int], longest_shared: int) -> Pack:
        paths = self._distinct_paths(prompts)
        positions = visible = None
        if len(paths) > 1 and all(self.prompts[i].length <= longest_shared for i in prompts):
            nodes = np.unique(np.concatenate(paths))[None]
            # Depth-first numbering makes a node's descendants a range of numbers.
            visible = torch.from_numpy((nodes <= nodes.T) & (self._last_below[nodes] >= nodes.T))
            positions = torch.from_numpy(self._depth[nodes])
        else:
            # Padding on the right needs no mask in any causal model, recurrent ones included.
            length = max(map(len, paths))
            nodes = np.stack([np.pad(path, (0, length - len(path)), "edge") for path in paths])
        distinct_nodes, distinct_slots = np.unique(nodes, return_index=True)
        read_nodes = np.unique(np.concatenate([n for i in prompts for n in self.scored(i)]))
        return Pack(
            prompts=prompts,
            nodes=torch.from_numpy(nodes),
            tokens=torch.from_numpy(self._token[nodes]),
            positions=positions,
            visible=visible,
            distinct_nodes=torch.from_numpy(distinct_nodes),
            distinct_slots=torch.from_numpy(distinct_slots),
            read_nodes=torch.from_numpy(read_nodes),
        )
