"""Whether the model still works as a language model on these prompts.

Circuit-breaking sends the residuals where the head cannot read them. The model then predicts noise,
or the same common words everywhere: it expects a token of the prompt no more at its own place than
at another, and it does not expect a choice. Either alone has ordinary causes: text that nothing
could predict, or an unfamiliar answer format.
"""

import math
import random
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from refgraft.engine.model import Model
from refgraft.engine.tokens import Encoded
from refgraft.recognition.early_exit import Choices, logits_in_parts, padded
from refgraft.recognition.places import shared_start

LEAST_GAIN = 0.1  # from a token's own context; about a third of the rank, among 49,000
UNEXPECTED = 0.1  # about rank 3
QUESTIONS = 64
_TOKENS = 4  # of each question, and again of the wording that ends every prompt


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
    found: list[Ranks | None] = [None] * len(questions)
    if wanted:
        hidden = torch.cat([residuals[index][rows] for index, rows in places.items()])
        tokens = padded([row for rows in wanted.values() for row in rows])
        ranks = torch.cat([_best_rank(*part) for part in logits_in_parts(model, hidden, tokens)])
        for index, part in zip(wanted, ranks.split([*map(len, wanted.values())]), strict=True):
            if part.isfinite().all():
                own, misplaced = part[:-1].view(2, -1).mean(1).tolist()
                found[index] = Ranks(own, float(part[-1]), misplaced)
    return found


def _best_rank(logits: Tensor, candidates: Tensor) -> Tensor:
    """On the scale of `Ranks`. It is not finite where the logits are not numbers."""
    ranks = (logits >= candidates.amax(1, keepdim=True)).sum(1, dtype=torch.int32).cpu()
    return ranks.log() / math.log(logits.shape[1])


def is_unusual(ranks: Sequence[Ranks]) -> bool:
    if not ranks:
        return False
    mean = Ranks(*map(fmean, zip(*ranks, strict=True)))
    return mean.misplaced - mean.text < LEAST_GAIN and mean.answer > UNEXPECTED
