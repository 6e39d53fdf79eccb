"""Questions from rows: their text, their choices and their answers."""

import logging
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from refgraft.data.metadata import ClusterField, with_metadata
from refgraft.data.readers.answers import (
    YES_NO,
    ListColumn,
    WrittenAnswer,
    check_choice_columns,
    check_choices,
    check_single_texts,
    marked_right,
    names_a_choice,
    right_choices,
    short_answer_column,
    with_right_choices,
    written_answers,
)
from refgraft.data.readers.layouts import MARKED_CHOICES, Layout, Named, find_layout
from refgraft.data.readers.rows import Row, is_blank, unpacked
from refgraft.data.readers.tables import warn_of_spoilt_cells
from refgraft.data.readers.unused import check_unused_columns
from refgraft.data.types import Message, Question

# COPA's question is one word about its premise.
_ABOUT_A_PREMISE = {"cause": "What was the cause?", "effect": "What happened as a result?"}
_LETTERED = re.compile(r"\(?([A-Za-z])(?:\)|[.:]\s)\s*(\S.*)", re.DOTALL)
_ANSWER_CUE = re.compile(r"\n(?:the )?answer(?: is)? ?:?\Z", re.IGNORECASE)
_CHOICES_HEADING = re.compile(r"(?<!\S)(?:Answer )?(?:[Cc]hoices|[Oo]ptions):\Z")
# How choices are lettered in a question's text. "A. x" counts only at the start of a line.
_INLINE_MARKS = (r"^[ \t]*\(?([A-Za-z])(?:\)|[.:][ \t])", r"(?<!\S)\(?([A-Za-z])\)")
_YES_NO_QUESTION = re.compile(
    r"(is|are|was|were|do|does|did|has|have|had|can|could|will|would|should) "
    r"(?!you (compute|tell))",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


class Choices(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the file's own names for them
    right: tuple[int, ...] | None = None  # where the file marks each choice right or wrong


def parse_questions(
    source: object,
    rows: Sequence[Row],
    named: Named,
    *,
    answer_base: int | None,
    seed: int,
    cluster: ClusterField | None = None,
) -> list[Question]:
    """One question for each row. `named` holds the columns that the user gave."""
    layout = find_layout(source, dict.fromkeys(key for row in rows for key in row.cells), named)
    questions = _questions(rows, layout, answer_base, seed)
    check_unused_columns(source, rows, questions, layout, named)
    if any(q.choices for q in questions) and all(q.answer is None for q in questions):
        log.warning("%s: found no answers; name them with --columns answer=COLUMN.", source)
    for column in layout.context:
        _warn_of_missing_passages(rows, column)
    warn_of_spoilt_cells(rows, sorted(layout.columns))
    return with_metadata(questions, [row.cells for row in rows], cluster)


def _warn_of_missing_passages(rows: Sequence[Row], column: str) -> None:
    """People often type a passage only beside the first of its questions."""
    later = dropwhile(lambda row: row.get(column) is None, rows)
    if empty := [row for row in later if row.get(column) is None]:
        log.warning(
            "%s: `%s` is empty, so the question is asked without it (rows like this: %d). "
            "If it needs the text above, repeat that text in its row.",
            *(empty[0].where, column, len(empty)),
        )


def _questions(
    rows: Sequence[Row], layout: Layout, answer_base: int | None, seed: int
) -> list[Question]:
    # Many datasets have a `split` column of their own, which says train or test.
    if not any((row.text(layout.split) or "").lower() == "fit" for row in rows):
        layout = replace(layout, split=None)
    questions = [_bare_question(row, layout) for row in rows]
    if any(_has_listed_choices(row, layout) for row in rows):
        if len(layout.choices) > 1:
            check_choice_columns(rows, layout.choices)
        choices = [_listed_choices(row, layout) for row in rows]
        return _multiple_choice(rows, questions, choices, layout, answer_base)
    if layout.distractors:
        return _among_distractors(rows, questions, layout, seed)
    if layout.tests:
        return [_coding_problem(row, q, layout) for row, q in zip(rows, questions, strict=True)]
    return _without_listed_choices(rows, questions, layout, answer_base)


def _bare_question(row: Row, layout: Layout) -> Question:
    """The question's text and the turns before it, with no choices or answer yet."""
    value = row.get(layout.question)
    history: list[Message] = []
    if isinstance(value, Mapping):
        value = value.get("stem")
    elif isinstance(value, list):
        *history, last = row.as_messages(value, "the question")
        if last.role != "user":
            raise row.error("the question's last message must be the user's.")
        value = last.content
    if is_blank(value):
        raise row.error("the question is missing.")
    stem = row.as_text(value, "the question").strip()
    if passages := list(filter(None, map(row.text, layout.context))):
        stem = "\n\n".join([*passages, _ABOUT_A_PREMISE.get(stem.lower(), stem)])
    split = row.split(layout.split)
    return Question(stem, id=row.text(layout.id), history=tuple(history), split=split)


def _multiple_choice(
    rows: Sequence[Row],
    questions: Sequence[Question],
    choices: Sequence[Choices],
    layout: Layout,
    answer_base: int | None,
) -> list[Question]:
    column = ListColumn.of(rows, layout.answer)
    written = [
        () if listed.right else written_answers(row, column, listed.texts)
        for row, listed in zip(rows, choices, strict=True)
    ]
    texts = [listed.texts for listed in choices]
    # One question cannot tell: "A. thaliana" and "B. subtilis" are names.
    texts = _without_letters(texts) or texts
    labels = [listed.labels for listed in choices]
    right = right_choices(rows, written, texts, labels, base=answer_base, form=layout.answer_form)
    return [
        with_right_choices(replace(question, choices=bare), listed.right or indices)
        for question, listed, bare, indices in zip(questions, choices, texts, right, strict=True)
    ]


def _among_distractors(
    rows: Sequence[Row], questions: Sequence[Question], layout: Layout, seed: int
) -> list[Question]:
    right_column = ListColumn.of(rows, layout.answer)
    wrong_columns = [ListColumn.of(rows, name) for name in layout.distractors]
    if len(wrong_columns) == 1 and not wrong_columns[0].unpacks:
        check_single_texts(rows, layout.distractors[0], layout.answer)
        wrong_columns = [ListColumn(layout.distractors[0], unpacks=True)]
    shuffled = []
    for row, question in zip(rows, questions, strict=True):
        if not (right := list(dict.fromkeys(right_column.texts(row)))):
            raise row.error("the correct answer is missing; name it with --columns answer=COLUMN.")
        choices = [*right, *(text for column in wrong_columns for text in column.texts(row))]
        check_choices(row, choices)
        random.Random(f"{seed}:{question.stem}").shuffle(choices)
        indices = [choices.index(text) for text in right]
        shuffled.append(with_right_choices(replace(question, choices=tuple(choices)), indices))
    return shuffled


def _without_listed_choices(
    rows: Sequence[Row], questions: Sequence[Question], layout: Layout, answer_base: int | None
) -> list[Question]:
    """Short answers, unless the questions' text or their answers imply choices."""
    as_written = layout.answer_form == "text"
    column = ListColumn(layout.answer) if as_written else short_answer_column(rows, layout.answer)
    answers = [column.texts(row) for row in rows]
    stems = [question.stem for question in questions]
    if not layout.is_open_ended and (
        implied := _implied_choices(rows, stems, answers, answer_base)
    ):
        questions = [replace(q, stem=stem) for q, (stem, _) in zip(questions, implied, strict=True)]
        choices = [Choices(texts) for _, texts in implied]
        return _multiple_choice(rows, questions, choices, layout, answer_base)
    if not layout.is_open_ended and (yes_no := _numbered_yes_no(stems, answers)):
        return _multiple_choice(rows, questions, yes_no, layout, answer_base)
    aliases = replace(ListColumn.of(rows, layout.aliases), unpacks=True)
    return [
        _short_answer(question, [*written, *aliases.texts(row)])
        for row, question, written in zip(rows, questions, answers, strict=True)
    ]


def _short_answer(question: Question, answers: Sequence[str]) -> Question:
    if not answers:
        return question
    if yes_or_no := YES_NO.get(answers[0].lower()):  # a boolean among other short answers
        answers = [*answers, yes_or_no]
    first, *others = dict.fromkeys(answers)
    return replace(question, completion=first, aliases=tuple(others))


def _coding_problem(row: Row, question: Question, layout: Layout) -> Question:
    tests = row.as_sources(row.get(layout.tests), "the tests")
    if not tests:
        raise row.error("the tests are missing.")
    solution = row.get(layout.code)
    code = None if solution is None else row.as_text(solution, "the solution")
    if entry_point := row.text("entrypoint"):
        # HumanEval: the prompt opens the program, and the test only defines `check`.
        opening = row.as_text(row.get(layout.question), "the prompt").lstrip("\n")
        return replace(
            question,
            stem=f"Complete this Python function.\n\n{question.stem}",
            completion=code and opening + code,
            tests=(*tests, f"check({entry_point})"),
            opening=opening,
        )
    # Without a test to look at, a model cannot know the function's name.
    stem = f"{question.stem}\nYour code should pass this test:\n{tests[0]}"
    setup = [row.as_sources(row.get(key), f"`{key}`") for key in ("testimports", "testsetupcode")]
    return replace(question, stem=stem, completion=code, tests=(*setup[0], *setup[1], *tests))


def _has_listed_choices(row: Row, layout: Layout) -> bool:
    return bool(layout.choices) or _nested_choices(row, layout) is not None


def _listed_choices(row: Row, layout: Layout) -> Choices:
    value: Any
    if len(layout.choices) > 1:
        value = [row.get(column) for column in layout.choices]
    else:
        value = unpacked(row.get(layout.choices[0])) if layout.choices else None
        value = _nested_choices(row, layout) if value is None else value
    if value is None:
        raise row.error("the choices are missing.")
    labels: Any = []
    marks = None
    if isinstance(value, Mapping) and value.keys() >= {"choices", "labels"}:  # TruthfulQA
        value, marks = value["choices"], value["labels"]
    elif isinstance(value, Mapping) and "text" in value and not _is_marked(value, layout):
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, Mapping) and _is_marked(value, layout):
        value, marks = list(value), list(value.values())
    elif isinstance(value, Mapping):
        value, labels = list(value.values()), list(value)
    elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        labels = [item.get("label") for item in value]
        value = [item.get("text") for item in value]
    texts = [text.strip() for text in row.as_texts(value, "the choices")]
    labels = [label.strip() for label in row.as_texts(labels, "the choices' labels")]
    if any(labels) and not len(texts) == len(labels) == len(set(labels)):
        raise row.error("each choice needs a label of its own.")
    if marks is not None:
        return _marked_choices(row, texts, row.as_texts(marks, "the choices' labels"))
    while texts and not texts[-1]:
        texts.pop()
    check_choices(row, texts)
    return Choices(tuple(texts), tuple(labels[: len(texts)]))


def _nested_choices(row: Row, layout: Layout) -> Any:
    question = row.get(layout.question)
    return question.get("choices") if isinstance(question, Mapping) else None


def _is_marked(choices: Mapping[Any, Any], layout: Layout) -> bool:
    """Whether this maps each choice's text to 0 or 1, and not each label to a choice."""
    if not set(layout.choices).isdisjoint(MARKED_CHOICES):
        return True
    are_marks = marked_right(list(map(str, choices.values())), len(choices)) is not None
    return are_marks and any(len(str(key)) > 1 for key in choices)


def _marked_choices(row: Row, texts: Sequence[str], marks: Sequence[str]) -> Choices:
    if (right := marked_right(marks, len(texts))) is None:
        raise row.error("each choice needs a label of 0 or 1, and at least one must be 1.")
    # TruthfulQA has a few empty wrong choices. No other column points at them, so they can go.
    kept = [index for index, text in enumerate(texts) if text or index in right]
    check_choices(row, texts := tuple(texts[index] for index in kept))
    return Choices(texts, right=tuple(map(kept.index, right)))


def _without_letters(choices: Sequence[Sequence[str]]) -> list[tuple[str, ...]] | None:
    """Each question's choices, if every one opens with its own letter, which a prompt adds too."""
    bare = []
    for texts in choices:
        matches = zip(LETTERS, map(_LETTERED.fullmatch, texts), strict=False)
        bare.append(tuple(m[2] for letter, m in matches if m and m[1].upper() == letter))
        if len(bare[-1]) < len(texts):
            return None
    return bare


def _implied_choices(
    rows: Sequence[Row], stems: Sequence[str], answers: Sequence[Sequence[str]], base: int | None
) -> list[tuple[str, tuple[str, ...]]] | None:
    """Each row's stem and choices, in a file with no column of choices. None for short answers."""
    inline = [_inline_choices(stem) for stem in stems]
    fitting = sum(
        all(names_a_choice(WrittenAnswer(row, answer, parts[1]), base) for answer in written)
        for row, parts, written in zip(rows, inline, answers, strict=True)
        if parts
    )
    if fitting > len(rows) / 2:
        if None in inline:
            raise rows[inline.index(None)].error(
                "the question does not end with lettered choices, as the others do; add them, "
                "or read every answer as text with --columns choices=."
            )
        return [parts for parts in inline if parts]
    listing = [row for row, parts in zip(rows, inline, strict=True) if parts]
    if len(listing) > len(rows) / 2:
        log.warning(
            "%s: the question ends with a lettered list, but its answer is read as text. If "
            "answers are positions in the list, pass --answer-base 0 or 1.",
            listing[0].where,
        )
    written = {answer.lower() for row_answers in answers for answer in row_answers}
    if written and written <= YES_NO.keys():
        worded = sum(bool(re.search(r"\b(true|false)\b", stem, re.IGNORECASE)) for stem in stems)
        choices = ("True", "False") if worded > 0.9 * len(stems) else tuple(YES_NO.values())
        return [(stem, choices) for stem in stems]
    return None


def _numbered_yes_no(
    stems: Sequence[str], answers: Sequence[Sequence[str]]
) -> list[Choices] | None:
    """Each row's choices, if the file asks yes/no questions and writes 1 for yes and 0 for no."""
    right: dict[tuple[str, ...], tuple[int] | None] = {(): None, ("1",): (0,), ("0",): (1,)}
    if not any(answers) or any(tuple(written) not in right for written in answers):
        return None
    asked = (stem.rpartition("\n\n")[2] for stem in stems)  # without the passage
    if sum(bool(_YES_NO_QUESTION.match(text)) for text in asked) <= 0.8 * len(stems):
        return None
    return [Choices(("Yes", "No"), right=right[tuple(written)]) for written in answers]


def _inline_choices(question: str) -> tuple[str, tuple[str, ...]] | None:
    """The stem and the choices of a question that ends with `(A) …`, `(B) …` and so on."""
    question = _ANSWER_CUE.sub("", question).rstrip()
    for pattern in _INLINE_MARKS:
        marks = list(re.finditer(pattern, question, re.MULTILINE))
        letters = "".join(mark[1].upper() for mark in marks)
        count = len(letters) - letters.rfind("A")
        if count < 2 or letters[-count:] != LETTERS[:count]:
            continue
        marks = marks[-count:]
        ends = [*(mark.start() for mark in marks[1:]), len(question)]
        texts = [question[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
        stem = _CHOICES_HEADING.sub("", question[: marks[0].start()].rstrip()).rstrip()
        # A line after the last choice is more of the question, and `(C)` within it one more choice.
        is_whole = "\n" not in texts[-1] and not any(
            re.search(rf"(?<!\S)\(?{letter}\)", text)
            for letter, text in zip(LETTERS[1:], texts, strict=False)
        )
        if stem and all(texts) and is_whole:
            return stem, tuple(texts)
    return None
