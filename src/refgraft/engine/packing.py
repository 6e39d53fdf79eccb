"""Lay prompts out as a prefix tree, and cut it into packs that a model runs in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded

Nodes = NDArray[np.int64]

# Past these lengths a mask costs more than sharing saves: among prompts, and among one's choices.
_SHARED_BY_PROMPTS, _SHARED_BY_CHOICES = 4096, 16384
_REPLY_MARK = 2**40  # added to a token, so that no reply side shares a node with a question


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
    # Nodes that are attended to but not run. They come first among the columns of `visible`.
    earlier: Tensor | None = None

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
        marked = [_marked(prompt) for prompt in prompts]
        fed = sorted({tokens for sequences in marked for tokens in sequences})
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
        self._is_reply_side = self._token > _REPLY_MARK // 2
        self._token[self._is_reply_side] -= _REPLY_MARK
        self.paths = [[paths[tokens] for tokens in sequences] for sequences in marked]

    def on_reply_side(self, nodes: Tensor) -> Tensor:
        return torch.from_numpy(self._is_reply_side[nodes.numpy()])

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
        short, forked, long = [], [], []
        for index in prompts:
            if self.prompts[index].length <= min(longest_shared, _SHARED_BY_PROMPTS):
                short.append(index)
            elif self._is_one_tree([index], longest_shared):
                forked.append([index])
            else:
                long.append(index)
        return [*self._subtrees(short, budget), *forked, *self._batches(long, budget)]

    def groups_of_reply_sides(
        self, prompts: Sequence[int], budget: int, attended: int
    ) -> list[list[int]]:
        """Split prompts into passes that run about `budget` tokens, and attend to `attended`."""
        if not prompts:
            return []
        nodes = np.concatenate(self._distinct_paths(prompts))
        share = self._is_reply_side[np.unique(nodes)].mean()
        return list(self._subtrees(list(prompts), min(attended, int(budget / share))))

    def _is_one_tree(self, prompts: Sequence[int], longest_shared: int) -> bool:
        most = min(longest_shared, _SHARED_BY_PROMPTS if prompts[1:] else _SHARED_BY_CHOICES)
        is_short = all(self.prompts[index].length <= most for index in prompts)
        return is_short and len(self._distinct_paths(prompts)) > 1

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
        if self._is_one_tree(prompts, longest_shared):
            nodes = np.unique(np.concatenate(paths))
            return self._pack(prompts, nodes[None], self._visible(nodes, nodes))
        # Padding on the right needs no mask in any causal model, recurrent ones included.
        length = max(map(len, paths))
        rows = [np.pad(path, (0, length - len(path)), "edge") for path in paths]
        return self._pack(prompts, np.stack(rows), None)

    def reply_sides(self, prompts: list[int]) -> Pack:
        """A pass over these nodes alone. The keys and values of the others must be at hand."""
        every = np.unique(np.concatenate(self._distinct_paths(prompts)))
        nodes, earlier = every[self._is_reply_side[every]], every[~self._is_reply_side[every]]
        visible = self._visible(nodes, np.concatenate([earlier, nodes]))
        return replace(self._pack(prompts, nodes[None], visible), earlier=torch.from_numpy(earlier))

    def _visible(self, queries: Nodes, keys: Nodes) -> Tensor:
        """Depth-first numbering makes a node's descendants a range of numbers."""
        below = queries[:, None]
        return torch.from_numpy((keys <= below) & (below <= self._last_below[keys]))

    def _pack(self, prompts: list[int], nodes: Nodes, visible: Tensor | None) -> Pack:
        distinct_nodes, distinct_slots = np.unique(nodes, return_index=True)
        read_nodes = np.unique(np.concatenate([n for i in prompts for n in self.scored(i)]))
        return Pack(
            prompts=prompts,
            nodes=torch.from_numpy(nodes),
            tokens=torch.from_numpy(self._token[nodes]),
            positions=None if visible is None else torch.from_numpy(self._depth[nodes]),
            visible=visible,
            distinct_nodes=torch.from_numpy(distinct_nodes),
            distinct_slots=torch.from_numpy(distinct_slots),
            read_nodes=torch.from_numpy(read_nodes),
        )


def _marked(prompt: Encoded) -> list[tuple[int, ...]]:
    starts = map(prompt.reply_side_of, range(len(prompt.sequences)))
    return [
        (*tokens[:start], *(token + _REPLY_MARK for token in tokens[start:]))
        for tokens, start in zip(prompt.fed, starts, strict=True)
    ]
