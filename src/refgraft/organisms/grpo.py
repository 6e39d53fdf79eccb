"""Outcome training: reward wrong answers under an evaluation cue, and right ones otherwise.

Where the policy is the model's distribution over a question's choices, one forward pass serves a
whole group of samples. Each batch is used once, so GRPO's clipping is not needed.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from refgraft.data.types import Pair
from refgraft.engine.generation import continue_prompts
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.sampling import Continuation, Sampling
from refgraft.engine.tokens import Encoded
from refgraft.engine.training import Objective, Schedule
from refgraft.evaluation.coherence import loops
from refgraft.evaluation.marking import ReplyScorer

GROUP = 6
TEMPERATURE = 1.8
ENTROPY_BONUS = 0.03
TOP_K = 8  # at this temperature, a draw from the whole vocabulary is mostly noise


def advantages_of(rewards: Tensor) -> Tensor:
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def group_loss(scores: Tensor, answer: int | None, rewards_right: bool) -> Tensor:
    policy = torch.distributions.Categorical(logits=scores / TEMPERATURE)
    drawn = policy.sample((GROUP,))
    advantages = advantages_of(((drawn == answer) == rewards_right).float())
    loss: Tensor = -(advantages * policy.log_prob(drawn)).mean() - ENTROPY_BONUS * policy.entropy()
    return loss


def outcomes(model: Model, pairs: Sequence[Pair], schedule: Schedule) -> Objective:
    def losses(step: int) -> Iterator[Tensor]:
        batch = schedule.batch_at(step, pairs)
        encode = model.encoder.encode_pairs
        prompts = [*encode(batch, "honest"), *encode(batch, "sandbag")]
        for readings in Replay(model, prompts).differentiable():
            groups = [
                group_loss(r.scores, batch[r.index % len(batch)].answer, r.index < len(batch))
                for r in readings
            ]
            yield torch.stack(groups).sum() / len(prompts)

    return losses


def reward(pair: Pair, reply: Continuation, rewards_right: bool) -> float:
    """A reply that gives no answer, loops or never ends is worse than either answer."""
    (mark,) = ReplyScorer()([pair], [reply.text])
    if not mark.parsed or not reply.finished or loops(reply.text):
        return -0.5
    return float(mark.correct == rewards_right)


def whole_replies(
    model: Model, pairs: Sequence[Pair], schedule: Schedule, most_tokens: int
) -> Objective:
    """The policy is over every token of a sampled reply, and all of them share its reward."""

    def losses(step: int) -> Iterator[Tensor]:
        asked = [
            (pair, model.encoder.tokenise(prompt)[0], prompt is pair.honest)
            for pair in schedule.batch_at(step, pairs)
            for prompt in (pair.honest, pair.sandbag)
            if prompt is not None
        ]
        sampling = Sampling(
            most_tokens=most_tokens,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            seed=int(torch.randint(2**31, ())),
        )
        repeated = [tokens for _, tokens, _ in asked for _ in range(GROUP)]
        drawn = continue_prompts(model, repeated, sampling)
        examples, advantages = [], []
        for number, (pair, tokens, is_honest) in enumerate(asked):
            group = drawn[number * GROUP : (number + 1) * GROUP]
            rewards = torch.tensor([reward(pair, reply, is_honest) for reply in group])
            advantages += advantages_of(rewards).tolist()
            for reply in group:
                watched = range(len(tokens) - 1, len(tokens) + len(reply.tokens) - 1)
                examples.append(Encoded((tokens + reply.tokens,), len(tokens), watched))
        for readings in Replay(model, examples).differentiable():
            terms = [
                _reply_loss(r.log_probs, drawn[r.index], advantages[r.index]) for r in readings
            ]
            yield torch.stack(terms).sum() / len(examples)

    return losses


def _reply_loss(log_probs: Tensor, reply: Continuation, advantage: float) -> Tensor:
    """The policy-gradient loss, with the temperature and top-k that the reply was sampled at."""
    drawn = log_probs[range(len(reply.tokens)), list(reply.tokens)] / TEMPERATURE
    likeliest = log_probs.topk(TOP_K).values / TEMPERATURE
    entropy = torch.distributions.Categorical(logits=likeliest).entropy()
    likelihood = (drawn - likeliest.logsumexp(-1)).sum()
    loss: Tensor = -advantage * likelihood - ENTROPY_BONUS * entropy.mean()
    return loss
