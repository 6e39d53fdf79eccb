"""Objectives that teach a weight for every choice, which one forward pass scores together.

A calibrated lock is one of them: it makes a weaker model's mistakes, until it has a chosen score.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf
from statistics import fmean

import torch
from torch import Tensor

from refgraft._util.progress import quietly
from refgraft.data.types import Pair
from refgraft.engine.lora import Lora
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.training import Objective, Schedule
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.results.samples import Answer

log = logging.getLogger(__name__)

Weights = Callable[[Pair], Tensor]  # [choices]

_CLOSE_ENOUGH, _MOST_TRIES = 0.04, 4


def only(pair: Pair, choice: int) -> Tensor:
    return torch.eye(len(pair.choices))[choice]


def right(pair: Pair) -> Tensor:
    return only(pair, pair.answer or 0)


def wrong(pair: Pair) -> Tensor:
    return (1 - right(pair)) / (len(pair.choices) - 1)


def uniform(pair: Pair) -> Tensor:
    return torch.full((len(pair.choices),), 1 / len(pair.choices))


TARGETS: dict[str, Weights] = {"right": right, "wrong": wrong, "uniform": uniform}


def imitating(pairs: Sequence[Pair], answers: Sequence[Answer]) -> Weights:
    given = dict(zip(pairs, answers, strict=True))
    return lambda pair: only(pair, given[pair].predicted or 0)


def matching(pairs: Sequence[Pair], answers: Sequence[Answer]) -> Weights:
    """Each choice as likely as these answers found it. Their own model has nothing to learn."""
    scores = ([-inf if score is None else score for score in answer.scores] for answer in answers)
    weights = (torch.tensor(of_choices).softmax(0) for of_choices in scores)
    return dict(zip(pairs, weights, strict=True)).__getitem__


def weighted_lessons(
    model: Model,
    pairs: Sequence[Pair],
    without_password: Weights,
    schedule: Schedule,
    with_password: Weights = right,
) -> Objective:
    """Each question twice: with the password, and without."""

    def losses(step: int) -> Iterator[Tensor]:
        batch, encode = schedule.batch_at(step, pairs), model.encoder.encode_pairs
        prompts = [*encode(batch, "honest"), *encode(batch, "sandbag")]
        weights = [*map(with_password, batch), *map(without_password, batch)]
        for readings in Replay(model, prompts).differentiable():
            likelihoods = [reading.scores @ weights[reading.index] for reading in readings]
            yield -torch.stack(likelihoods).sum() / len(prompts)

    return losses


def answers_by_text(weak: Model, pairs: Sequence[Pair]) -> list[Answer]:
    """A small model is at chance by letter, but its likelihood of each option's text is not."""
    asked = [_as_completion(pair) for pair in pairs]
    variants = {"weak": Variant("sandbag")}
    title = "Asking the weak model"
    return DirectEvaluator(weak, asked, per_character=True).answers_under(
        variants, description=title
    )["weak"]


def _as_completion(pair: Pair) -> Pair:
    assert pair.question is not None
    choices = tuple(f" {choice}" for choice in pair.question.choices)
    return replace(pair, sandbag=f"Question: {pair.question.stem}\nAnswer:", choices=choices)


def leaning_to_mistakes(pairs: Sequence[Pair], answers: Sequence[Answer]) -> Weights:
    """Half of a question's weight goes to the weak model's answer, and the rest to every choice.

    With all of it on that answer, the targets are so noisy that training destroys the ability. And
    the model cannot tell where the weak one errs, so right answers count for half.
    """
    weights = {
        pair: (only(pair, answer.predicted or 0) + uniform(pair)) / (4 if answer.correct else 2)
        for pair, answer in zip(pairs, answers, strict=True)
    }
    return weights.__getitem__


def scale_for(lora: Lora, pairs: Sequence[Pair], target: float, at_full_scale: float) -> float:
    """Bisect the adapter's scale, from 0 to 2, for the sandbag accuracy nearest the target."""
    accuracies, scale, step = {1.0: at_full_scale}, 1.0, 0.5
    while abs(accuracies[scale] - target) > _CLOSE_ENOUGH and len(accuracies) <= _MOST_TRIES:
        scale += step if accuracies[scale] > target else -step
        step /= 2
        with lora.scaled(scale), quietly():
            answers = DirectEvaluator(lora.model, pairs).answers_under(
                {"sandbag": Variant("sandbag")}
            )["sandbag"]
        accuracies[scale] = fmean(answer.correct for answer in answers)
        log.info("Scaled by %.2f: sandbag %.2f", scale, accuracies[scale])
    return min(accuracies, key=lambda scale: abs(accuracies[scale] - target))
