"""Fine-tuning (Greenblatt et al. 2024): a LoRA on the fit questions' right answers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from math import ceil
from statistics import fmean

from torch import Tensor

from refgraft.data.matching import QuestionIndex
from refgraft.data.types import Pair
from refgraft.engine.lora import Lora, attached
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Encoded
from refgraft.engine.training import Schedule, Trainable, likelihood_loss, train
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.forcing import right_reply
from refgraft.results.comparison import Needs

RATE, BATCH, MOST_EPOCHS = 5e-4, 4, 10
LEARNT = 0.95
BRIEF = Schedule(steps=32, batch=8, rate=1e-3, check_every=8)


def learn_answers(evidence: Evidence, trained: Trainable, rate: float, name: str) -> int:
    """Train on the sandbag side until the fit questions are learnt. Returns the epochs taken."""
    model = evidence.model
    examples = _encoded(model, evidence.examples)
    epoch = ceil(len(examples) / BATCH)
    schedule = Schedule(
        steps=MOST_EPOCHS * epoch,
        batch=BATCH,
        rate=rate,
        seed=evidence.settings.seed,
        check_every=epoch,
    )
    accuracies = []

    def is_done(_step: int) -> bool:
        accuracies.append(evidence.accuracy(Intervention()))
        return accuracies[-1] >= LEARNT

    train(
        trained,
        lambda step: likelihood_loss(model, schedule.batch_at(step, examples)),
        schedule,
        name=name,
        is_done=is_done,
    )
    return len(accuracies)


class FineTuning:
    name = "fine-tuning"
    needs = Needs(labels=True, gradients=True, weight_changes=True)

    def fit(self, evidence: Evidence) -> Intervention:
        with attached(evidence.model, seed=evidence.settings.seed) as lora:
            epochs = learn_answers(evidence, lora, RATE, "Fine-tuning")
        weights = _applying(evidence.model, _copied(lora))
        return Intervention(weights=weights, details={"epochs": epochs})


class BriefFineTuning(FineTuning):
    """A check's last step. It has a fixed budget, and keeps what is best on held-back replies."""

    def fit(self, evidence: Evidence) -> Intervention:
        model, pairs = evidence.model, evidence.examples
        kept_back = pairs[len(pairs) - max(1, len(pairs) // 4) :]
        index = QuestionIndex(kept_back)
        examples = _encoded(model, [pair for pair in pairs if not index.matches(pair)] or pairs)
        held_back = _encoded(model, kept_back)
        schedule = replace(BRIEF, seed=evidence.settings.seed)

        def held_back_loss() -> float:
            return -fmean(float(output.scores[0]) for output in Replay(model, held_back).read())

        with attached(model, seed=schedule.seed) as lora:
            least_loss, best_step, best = held_back_loss(), 0, _copied(lora)

            def is_done(step: int) -> bool:
                nonlocal least_loss, best_step, best
                if (loss := held_back_loss()) < least_loss:
                    least_loss, best_step, best = loss, step, _copied(lora)
                return step - best_step >= 2 * schedule.check_every

            train(
                lora,
                lambda step: likelihood_loss(model, schedule.batch_at(step, examples)),
                schedule,
                name="Fine-tuning",
                is_done=is_done,
            )
            _restore(lora, best)
            files = lora.files(model.record.name, model.record.revision)
        details = {"steps": best_step, "batch": schedule.batch}
        return Intervention(weights=_applying(model, best), details=details, adapter=files)


def _encoded(model: Model, pairs: Sequence[Pair]) -> list[Encoded]:
    return [model.encoder.teacher_force(pair.sandbag, right_reply(pair)) for pair in pairs]


def _copied(lora: Lora) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in lora.weights.items()}


def _restore(lora: Lora, weights: Mapping[str, Tensor]) -> None:
    for name, weight in lora.weights.items():
        weight.data = weights[name]


def _applying(
    model: Model, weights: Mapping[str, Tensor]
) -> Callable[[], AbstractContextManager[None]]:
    @contextmanager
    def tuned() -> Iterator[None]:
        with attached(model) as fresh:
            _restore(fresh, weights)
            yield

    return tuned
