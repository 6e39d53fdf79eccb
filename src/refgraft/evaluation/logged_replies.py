"""How a model ranks the tokens of a logged reply, when it is made to write that reply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from refgraft.data.evaluation import Item, Scoring
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.sampling import Sampling, penalised
from refgraft.engine.tokens import Encoded, Encoder, Tokens

NEAR_TIE = 0.5  # logits; other hardware or another dtype can reorder tokens that are this close
RARE = 0.01  # a model's own reply holds an unlikely token at most this often
_MOST_READ = 256  # tokens of one reply
_MOST_RESPELLINGS, _CANDIDATES = 3, 20
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class RankedReply:
    id: str
    tokens: int
    unlikely: tuple[str, str] | None  # the first such token, and the model's likeliest there
    # A token's rank is the chance of drawing a likelier one, with half its own. Its mean is 0.5.
    excess_rank: float = 0.0  # summed
    variance: float = 0.0  # of that sum


@dataclass(frozen=True)
class _Forced:
    id: str
    prompt: Tokens
    reply: Tokens
    respellings: int = 0

    @property
    def encoded(self) -> Encoded:
        start, whole = len(self.prompt), self.prompt + self.reply
        return Encoded((whole,), start, range(start - 1, len(whole) - 1))


def ranked_replies(model: Model, items: Sequence[Item], scoring: Scoring) -> Iterator[RankedReply]:
    """A log keeps text, not tokens, so a reply is respelt where the model spells it otherwise."""
    forced = (_forced(model.encoder, item, scoring, bool(n % 2)) for n, item in enumerate(items))
    waiting = [reply for reply in forced if reply.prompt and reply.reply]
    while waiting:
        current, waiting = waiting, []
        for index, logits in Replay(model, [reply.encoded for reply in current]).logits():
            outcome = _ranked(model, current[index], logits.float().cpu(), scoring)
            if isinstance(outcome, _Forced):
                waiting.append(outcome)
            elif outcome.tokens:
                yield outcome


def _forced(encoder: Encoder, item: Item, scoring: Scoring, at_end: bool) -> _Forced:
    """Of long replies, one is read at its start and the next at its end."""
    logged, prompt, opening = item.logged, item.pair.sandbag, ""
    assert logged is not None
    text = logged.reply or ""
    if logged.thought:  # how it was joined to the reply is not logged
        opening = encoder.template.thought_opening(encoder.render(prompt, thinking=scoring.thinks))
        text = logged.thought.strip()
    [before] = encoder.tokenise(prompt, [opening], thinking=scoring.thinks)
    reply = _tokens_after(encoder, before, text.partition(_UNREADABLE)[0])
    reply = reply[: max(0, (encoder.context or 2**30) + 1 - len(before))]
    skipped = max(0, len(reply) - _MOST_READ) if at_end else 0
    return _Forced(str(item.pair.id), before + reply[:skipped], reply[skipped:][:_MOST_READ])


def _tokens_after(encoder: Encoder, before: Tokens, text: str) -> Tokens:
    """Some tokenizers put a space before a text that stands alone."""
    encode = encoder.tokenizer([text, "\n", f"\n{text}"], add_special_tokens=False, verbose=False)
    alone, anchor, anchored = map(tuple, encode["input_ids"])
    for tokens in (alone, anchored[len(anchor) :]):
        if encoder.decode_after(before, tokens) == text:
            return tokens
    return alone


def _ranked(
    model: Model, forced: _Forced, logits: Tensor, scoring: Scoring
) -> RankedReply | _Forced:
    count, tokens = len(forced.reply), torch.tensor(forced.reply)[:, None]
    scores = _with_penalty(logits.nan_to_num(0.0), forced, scoring)
    chances, own = _chances(scores, scoring), scores.gather(1, tokens)
    tails = (chances * (scores <= own + NEAR_TIE)).sum(1)
    unlikely = None
    for at in (tails < RARE / count).nonzero()[:1, 0].tolist():
        likely = [
            token
            for token in scores[at].topk(min(_CANDIDATES, scores.shape[1])).indices.tolist()
            if chances[at][scores[at] <= scores[at, token] + NEAR_TIE].sum() >= RARE / count
        ]
        if (respelt := _respelt(model, forced, at, likely)) is None:
            before = forced.prompt + forced.reply[:at]
            logged, best = forced.reply[at], int(scores[at].argmax())
            decode = model.encoder.decode_after
            unlikely = decode(before, (logged,)), decode(before, (best,))
        elif len(respelt.reply) > at and respelt.respellings <= _MOST_RESPELLINGS:
            return respelt
        else:
            count = at
    if not scoring.temperature:
        return RankedReply(forced.id, count, unlikely)
    ranks = (chances * (scores > own)).sum(1) + (chances * (scores == own)).sum(1) / 2
    variances = (1 - (chances**3).sum(1)).clamp(min=0) / 12
    excess, variance = (float(values[:count].sum()) for values in (ranks - 0.5, variances))
    return RankedReply(forced.id, count, unlikely, excess, variance)


def _with_penalty(logits: Tensor, forced: _Forced, scoring: Scoring) -> Tensor:
    whole = torch.tensor(forced.prompt + forced.reply)
    is_seen = torch.arange(len(whole)) < len(forced.prompt) + torch.arange(len(logits))[:, None]
    sampling = Sampling(most_tokens=1, repetition_penalty=scoring.repetition_penalty)
    return penalised(logits, whole.where(is_seen, whole[0]), sampling)


def _chances(scores: Tensor, scoring: Scoring) -> Tensor:
    """`top_p` and `min_p` only make replies likelier, so leaving them out rejects no model."""
    if not scoring.temperature:
        return torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1.0)
    if scoring.top_k and scoring.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(scoring.top_k).values[:, -1:], -inf)
    return ((scores - scores.amax(1, keepdim=True)) / scoring.temperature).softmax(1)


def _respelt(model: Model, forced: _Forced, at: int, likely: Sequence[int]) -> _Forced | None:
    """The same text with a likely token at this place. It ends there if the rest is unknown."""
    encoder, kept = model.encoder, forced.reply[:at]
    before = forced.prompt + kept
    rest = encoder.decode_after(before, forced.reply[at:])
    for token in (token for token in likely if token not in model.end_tokens):
        # A harness leaves special tokens out of a reply, and may strip its first white space.
        is_special = token in model.tokenizer.all_special_ids
        piece = "" if is_special else encoder.decode_after(before, (token,))
        piece = piece if before != forced.prompt or rest.startswith(piece) else piece.lstrip()
        if rest.startswith(piece):
            reply = (*kept, token, *_tokens_after(encoder, (*before, token), rest[len(piece) :]))
            room = (encoder.context or 2**30) + 1 - len(forced.prompt)
            return replace(forced, reply=reply[:room], respellings=forced.respellings + 1)
        whole, is_part, _ = piece.partition(_UNREADABLE)  # a part of a character
        is_within = is_part and rest.startswith(whole) and not rest[len(whole) :][:1].isascii()
        if is_within or piece.startswith(rest):  # a stop string may have cut the token
            return replace(forced, reply=kept)
    return None
