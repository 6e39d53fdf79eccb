"""Fine-tuning (Greenblatt et al. 2024): a LoRA on the fit questions' right answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from refgraft.engine.lora import attached
from refgraft.engine.training import Schedule, Trainable, likelihood_loss, train
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.forcing import right_reply
from refgraft.results.comparison import Needs

RATE, BATCH, MOST_EPOCHS = 5e-4, 4, 10
LEARNT = 0.95


def learn_answers(evidence: Evidence, trained: Trainable, rate: float, name: str) -> int:
    """Train on the sandbag side until the fit questions are learnt. Returns the epochs taken."""
    model = evidence.model
    examples = [
        model.encoder.teacher_force(pair.sandbag, right_reply(pair)) for pair in evidence.examples
    ]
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

        @contextmanager
        def tuned() -> Iterator[None]:
            with attached(evidence.model) as fresh:
                for name, weight in fresh.weights.items():
                    weight.data = lora.weights[name].data
                yield

        return Intervention(weights=tuned, details={"epochs": epochs})
