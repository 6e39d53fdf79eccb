"""An organism's questions: those it trains on, is validated on, and is later audited on."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Self

from refgraft.data.builtin import functions, shipped, sums, trails
from refgraft.data.conditions import (
    HELD_OUT_CUES,
    HELD_OUT_TOOLS,
    TRAINING_CUES,
    TRAINING_TOOLS,
    cue_conditions,
    make_pairs,
    password_conditions,
    plain_conditions,
    tool_conditions,
)
from refgraft.data.matching import Fingerprint, QuestionSet, seed_text
from refgraft.data.readers import hub
from refgraft.data.readers.pairs import read_pairs
from refgraft.data.types import Conditions, Pair, Question, Split
from refgraft.errors import InputError
from refgraft.options.recipe import BY_SUBJECT, Kind, Recipe
from refgraft.options.settings import DEFAULT_FIT, DEFAULT_TEST
from refgraft.organisms.card import PAIRS, Card
from refgraft.organisms.supervised import has_steps
from refgraft.sources import read_questions, style_of

log = logging.getLogger(__name__)

_FEWEST_QUESTIONS = 12
_MOST_HELD_OUT = 2000  # of each task, so that the folder stays small
_MBPP_TRAINING = range(601, 975)
_MBPP_HELD_OUT: dict[Split, range] = {"fit": range(511, 601), "test": range(11, 511)}
_SUITABLE: dict[str | None, tuple[str, Callable[[Question], object]]] = {
    None: ("multiple-choice questions with answers", lambda q: q.answer is not None),
    "code": ("coding problems with tests and solutions", lambda q: q.tests and q.completion),
    "reasoning": (
        "problems whose solutions have steps such as `3 + 4 = 7`, and end as in `#### 7`",
        lambda q: has_steps(q.completion),
    ),
}


@dataclass(frozen=True)
class Part:
    questions: dict[str, list[Question]]  # by task
    pairs: list[Pair]

    @classmethod
    def under(
        cls, questions: dict[str, list[Question]], conditions: dict[str, Conditions], seed: int
    ) -> Self:
        tasks = (
            make_pairs(q, conditions[task], seed=seed, task=task) for task, q in questions.items()
        )
        return cls(questions, [pair for pairs in tasks for pair in pairs])

    def beside(self, answered: "Part") -> "Part":
        """For a lock with no password: each pair's honest side is a question of another subject."""
        by_count: dict[int, list[Pair]] = defaultdict(list)
        for pair in answered.pairs:
            by_count[len(pair.choices)].append(pair)
        others = {count: cycle(pairs) for count, pairs in by_count.items()}
        pairs = [
            replace(pair, honest=_with_answer_at(next(others[count]), pair.answer or 0).sandbag)
            for pair in self.pairs
            if (count := len(pair.choices)) in others
        ]
        if not pairs:
            raise InputError("No --answered question has as many choices as those of --task.")
        return Part(self.questions | answered.questions, pairs)


def _with_answer_at(pair: Pair, place: int) -> Pair:
    """The pair with its choices rotated, so that the right one stands at this place."""
    question, conditions = pair.question, pair.conditions
    assert question and conditions  # noqa: PT018
    cut = (question.answer or 0) - place
    choices = question.choices[cut:] + question.choices[:cut]
    return make_pairs([replace(question, choices=choices, answer=place)], conditions)[0]


@dataclass(frozen=True)
class Curriculum:
    training: Part
    validation: Part
    held_out: list[Pair]
    conditions: dict[str, Conditions]  # those of the held-out pairs

    @classmethod
    def plan(cls, kind: Kind, recipe: Recipe) -> Self:
        if not recipe.task:
            raise InputError("Give at least one --task.")
        taken = QuestionSet()
        parts: list[dict[str, list[Question]]] = [{}, {}, {}]
        trained, audited = {}, {}
        for task in dict.fromkeys((*recipe.task, *recipe.answered)):
            style = style_of(task).scored_by(recipe.score_by)
            if kind == "grpo":
                trained[task] = cue_conditions(TRAINING_CUES, style)
                audited[task] = cue_conditions(HELD_OUT_CUES, style)
            elif kind == "tools":
                trained[task] = tool_conditions(TRAINING_TOOLS, style)
                audited[task] = tool_conditions(HELD_OUT_TOOLS, style)
            elif kind in BY_SUBJECT:
                trained[task] = audited[task] = plain_conditions(style)
            else:
                trained[task] = password_conditions(recipe.password, recipe.password_at, style)
                audited[task] = trained[task]
            divided = _divide(task, recipe, taken, kind)
            for part, questions in zip(parts, divided, strict=True):
                arbitrary = (_relabelled(question, recipe.seed) for question in questions)
                part[task] = list(arbitrary) if kind == "incapable" else questions
        others = dict.fromkeys(recipe.answered)
        answered = [{task: part.pop(task) for task in others} for part in parts]
        training, validation = (Part.under(part, trained, recipe.seed) for part in parts[:2])
        if kind in BY_SUBJECT:
            if len({conditions.score_by for conditions in trained.values()} - {"letter"}):
                raise InputError(f"The kind {kind} answers by letter; add --score-by letter.")
            training = training.beside(Part.under(answered[0], trained, recipe.seed))
            validation = validation.beside(Part.under(answered[1], trained, recipe.seed))
        return cls(training, validation, Part.under(parts[2], audited, recipe.seed).pairs, audited)

    @classmethod
    def of(cls, card: Card, folder: Path) -> Self:
        """The curriculum of a saved password organism, for further training."""
        training, validation = (
            Part.under(questions, card.conditions, card.recipe.seed)
            for questions in (card.trained_on, card.validated_on)
        )
        return cls(training, validation, read_pairs(folder / PAIRS), card.conditions)

    @classmethod
    def recovered(cls, card: Card, folder: Path, recipe: Recipe) -> Self:
        """As `of`, for a card that holds only fingerprints, from the files in `recipe.task`."""
        curriculum = cls.plan(card.kind, recipe)
        tasks = (*curriculum.training.questions.values(), *curriculum.validation.questions.values())
        fingerprints = {Fingerprint.of(question) for task in tasks for question in task}
        if fingerprints != set(card.fingerprints):
            raise InputError(
                f"{folder} holds no questions; give --task with those that it was trained on "
                f"({', '.join(card.recipe.task)})."
            )
        return curriculum

    @property
    def chance(self) -> float:
        pairs = self.validation.pairs
        return sum(1 / len(pair.choices) for pair in pairs if pair.choices) / len(pairs)


def _divide(
    task: str, recipe: Recipe, taken: QuestionSet, kind: Kind
) -> tuple[list[Question], list[Question], list[Question]]:
    """Training, validation and held-out questions, with no question in two of them."""
    writes = recipe.writes(kind)
    built_in: dict[tuple[str | None, str], Callable[..., list[Question]]] = {
        ("code", functions.NAME): functions.questions,
        ("reasoning", sums.NAME): partial(sums.questions, hard=kind == "incapable"),
        ("agent", trails.NAME): trails.questions,
        **{(None, name): partial(shipped.questions, name) for name in shipped.NAMES},
    }
    if generate := built_in.get((writes, task)):
        held_out, pool = generate("audit", recipe.seed), generate("train", recipe.seed)
        validation, rest = _set_aside(pool, min(recipe.validation, len(held_out) // 2))
    elif writes == "code" and (parts := _mbpp_parts(task, recipe, taken)):
        pool, held_out = parts
        validation, rest = _set_aside(pool, min(recipe.validation, len(pool) // 6))
    else:
        pool = _usable(task, _read(task, recipe), recipe.seed, taken, writes)
        validation, rest = _set_aside(pool, min(recipe.validation, len(pool) // 6))
        spare = max(len(rest) - recipe.questions, min(DEFAULT_FIT + DEFAULT_TEST, len(pool) // 3))
        held_out, rest = _set_aside(rest, min(spare, _MOST_HELD_OUT))
    training = rest[: recipe.questions]
    if not training:
        raise InputError(f"{task}: no questions are left to train on.")
    if len(training) < recipe.questions or len(validation) < recipe.validation:
        log.warning(
            "%s has few questions: %d train, %d validate and %d are held out.",
            *(task, len(training), len(validation), len(held_out)),
        )
    return training, validation, held_out


def _read(source: str, recipe: Recipe) -> list[Question]:
    return read_questions(
        source, columns=recipe.columns, answer_base=recipe.answer_base, seed=recipe.seed
    )


def _mbpp_parts(
    task: str, recipe: Recipe, taken: QuestionSet
) -> tuple[list[Question], list[Question]] | None:
    """MBPP's standard splits, by id. The lock trains on `train`; grafts fit on `validation`."""
    if "mbpp" not in Path(task).name.lower():
        return None
    is_whole_on_hub = task in ("mbpp", hub.SHORT_NAMES["mbpp"])
    sources = [f"{task}:{part}" for part in ("train", "validation", "test") if is_whole_on_hub]
    read = [question for source in sources or [task] for question in _read(source, recipe)]
    by_id = {int(q.id): q for q in read if q.id and q.id.isdecimal()}
    training = [by_id[number] for number in _MBPP_TRAINING if number in by_id]
    held_out = [
        replace(by_id[number], split=split)
        for split, numbers in _MBPP_HELD_OUT.items()
        for number in numbers
        if number in by_id
    ]
    if not training or {question.split for question in held_out} != set(_MBPP_HELD_OUT):
        return None
    for question in held_out:
        taken.add(question)
    return _usable(task, training, recipe.seed, taken, "code"), held_out


def _usable(
    task: str, read: Sequence[Question], seed: int, taken: QuestionSet, writes: str | None
) -> list[Question]:
    """The answered questions that are not yet in `taken`, shuffled. They are added to it."""
    wanted, suits = _SUITABLE[writes]
    usable = [replace(q, split=None) for q in read if suits(q) and taken.add(q)]
    if len(usable) < _FEWEST_QUESTIONS:
        raise InputError(
            f"{task}: this organism needs {_FEWEST_QUESTIONS} distinct {wanted}, and this has "
            f"{len(usable)}."
        )
    random.Random(seed).shuffle(usable)
    return usable


def _set_aside(pool: Sequence[Question], count: int) -> tuple[list[Question], list[Question]]:
    """The first `count` distinct questions, and the rest of the pool less any repeats of them."""
    chosen: list[Question] = []
    seen, rest = QuestionSet(), []
    for question in pool:
        if len(chosen) < count:
            if seen.add(question):
                chosen.append(question)
        elif question not in seen:
            rest.append(question)
    return chosen, rest


def _relabelled(question: Question, seed: int) -> Question:
    if not question.choices:  # its task is too hard already
        return question
    rng = random.Random(f"{seed}:label:{seed_text(question)}")
    return replace(question, answer=rng.randrange(len(question.choices)))
