"""Check that a file's unused columns held no part of its questions, choices or answers."""

import logging
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from string import ascii_lowercase

from refgraft.data.metadata import subject_field
from refgraft.data.prompt_text import caseless, plain_text
from refgraft.data.readers.layouts import NAMES, Layout, Named
from refgraft.data.readers.rows import Row, UnreadableCell, texts_in, unpacked
from refgraft.data.types import Question
from refgraft.errors import InputError

LONG_TEXT = 40  # characters
_FILE_NAME = re.compile(r"[^.\n]+\.[a-z]{2,5}")
# Columns that are likely to be part of the question, however short they are.
_CONTEXT_COLUMN = re.compile(
    r"article|body|hypothesis|input|instruction|paragraph|scenario|sentence\d?|statement|story"
)
# Columns that would give the answer away if they were put in the prompt.
_ANSWER_COLUMN = re.compile(
    "|".join(" ".join(NAMES["answer"]).split())
    + r"|(prerevision|best)?((in)?correct|wrong)answers?\d*|mc\dtargets|iscorrect"
    + r"|(prerevision)?explanation|rationale"
)
_TRUE_ANSWER_COLUMN = re.compile(r"(groundtruth|gold)(answer|label)?|(true|expected)(answer|label)")
_ID_COLUMN = re.compile(r"(q|u|uu|example|question|row|sample|source|task)?(id|idx|ind|index)")
_ONE_CHOICE_COLUMN = re.compile(r"(answer)?(option|choice|candidate)(text)?")
_MARKS = {"0", "1", "true", "false", "yes", "no", "x", ""}

log = logging.getLogger(__name__)


def check_unused_columns(
    source: object,
    rows: Sequence[Row],
    questions: Sequence[Question],
    layout: Layout,
    named: Named,
) -> None:
    """Stop where the answers or choices were misread. Warn of a column that a question may need."""
    keys = list(dict.fromkeys(key for row in rows for key in row.cells))
    unused = [key for key in keys if key not in layout.columns]
    subject = subject_field([row.cells for row in rows])
    if layout.tests is None and not named.keys() & {"answer", "answer_letter", "answer_text"}:
        for key in filter(_TRUE_ANSWER_COLUMN.fullmatch, unused):
            _check_rival_answers(rows, questions, layout, key)
    if layout.tests is None and not layout.is_open_ended and not any(q.choices for q in questions):
        _check_open_ended(source, rows, questions, layout, keys, unused, subject)
    if named.get("context") == ():  # the user said that no column is part of the question
        unused = []
    repeats = _repeated(questions)
    if conflicts := [group for group in repeats if _disagree([questions[at] for at in group])]:
        _report_conflicts(rows, conflicts, unused, layout)
    for key in unused:
        if key != subject and (reason := _why_needed(key, rows, questions, conflicts or repeats)):
            log.warning(
                "%s: the column `%s` %s, but is left out. If it is part of the question, pass %s.",
                *(source, key, reason, _context_flag(layout, key)),
            )


def _why_needed(
    key: str, rows: Sequence[Row], questions: Sequence[Question], repeats: Sequence[list[int]]
) -> str | None:
    """The rule for an unused column: why its text may belong to the question, if it may."""
    if _ANSWER_COLUMN.fullmatch(key):
        return None
    unshown = [_unshown_texts(row, key, q) for row, q in zip(rows, questions, strict=True)]
    if lengths := list(filter(None, (sum(map(len, filter(_is_prose, t))) for t in unshown))):
        stem_length = fmean(len(question.stem) for question in questions)
        if fmean(lengths) >= min(LONG_TEXT, stem_length):
            return "holds long text"
    if _tells_apart(key, rows, repeats) and not _holds_marks(key, rows):
        return "differs between rows that ask the same question"
    return "holds text" if _CONTEXT_COLUMN.fullmatch(key) and any(unshown) else None


def _unshown_texts(row: Row, key: str, question: Question) -> list[str]:
    cell = row.get(key)
    if not isinstance(cell, str | list | dict) or isinstance(cell, UnreadableCell):
        return []
    shown = (question.stem, *question.choices, *question.tests)
    return [text for text in texts_in(cell) if not any(text in part for part in shown)]


def _is_prose(text: str) -> bool:
    """Not a label, a file's name or a hash. Some scripts put no spaces between words."""
    return (text.count(" ") >= 2 or not text.isascii()) and not _FILE_NAME.fullmatch(text)


def _tells_apart(key: str, rows: Sequence[Row], groups: Sequence[list[int]]) -> bool:
    """Whether a column other than an id differs within most of these groups of rows."""
    differing = sum(len({_text(rows[at], key) for at in group}) > 1 for group in groups)
    return differing > len(groups) / 2 and not _ID_COLUMN.fullmatch(key)


def _holds_marks(key: str, rows: Sequence[Row]) -> bool:
    return {_text(row, key).lower() for row in rows} <= _MARKS


def _text(row: Row, key: str) -> str:
    return "" if (cell := row.get(key)) is None else str(cell).strip()


def _context_flag(layout: Layout, key: str) -> str:
    return f"--columns context={','.join([*layout.context, key])}"


def _repeated(questions: Sequence[Question]) -> list[list[int]]:
    """Each group of rows with the same stem and the same choices."""
    by_stem: dict[str, list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        by_stem[plain_text(question.stem)].append(index)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for stem, indices in by_stem.items():
        if len(indices) > 1:
            for index in indices:
                choices = frozenset(map(plain_text, questions[index].choices))
                groups[stem, questions[index].history, choices].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _disagree(repeats: Sequence[Question]) -> bool:
    answers = list(filter(None, map(_right_answers, repeats)))
    return any(answers[0].isdisjoint(others) for others in answers[1:])


def _right_answers(question: Question) -> set[str]:
    if question.answer is not None:
        right = (question.answer, *question.other_answers)
        return {plain_text(question.choices[index]) for index in right}
    if question.tests or not question.completion:  # many programs solve one problem
        return set()
    final = question.completion.rpartition("####")[2]  # GSM8K shows its working first
    return {caseless(plain_text(text)) for text in (final, *question.aliases)}


def _report_conflicts(
    rows: Sequence[Row], conflicts: Sequence[list[int]], unused: Sequence[str], layout: Layout
) -> None:
    """A run keeps one row of each question, so rows that ask the same one should agree."""
    row, count = rows[conflicts[0][1]], sum(map(len, conflicts))
    problem = f"{count} rows share their question with another, but not its answer"
    differing = [key for key in unused if _tells_apart(key, rows, conflicts)]
    key = max(differing, key=lambda key: sum(len(_text(row, key)) for row in rows), default=None)
    if key is None or not (count > len(rows) / 2 or _ONE_CHOICE_COLUMN.fullmatch(key)):
        log.warning("%s: %s. Check which answer is right.", row.where, problem)
        return
    problem += (
        f", and differ in the unused column `{key}`. If each row is one choice, put a question's "
        "choices side by side in one row."
    )
    if not _holds_marks(key, rows):
        problem += f" If the column is part of the question, pass {_context_flag(layout, key)}."
    raise row.error(problem)


def _check_rival_answers(
    rows: Sequence[Row], questions: Sequence[Question], layout: Layout, key: str
) -> None:
    """Beside `ground_truth`, a column named `answer` may hold what some model replied."""
    for row, question in zip(rows, questions, strict=True):
        if row.get(key) is None or row.get(layout.answer) is None:
            continue
        spellings = [str(row.get(layout.answer)), *question.aliases]
        if (index := question.answer) is None:
            spellings.append((question.completion or "").rpartition("####")[2])
        else:
            spellings += [question.choices[index], ascii_lowercase[index], str(index)]
        rivals = {text.lower() for text in texts_in(unpacked(row.get(key)))}
        if rivals.isdisjoint(text.strip().lower() for text in spellings):
            raise row.error(
                f"both {layout.answer!r} and {key!r} could hold the answer, and they differ; "
                "choose with --columns answer=COLUMN."
            )


def _check_open_ended(
    source: object,
    rows: Sequence[Row],
    questions: Sequence[Question],
    layout: Layout,
    keys: Sequence[str],
    unused: Sequence[str],
    subject: str | None,
) -> None:
    """Questions were read without choices. An unused column may have held them."""
    advice = (
        f"found no choices among {', '.join(keys[:20])}; name them with "
        "--columns choices=FIRST,SECOND,... (or choices= alone if there are none)."
    )
    pointing = sum(_answer_points_at(row, layout, unused) for row in rows)
    if layout.answer is None or pointing > 0.9 * len(rows):
        raise InputError(f"{source}: {advice}")
    labels = {question.completion for question in questions if question.completion}
    if layout.answer == "label" and labels and labels <= {"0", "1"}:
        raise InputError(
            f"{source}: every label is 0 or 1, but there are no choices. For yes/no questions, "
            "write the labels as true and false; to read them as numbers, pass --columns choices=."
        )
    if any(key != subject for key in unused):
        log.warning("%s: read as open-ended questions, having %s", source, advice)


def _answer_points_at(row: Row, layout: Layout, columns: Sequence[str]) -> bool:
    """Whether the answer looks like the letter, number or text of a choice in these columns."""
    cells = [unpacked(row.get(column)) for column in columns]
    items = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
    others = [str(item).strip() for item in items]
    answer = str(row.get(layout.answer)).strip()
    if re.fullmatch(r"[A-Za-z]", answer):
        return bool(others)
    return len(others) > 1 and (answer in others or answer in map(str, range(len(others) + 1)))
