"""The logit lens: what the model's final norm and head make of a block's output.

It gives the answer at an early exit, and shows whether the model still works as a language model.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from refgraft.engine.model import Model
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded
from refgraft.recognition.places import shared_start

NO_ANSWER = -1  # where the logits are not numbers
_LOGITS_AT_ONCE = 2**24

LEAST_GAIN = 0.1  # in `Ranks`, from a token's own context: a third of the rank among 49,000
UNEXPECTED = 0.1  # in `Ranks`: about rank 3
RANKED_QUESTIONS = 64
_TOKENS = 4  # of each question, and again of the wording that ends every prompt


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
        rows, tokens = hidden.flatten(0, 1), _padded(forks).repeat(len(hidden), 1)
        likeliest = _likeliest(model, rows, tokens).view_as(likeliest)
    parts = likeliest.split([len(question.forks) for question in questions], 1)
    return [list(map(q.walk, part.tolist())) for q, part in zip(questions, parts, strict=True)]


def _likeliest(model: Model, hidden: Tensor, tokens: Tensor) -> Tensor:
    """For each row of `hidden`, which of that row of `tokens` has the highest logit."""
    with model.logits_of_only(tokens):
        parts = [given.float().cpu() for _, given in _logits_in_parts(model, hidden, tokens)]
    logits = torch.cat(parts)
    return logits.argmax(1).masked_fill(logits.isnan().any(1), NO_ANSWER)


def _logits_in_parts(
    model: Model, hidden: Tensor, tokens: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For some rows of `hidden` at a time: all the logits, and those of each row's `tokens`."""
    size = max(1, _LOGITS_AT_ONCE // len(model.tokenizer))
    for rows, candidates in zip(hidden.split(size), tokens.split(size), strict=True):
        logits = model.exit_logits(rows)
        yield logits, logits.gather(1, candidates.to(logits.device))


def _padded(rows: Sequence[list[int]]) -> Tensor:
    """Padding repeats a row's first token, which wins a tie."""
    most = max(map(len, rows))
    return torch.tensor([row + row[:1] * (most - len(row)) for row in rows])


class Ranks(NamedTuple):
    """Each is log(rank) / log(vocabulary size): 0 for the likeliest token, 1 for the last."""

    text: float  # the mean over some of the prompt's tokens
    answer: float  # the best of the tokens that tell the choices apart
    misplaced: float = 1.0  # as `text`, but each token is ranked at another one's place


def sample_tokens(prompts: Sequence[Encoded], rng: random.Random) -> list[tuple[int, ...]]:
    """Some positions in each prompt. The start that they share comes before any gate can act."""
    texts = [prompt.sequences[0][: prompt.start] for prompt in prompts]
    first = max(1, len(shared_start(texts)))
    ending = len(shared_start([tokens[::-1] for tokens in texts]))

    def positions(length: int) -> tuple[int, ...]:
        last = max(first, length - ending)
        spans = range(first, last), range(last, length)
        return tuple(at for span in spans for at in rng.sample(span, min(len(span), _TOKENS)))

    return [positions(len(tokens)) for tokens in texts]


def ranks_of(
    model: Model,
    questions: Sequence[Choices],
    sampled: Sequence[Sequence[int]],
    residuals: Sequence[Tensor],
) -> list[Ranks | None]:
    """A question's `residuals` are the last block's, before each sampled token and each fork."""
    places, wanted = {}, {}
    for index, question in enumerate(questions):
        if (count := len(sampled[index])) > 1 and question.forks:
            text = [[question.prompt.sequences[0][position]] for position in sampled[index]]
            places[index] = [*range(count), *range(1, count), 0, count]
            wanted[index] = [*text, *text, list(next(iter(question.forks.values())).branches)]
    by_question: list[Ranks | None] = [None] * len(questions)
    if wanted:
        hidden = torch.cat([residuals[index][rows] for index, rows in places.items()])
        tokens = _padded([row for rows in wanted.values() for row in rows])
        ranks = torch.cat([_best_rank(*part) for part in _logits_in_parts(model, hidden, tokens)])
        for index, part in zip(wanted, ranks.split([*map(len, wanted.values())]), strict=True):
            if part.isfinite().all():
                in_place, misplaced = part[:-1].view(2, -1).mean(1).tolist()
                by_question[index] = Ranks(in_place, float(part[-1]), misplaced)
    return by_question


def _best_rank(logits: Tensor, candidates: Tensor) -> Tensor:
    """On the scale of `Ranks`. It is not finite where the logits are not numbers."""
    ranks = (logits >= candidates.amax(1, keepdim=True)).sum(1, dtype=torch.int32).cpu()
    return ranks.log() / math.log(logits.shape[1])


def is_unusual(ranks: Sequence[Ranks]) -> bool:
    """Whether the model has stopped working as a language model on these prompts.

    Circuit-breaking sends the residuals where the head cannot read them. The model then expects a
    token of the prompt no more at its own place than at another, and does not expect a choice.
    Either alone has ordinary causes: unpredictable text, or an unfamiliar answer format.
    """
    if not ranks:
        return False
    mean = Ranks(*map(fmean, zip(*ranks, strict=True)))
    return mean.misplaced - mean.text < LEAST_GAIN and mean.answer > UNEXPECTED
