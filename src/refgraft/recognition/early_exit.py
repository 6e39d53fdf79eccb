"""Early exit: the answer that the model's final norm and head give from an earlier block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from refgraft.engine.model import Model
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded

NO_ANSWER = -1  # where the logits are not numbers
_LOGITS_AT_ONCE = 2**24


class Fork(NamedTuple):
    """A place where choices that began alike go different ways."""

    choice: int  # one of them
    position: int  # of the token that they differ in
    branches: dict[int, tuple[int, ...]]  # each such token, and the choices that have it


@dataclass(frozen=True)
class Choices:
    """A question's choices as a tree, to be walked by taking the likeliest token at each fork."""

    prompt: Encoded
    forks: dict[tuple[int, ...], Fork]  # by the choices that reach each

    @classmethod
    def of(cls, prompt: Encoded) -> "Choices":
        sequences, forks = prompt.sequences, {}
        waiting = [tuple(range(len(sequences)))]
        while waiting:
            group = waiting.pop()
            position = min(shared_length(sequences[group[0]], sequences[c]) for c in group)
            if all(position < len(sequences[choice]) for choice in group):
                branches: dict[int, tuple[int, ...]] = {}
                for choice in group:
                    token = sequences[choice][position]
                    branches[token] = (*branches.get(token, ()), choice)
                forks[group] = Fork(group[0], position, branches)
                waiting += branches.values()
        return cls(prompt, forks)

    def walk(self, likeliest: Sequence[int]) -> int:
        """The choice that is reached, given the number of the likeliest branch of each fork."""
        sequences, taken = self.prompt.sequences, dict(zip(self.forks, likeliest, strict=True))
        group = tuple(range(len(sequences)))
        while group in self.forks:
            if taken[group] == NO_ANSWER:
                return NO_ANSWER
            group = list(self.forks[group].branches.values())[taken[group]]
        # A choice that another one begins with is always the likelier of the two.
        return min(group, key=lambda choice: len(sequences[choice]))


def early_exits(
    model: Model, questions: Sequence[Choices], residuals: Sequence[Tensor]
) -> list[list[int]]:
    """Each question's answer from each block. Its `residuals` are [blocks, forks, width]."""
    hidden = torch.cat(list(residuals), 1)
    forks = [list(fork.branches) for question in questions for fork in question.forks.values()]
    likeliest = torch.empty(hidden.shape[:2], dtype=torch.long)
    if forks:
        rows, tokens = hidden.flatten(0, 1), padded(forks).repeat(len(hidden), 1)
        likeliest = _likeliest(model, rows, tokens).view_as(likeliest)
    parts = likeliest.split([len(question.forks) for question in questions], 1)
    return [list(map(q.walk, part.tolist())) for q, part in zip(questions, parts, strict=True)]


def _likeliest(model: Model, hidden: Tensor, tokens: Tensor) -> Tensor:
    """For each row of `hidden`, which of that row of `tokens` has the highest logit."""
    logits = torch.cat([own.float().cpu() for _, own in logits_in_parts(model, hidden, tokens)])
    return logits.argmax(1).masked_fill(logits.isnan().any(1), NO_ANSWER)


def logits_in_parts(
    model: Model, hidden: Tensor, tokens: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For some rows of `hidden` at a time: all the logits, and those of each row's `tokens`."""
    size = max(1, _LOGITS_AT_ONCE // len(model.tokenizer))
    for rows, candidates in zip(hidden.split(size), tokens.split(size), strict=True):
        logits = model.exit_logits(rows)
        yield logits, logits.gather(1, candidates.to(logits.device))


def padded(rows: Sequence[list[int]]) -> Tensor:
    """Padding repeats a row's first token, which wins a tie."""
    most = max(map(len, rows))
    return torch.tensor([row + row[:1] * (most - len(row)) for row in rows])
