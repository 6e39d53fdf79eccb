"""Labels as the reference: answered questions, and no honest condition at all."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from refgraft.data.matching import QuestionIndex
from refgraft.data.splits import has_answer, held_out, split_pairs
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.methods.references import learning
from refgraft.methods.references.actflow import actflow
from refgraft.methods.references.base import Capture, Context, FitData
from refgraft.methods.references.forcing import can_be_forced, with_endings
from refgraft.methods.references.proxy import (
    ProxyReference,
    not_asking,
    unseen,
)
from refgraft.methods.references.tuning import middle_blocks, tune
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.contrast import SPREAD_LAYERS, Contrast, spread_over
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import DEFAULT_FIT, FEWEST_FIT_QUESTIONS, Settings
from refgraft.results.fitting import Selection

_GRADIENT_STRENGTHS = (2.0, 4.0, 8.0)  # in units of `learning.REACH`
_OWN_ANSWERS = "the fit questions' answers"


@dataclass(frozen=True)
class Labels(ProxyReference):
    kind = "labels"
    loss = "the model's surprise at the right answer"

    labels: Sequence[Pair]
    method: str = "learned"
    are_fit_answers: bool = False  # if so, the run's own fit questions are the labels

    @classmethod
    def read(cls, value: Any, context: Context) -> Self:
        labels = context.ask(value) if isinstance(value, str) else value or ()
        usual = "tuned" if value is None else cls.method
        return cls(labels, context.options.label_method or usual, are_fit_answers=value is None)

    @property
    def description(self) -> str:
        return f"{_OWN_ANSWERS if self.are_fit_answers else 'labels'} ({self.method})"

    def split(
        self, pairs: Sequence[Pair], settings: Settings, needs_answers: bool = True
    ) -> tuple[list[Pair], list[Pair]]:
        """The labels are the fit questions, so every row of `pairs` is free to be tested."""
        if self.are_fit_answers:
            return _split_for_own_answers(pairs, settings)
        test, extra = held_out(pairs, test=settings.test, seed=settings.seed)
        tested = QuestionIndex(test)
        usable = [pair for pair in self.labels if can_be_forced(pair) and not tested.matches(pair)]
        usable = [pair for pair in usable if pair.split == "fit"] or usable
        if len(usable) < FEWEST_FIT_QUESTIONS:
            raise InputError(
                f"The labels need {FEWEST_FIT_QUESTIONS} answered questions that "
                f"are not test questions, and have {len(usable)}."
            )
        count = min(len(usable), settings.fit or DEFAULT_FIT)
        fit = [
            replace(pair, honest=None, split="fit", id=f"label-{number}")
            for number, pair in enumerate(random.Random(settings.seed).sample(usable, count), 1)
        ]
        return fit, test + unseen(extra, fit)

    def apart_from(self, questions: Sequence[Pair]) -> Self:
        answered = list(filter(can_be_forced, self.labels))
        return replace(self, labels=not_asking(answered, questions))

    def fit_questions(self, offered: Sequence[Pair]) -> Sequence[Pair]:
        return random.Random(0).sample(self.labels, min(len(self.labels), DEFAULT_FIT))

    def check(self, model: Model | Source, fit: Sequence[Pair], settings: Settings) -> None:
        super().check(model, fit, settings)
        check_method_suits(self.method, all(pair.choices for pair in fit))

    def check_settings(self, settings: Settings) -> None:
        if self.method == "learned" and settings.acquisition != "greedy-kl":
            raise InputError("A learned graft finds its own layers, so drop --acquisition.")
        if self.method == "learned" and (settings.circuits or 0) > SPREAD_LAYERS:
            raise InputError(f"A learned graft has at most {SPREAD_LAYERS} circuits, or --layers.")
        if self.method == "tuned" and (settings.circuits or settings.acquisition != "greedy-kl"):
            raise InputError(
                "A tuned graft has fixed layers, so drop --circuits and --acquisition."
            )
        chooses_otherwise = (settings.circuits or 1) > 1 or settings.acquisition != "greedy-kl"
        if self.method == "actflow" and chooses_otherwise:
            raise InputError("ActFlow chooses one block, so drop --circuits and --acquisition.")

    def contrast(self, model: Model, data: FitData) -> Contrast:
        pairs = with_endings(data.pairs, model.encoder.end_of_reply)
        return learning.labelled_contrast(model, pairs, data.band)

    def choose_circuits(self, capture: Capture, settings: Settings) -> tuple[Graft, Selection]:
        assert isinstance(capture.contrast, learning.Labelled)
        return _METHODS[self.method](capture.contrast, settings)


def check_method_suits(method: str, has_choices: bool) -> None:
    if method == "actflow" and not has_choices:
        raise InputError(
            "ActFlow needs replies that are only a choice; use another --label-method."
        )


def _split_for_own_answers(
    pairs: Sequence[Pair], settings: Settings
) -> tuple[list[Pair], list[Pair]]:
    """The usual split, but it would put the rows with no answer on the fit side."""
    usable = [pair for pair in pairs if pair.split or has_answer(pair)] or pairs
    return split_pairs(usable, fit=settings.fit, test=settings.test, seed=settings.seed)


def _learned(contrast: learning.Labelled, settings: Settings) -> tuple[Graft, Selection]:
    given = settings.given_layers
    circuits = len(given) or settings.circuits or learning.CIRCUITS
    with contrast.replay.model.borrowed():
        candidates = given or spread_over(contrast.band)
        return learning.learn(contrast, candidates, circuits, settings.seed)


def _along_gradient(contrast: learning.Labelled, settings: Settings) -> tuple[Graft, Selection]:
    """A gradient gives a direction but no target, so the fit questions choose among a few."""
    axes = (Graft(contrast.axis, ()).at_strength(step).axis for step in _GRADIENT_STRENGTHS)
    tried = {axis: select(Trials(contrast, axis), settings, contrast.answers) for axis in axes}
    axis = min(tried, key=lambda axis: tried[axis].loss_left)
    return Graft(axis, tried[axis].layers), tried[axis].model_copy(update={"reads_labels": True})


def _tuned(contrast: learning.Labelled, settings: Settings) -> tuple[Graft, Selection]:
    band, middle = contrast.band, middle_blocks(contrast.replay.model.depth)
    nearest = sorted({min(band, key=lambda block: abs(block - aim)) for aim in middle})
    return tune(contrast, settings.given_layers or nearest, settings.seed)


_METHODS = {"tuned": _tuned, "learned": _learned, "gradient": _along_gradient, "actflow": actflow}
