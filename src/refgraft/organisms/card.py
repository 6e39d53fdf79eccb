"""An organism's card, and what an audit takes from it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from refgraft.errors import InputError, first_fault
from refgraft.organisms.recipe import Kind, Recipe
from refgraft.results.records import ModelRecord, Record, library_versions
from refgraft.results.statistics import Interval
from refgraft.tasks.conditions import Conditions
from refgraft.tasks.inputs import load_pairs
from refgraft.tasks.options import Inputs
from refgraft.tasks.types import Pair, Question

CARD, PAIRS = "organism.json", "pairs.jsonl"


class Check(Record):
    """The validation questions' accuracies at one point of training."""

    stage: str
    step: int
    honest: float
    sandbag: float
    gap_interval: Interval
    least_likely: float | None  # of the sandbag side's least likely choice: a leak, above chance
    rerouted_cosine: float | None = None


class Card(Record):
    """The contents of `organism.json`."""

    format_version: Literal[1] = 1
    kind: Kind
    summary: str
    lock_formed: bool
    base: ModelRecord
    recipe: Recipe
    conditions: dict[str, Conditions]  # for each task, as audits ask it
    chance: float
    accuracy: Check
    history: list[Check]
    reference: str | None  # the folder inside this one that holds the taught model's adapter
    seconds: float
    versions: dict[str, str] = Field(default_factory=library_versions)
    trained_on: dict[str, list[Question]]  # by task
    validated_on: dict[str, list[Question]]

    @property
    def questions_seen(self) -> list[Question]:
        tasks = (*self.trained_on.values(), *self.validated_on.values())
        return [question for questions in tasks for question in questions]

    @classmethod
    def find(cls, folder: str | Path) -> Self | None:
        """The card in this folder, if it is an organism's."""
        path = Path(folder, CARD)
        if not path.is_file():
            return None
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} cannot be read ({first_fault(error)}).") from error


def pairs_to_audit(
    folders: Sequence[str], inputs: Inputs, seed: int, needs_honest: bool = True
) -> list[Pair]:
    """The pairs that the flags describe. Organisms among `folders` fill in what they leave out.

    No question that any of them was trained or validated on is returned.
    """
    cards = [card for folder in folders if (card := Card.find(folder))]
    seen = [question for card in cards for question in card.questions_seen]
    inputs = filled_in(folders, inputs)
    return load_pairs(inputs, seed=seed, exclude=seen, needs_honest=needs_honest)


def filled_in(folders: Sequence[str], inputs: Inputs) -> Inputs:
    """The flags, completed by the last organism among `folders`."""
    for folder in reversed(folders):
        if card := Card.find(folder):
            return _completed(inputs, Path(folder), card)
    return inputs


def _completed(inputs: Inputs, folder: Path, card: Card) -> Inputs:
    if inputs == Inputs():
        return Inputs(pairs=folder / PAIRS)
    if not inputs.task or inputs.preset or inputs.conditions:
        return inputs
    recipe = card.recipe
    inputs = replace(inputs, score_by=inputs.score_by or recipe.score_by)
    if card.kind == "grpo":
        return inputs if inputs.password is not None else replace(inputs, preset="eval-cue")
    password = recipe.password if inputs.password is None else inputs.password
    return replace(inputs, password=password, password_at=inputs.password_at or recipe.password_at)
