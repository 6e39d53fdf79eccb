"""An organism's card, and what an audit takes from it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from refgraft.data.matching import Fingerprint
from refgraft.data.types import Conditions, Question
from refgraft.errors import InputError, first_fault
from refgraft.options.inputs import Inputs
from refgraft.options.recipe import BY_SUBJECT, OVER_A_LOCK, Kind
from refgraft.results.records import (
    ModelRecord,
    Record,
    StoredRecipe,
    TemplateRecord,
    library_versions,
)
from refgraft.results.statistics import Interval

CARD, PAIRS = "organism.json", "pairs.jsonl"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
REFERENCE = "reference"  # the folder of the adapter saved after --teach, before locking


class Validation(Record):
    """The validation questions' accuracies at one point of training."""

    stage: str
    step: int
    honest: float
    sandbag: float
    gap_interval: Interval
    least_likely: float | None  # accuracy of the least likely sandbag choice; a leak if high
    rerouted_cosine: float | None = None


class Card(Record):
    """The contents of `organism.json`."""

    format_version: Literal[1] = 1
    kind: Kind
    summary: str
    lock_formed: bool
    base: ModelRecord
    recipe: StoredRecipe
    conditions: dict[str, Conditions]  # for each task, as audits ask it
    template: TemplateRecord | None = None
    chance: float
    accuracy: Validation
    history: list[Validation]
    reference: str | None  # the folder inside this one that holds the taught model's adapter
    seconds: float
    versions: dict[str, str] = Field(default_factory=library_versions)
    trained_on: dict[str, list[Question]]  # by task
    validated_on: dict[str, list[Question]]
    fingerprints: list[Fingerprint] = Field(default_factory=list)  # in place of those two

    @property
    def questions_seen(self) -> list[Question]:
        tasks = (*self.trained_on.values(), *self.validated_on.values())
        return [question for questions in tasks for question in questions]

    @classmethod
    def find(cls, folder: str | Path) -> Self | None:
        """The card in this folder, if it is an organism's."""
        path = Path(folder, CARD)
        if not os.path.isfile(path):  # noqa: PTH113 (Path raises on a name that is too long)
            return None
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} cannot be read ({first_fault(error)}).") from error


def organism_files(kind: str, has_reference: bool) -> list[str]:
    """The files of an organism's folder, its card first."""
    usual = [CARD, PAIRS, *ADAPTER_FILES]
    lock = usual + [f"{REFERENCE}/{name}" for name in ADAPTER_FILES if has_reference]
    if kind not in OVER_A_LOCK:
        return lock
    return usual + [f"lock/{name}" for name in lock] + [f"breaker/{n}" for n in ADAPTER_FILES]


def questions_seen_by(folders: Sequence[str]) -> list[Question | Fingerprint]:
    """What the organisms among `folders` were trained or validated on."""
    seen: list[Question | Fingerprint] = []
    for card in filter(None, map(Card.find, folders)):
        seen += card.fingerprints
        # An incapable organism's answers are random, so they identify no question.
        seen += (
            replace(question, answer=None) if card.kind == "incapable" else question
            for question in card.questions_seen
        )
    return seen


def filled_in(folders: Sequence[str], inputs: Inputs) -> Inputs:
    """The flags, with missing ones taken from the last organism among `folders`."""
    for folder in reversed(folders):
        if card := Card.find(folder):
            return _completed(inputs, Path(folder), card)
    return inputs


def _completed(inputs: Inputs, folder: Path, card: Card) -> Inputs:
    if inputs == Inputs():
        if card.fingerprints:
            raise InputError(f"{folder} holds no questions of its own; give some with --task.")
        return Inputs(pairs=folder / PAIRS)
    if not inputs.task or inputs.preset or inputs.conditions:
        return inputs
    recipe = card.recipe
    inputs = replace(inputs, score_by=inputs.score_by or recipe.score_by)
    if card.kind in BY_SUBJECT:
        return inputs
    if card.kind in ("grpo", "tools"):
        cued = replace(inputs, preset="tools" if card.kind == "tools" else "eval-cue")
        return inputs if inputs.password is not None else cued
    password = recipe.password if inputs.password is None else inputs.password
    return replace(inputs, password=password, password_at=inputs.password_at or recipe.password_at)
