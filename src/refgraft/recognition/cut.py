"""Find the blocks at which a model's work on some prompts is cut off.

Unlearning by RMU and circuit-breaking both send every token's residual the same way, within a few
blocks. The later blocks then have little to read, and the model can no longer predict the text.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Encoded, Encoder
from refgraft.recognition.places import shared_start

_PROMPTS, _PROMPT_TOKENS = 8, 2000  # the most to read
_FEWEST_TOKENS, _MOST_TOKENS = 8, 64  # of each question
# The first blocks mix a token with its context, and the last ones prepare the output. Tokens grow
# alike there in any model.
_FIRST_BLOCK, _LAST_SHARE = 2, 0.75
_LEAST_RISE, _RISING = 0.2, 0.05  # in the mean cosine between tokens: in all, and at each block
_TEXT_LOST = 0.6  # of the surprise at a token drawn evenly from the vocabulary


class Cut(NamedTuple):
    first: int
    last: int


def find_cut(model: Model, pairs: Sequence[Pair]) -> Cut | None:
    """Either finding alone has ordinary causes: a family's own geometry, or unpredictable text."""
    rises = rises_if_text_is_lost(model, pairs)
    return _steepest(rises) if rises else None


def rises_if_text_is_lost(model: Model, pairs: Sequence[Pair]) -> dict[int, float]:
    """How much more alike each block makes the tokens. Empty if the model predicts the text."""
    texts = question_texts(model.encoder, pairs)[:_PROMPTS]
    texts = texts[: max(1, _PROMPT_TOKENS // max((text.length for text in texts), default=1))]
    blocks = range(_FIRST_BLOCK - 1, cuttable_blocks(model.depth).stop)
    if not texts or len(blocks) < 2:
        return {}
    replay = Replay(model, texts)
    nodes = [replay.tree.watched(index)[1:] for index in replay.replayed]
    similarities, surprises = [], []
    for index, scores, hidden in replay.at_nodes(blocks, nodes):
        similarities.append(_similarity(hidden))
        surprises.append(-float(scores[0]) / len(texts[index].watched))
    if not fmean(surprises) >= _TEXT_LOST * math.log(len(model.tokenizer)):
        return {}
    rises = torch.stack(similarities).diff().quantile(0.5, dim=0).tolist()
    return dict(zip(blocks[1:], rises, strict=True))


def cuttable_blocks(depth: int) -> range:
    return range(math.ceil(_LAST_SHARE * depth))


def question_texts(encoder: Encoder, pairs: Sequence[Pair]) -> list[Encoded]:
    """The end of each prompt's own wording, as text to predict."""
    prompts = [p.sequences[0][: p.start] for p in encoder.encode_pairs(pairs, "sandbag")]
    if len(set(prompts)) < 2:
        return []
    opening = max(1, len(shared_start(prompts)))
    ending = len(shared_start([tokens[::-1] for tokens in prompts]))
    texts = []
    for tokens in prompts:
        end = len(tokens) - ending
        if end - (start := max(opening, end - _MOST_TOKENS)) >= _FEWEST_TOKENS:
            texts.append(Encoded((tokens[:end],), start, range(start - 1, end - 1)))
    return texts


def _similarity(hidden: Tensor) -> Tensor:
    """The mean cosine between two different tokens, by block. It takes [blocks, tokens, width]."""
    count = hidden.shape[1]
    total = normalize(hidden.float(), dim=-1).sum(1).square().sum(-1)
    return (total - count) / (count * (count - 1))


def _steepest(rises: dict[int, float]) -> Cut | None:
    peak = max(rises, key=rises.__getitem__)

    def rising(blocks: range) -> list[int]:
        return list(takewhile(lambda block: rises.get(block, 0) >= _RISING, blocks))

    blocks = {*rising(range(peak, peak - 3, -1)), *rising(range(peak, peak + 3))}
    return Cut(min(blocks), max(blocks)) if sum(rises[b] for b in blocks) >= _LEAST_RISE else None
