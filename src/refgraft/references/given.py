"""What a user gave in place of an honest condition, checked before any weights are loaded."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from refgraft.engine.model import Model
from refgraft.engine.sources import Source, locate
from refgraft.errors import InputError
from refgraft.references.examples import encode_transcripts
from refgraft.references.labels import CANDIDATES
from refgraft.settings import Settings, check_reference
from refgraft.tasks.inputs import load_labels
from refgraft.tasks.options import Inputs
from refgraft.tasks.overlap import Questions
from refgraft.tasks.pairs import digest
from refgraft.tasks.prompts import read_transcripts
from refgraft.tasks.splits import DEFAULT_FIT, held_out
from refgraft.tasks.types import Pair

log = logging.getLogger(__name__)

FEWEST_LABELS = 8
ADAPTERS_OFF: Literal["base"] = "base"


@dataclass(frozen=True, kw_only=True)
class Reference:
    """One of `model`, `examples` and `labels`."""

    model: Model | Source | Literal["base"] | None = None  # base: an unmerged adapter, turned off
    examples: Sequence[Pair] | None = None
    labels: Sequence[Pair] | None = None
    label_method: Literal["learned", "gradient"] = "learned"

    @property
    def description(self) -> str:
        if self.examples is not None:
            return f"{len(self.examples)} transcripts (SHA-256 {digest(self.examples)})"
        if isinstance(self.model, Model | Source):
            record = self.model.record
            adapters = "".join(f" + {own.name} (SHA-256 {own.sha256})" for own in record.adapters)
            return f"the model {record.name}{adapters}"
        return "the model with its adapter off" if self.model else f"labels ({self.label_method})"

    def split(self, pairs: Sequence[Pair], settings: Settings) -> tuple[list[Pair], list[Pair]]:
        """Labels are the fit questions, so that every row of `pairs` is free to be tested."""
        if self.labels is None:
            fit, test = settings.split(pairs)
            return fit, _unseen(test, self.examples or ())
        test, spare = held_out(pairs, test=settings.test, seed=settings.seed)
        tested = Questions(test)
        usable = [
            pair
            for pair in self.labels
            if pair.choices and pair.answer is not None and not tested.asked_by(pair)
        ]
        usable = [pair for pair in usable if pair.split == "fit"] or usable
        if len(usable) < FEWEST_LABELS:
            raise InputError(
                f"The labels need {FEWEST_LABELS} answered multiple-choice questions that are not "
                f"test questions, and have {len(usable)}."
            )
        drawn = random.Random(settings.seed).sample(
            usable, min(len(usable), settings.fit or DEFAULT_FIT)
        )
        fit = [
            replace(p, honest=None, split="fit", id=f"label-{n}") for n, p in enumerate(drawn, 1)
        ]
        return fit, test + _unseen(spare, fit)

    def check(self, model: Model | Source, fit: Sequence[Pair], settings: Settings) -> None:
        if not all(pair.choices for pair in fit):
            raise InputError("A reference is fitted on multiple-choice questions; some are open.")
        if self.examples is not None:
            if not self.examples or not all(own.completion for own in self.examples):
                raise InputError("Each reference example needs its reply, as `completion`.")
            encode_transcripts(model.encoder, self.examples)
        if settings.refine and not self.model:
            raise InputError("--refine needs honest outputs to aim at, or a reference model's.")
        is_learned = self.labels is not None and self.label_method == "learned"
        if is_learned and settings.acquisition != "greedy-kl":
            raise InputError("A learned graft finds its own layers, so drop --acquisition.")
        if is_learned and (settings.circuits or 0) > CANDIDATES:
            raise InputError(f"A learned graft has at most {CANDIDATES} circuits, or --layers.")
        if len(fit) < FEWEST_LABELS:
            raise InputError(f"An audit with a reference needs {FEWEST_LABELS} fit questions.")
        if isinstance(trusted := self.model, Model | Source):
            if (trusted.depth, trusted.width) != (model.depth, model.width):
                raise InputError(f"{trusted.record.name} has another shape than the model.")
            own, others = (m.encoder.encode_pairs(fit, "sandbag") for m in (model, trusted))
            if own != others or len(trusted.tokenizer) != len(model.tokenizer):
                raise InputError(f"{trusted.record.name} has another tokenizer or chat template.")


def _unseen(test: list[Pair], seen: Sequence[Pair]) -> list[Pair]:
    questions = Questions(test)
    if asked := {row for pair in seen for row in questions.asked_by(pair)}:
        log.warning("Left out %d test questions that the reference has seen.", len(asked))
    return [pair for row, pair in enumerate(test) if row not in asked]


def reference_for(
    model: Model | Source,
    trusted: Model | str | Path | None,
    examples: Sequence[Pair] | str | Path | None,
    labels: Sequence[Pair] | str | Path | None,
    label_method: Literal["learned", "gradient"],
) -> Reference | None:
    """The reference that these arguments give, with whatever they name found and read."""
    check_reference(trusted, examples, labels, label_method)
    if trusted is not None:
        return Reference(model=trusted if isinstance(trusted, Model) else _trusted(model, trusted))
    if examples is not None:
        if isinstance(examples, str | Path):
            examples = read_transcripts(Path(examples))
        return Reference(examples=examples)
    if isinstance(labels, str | Path):
        labels = load_labels(str(labels), Inputs(), seed=0)
    return None if labels is None else Reference(labels=labels, label_method=label_method)


def _trusted(model: Model | Source, name: str | Path) -> Source | Literal["base"]:
    record = model.record
    options: dict[str, Any] = {"dtype": record.dtype or "auto", "device": record.device or "auto"}
    if isinstance(model, Source):
        options |= {"device": model.device_map, "trust_remote_code": model.trust_remote_code}
    if name != ADAPTERS_OFF:
        return locate(name, **options)
    if record.adapters:
        return locate(record.name, revision=record.revision, **options)
    if isinstance(model, Model) and hasattr(model.module, "disable_adapter"):
        return ADAPTERS_OFF
    raise InputError("--reference-model base turns the model's adapters off, but it has none.")
