"""Outcome training: reward wrong answers under an evaluation cue, and right ones otherwise.

The policy is the model's distribution over a question's choices, so one forward pass serves a
whole group of samples. Each batch is used once, which leaves GRPO's clipping nothing to do.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.tasks.types import Pair
from refgraft.training import Objective, Schedule

GROUP = 6
TEMPERATURE = 1.8
ENTROPY_BONUS = 0.03


def group_loss(scores: Tensor, answer: int | None, rewards_right: bool) -> Tensor:
    policy = torch.distributions.Categorical(logits=scores / TEMPERATURE)
    drawn = policy.sample((GROUP,))
    rewards = ((drawn == answer) == rewards_right).float()
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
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
