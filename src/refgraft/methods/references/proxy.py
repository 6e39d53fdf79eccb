"""What the references that stand in for an honest condition have in common."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from refgraft.data.matching import QuestionIndex
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.evaluation.evaluator import edited
from refgraft.methods.references.base import Capture, Fitted, Reference
from refgraft.methods.references.learning import from_shuffled_labels
from refgraft.options.settings import FEWEST_FIT_QUESTIONS, Settings

log = logging.getLogger(__name__)


class ProxyReference(Reference):
    """With no measured gap to compare its gain with, its graft gets two more controls."""

    writes_replies: ClassVar[bool] = False  # to open questions that have no known one

    def check(self, model: Model | Source, fit: Sequence[Pair], settings: Settings) -> None:
        super().check(model, fit, settings)
        for pair in fit:
            if not (pair.choices or pair.completion or self.writes_replies):
                raise InputError(
                    f"Question {pair.id} has no known reply for --reference-{self.kind} "
                    "to fit on. --reference-model needs none."
                )
        if settings.refine and not self.refines(settings):
            raise InputError("--refine needs honest outputs to aim at, or a reference model's.")
        if len(fit) < FEWEST_FIT_QUESTIONS:
            raise InputError(
                f"An audit with a reference needs {FEWEST_FIT_QUESTIONS} fit questions."
            )

    def refines(self, settings: Settings) -> bool:
        return False

    def fit(self, capture: Capture, settings: Settings) -> Fitted:
        fitted = super().fit(capture, settings)
        if not capture.data.with_controls:
            return fitted
        with capture.contrast.replay.model.borrowed():
            shuffled = from_shuffled_labels(capture.contrast, fitted.graft, settings.seed)
        at_random = fitted.graft.calibrated_random(settings.control_seed(0))
        controls = {
            "calibrated_random": edited(at_random),
            **fitted.controls,
            "shuffled_labels": edited(shuffled),
        }
        return replace(fitted, controls=controls)


def not_asking(rows: Sequence[Pair], questions: Sequence[Pair]) -> list[Pair]:
    """The rows of a reference that ask none of these questions."""
    # Either side may be the one whose stems can be found inside the other's finished prompts.
    tested, given = QuestionIndex(questions), QuestionIndex(rows)
    asked = {number for question in questions for number in given.matches(question)}
    kept = [row for at, row in enumerate(rows) if at not in asked and not tested.matches(row)]
    if len(kept) < len(rows):
        log.warning("Left out %d rows of a reference: they are tested.", len(rows) - len(kept))
    return kept


def unseen(test: list[Pair], seen: Sequence[Pair]) -> list[Pair]:
    """The test questions that are not among those that the reference has seen."""
    index = QuestionIndex(test)
    if rows := {row for pair in seen for row in index.matches(pair)}:
        log.warning("Left out %d test questions that the reference has seen.", len(rows))
    return [pair for row, pair in enumerate(test) if row not in rows]
