"""What a column of answers means: letters, numbers from 0 or 1, texts, or lists of these.

One row often cannot tell (is `2` the choice "2", the second or the third?), so a reading counts
only if it fits every row, and readings that fit but disagree are an error.
"""

import logging
import re
import reprlib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from string import ascii_uppercase as LETTERS
from typing import Literal, NamedTuple, Self, TypeVar

from refgraft.data.readers.rows import Row, unpacked
from refgraft.data.types import Pair, Question
from refgraft.errors import InputError

NUMBER = re.compile(r"(\d{1,9})(?:\.0*)?")
LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
YES_NO = {"true": "Yes", "false": "No"}
_MARKS = {"0": False, "1": True, "false": False, "true": True}

AnswerForm = Literal["letter", "text"]
Answered = TypeVar("Answered", Question, Pair)

SEPARATORS = ";|\n"
_PLURAL = re.compile(r"(answers|distractors|aliases|choices|options)$")
_WRITE_A_LIST = 'write each cell as a list such as ["x", "y"]'
# A separator inside brackets or $...$ belongs to its item, as in P(A|B).
_ENCLOSED = re.compile(r"[(\[{][^()\[\]{}\n]*[)\]}]|(?<!\w)\$[^$\n]*[^$\s|;]\$(?!\d)")
_DEEPEST_BRACKETS = 4
# What stands outside the bars of an absolute value: nothing, or half of a sum.
_BEFORE_A_BAR = re.compile(r"|.*([*/=<>≤≥^\\]| [+-]|\\left)", re.DOTALL)
_AFTER_A_BAR = re.compile(r"|([+*/=<>≤≥^]|- ).*", re.DOTALL)
_BAR_AFTER_LAST_WORD = re.compile(r"(?<=[^\W\d]{3})\|$")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListColumn:
    """A column whose cells may each hold several texts."""

    name: str | None
    separator: str | None = None
    unpacks: bool = False  # whether text such as `["x", "y"]` is a list, or itself an answer

    @classmethod
    def of(cls, rows: Sequence[Row], name: str | None) -> Self:
        """Only a plural name, such as `Incorrect Answers`, says that text is to be split."""
        if name is None or not _PLURAL.search(name):
            return cls(name)
        texts = _plain_texts(rows, name)
        counts = {
            mark: sum(len(_split(text, mark)) > 1 for _, text in texts) for mark in SEPARATORS
        }
        if any(counts.values()):
            separator = max(counts, key=counts.__getitem__)
            for row, text in texts:
                if separator == "|" and _has_bars_of_a_formula(text):
                    raise row.error(
                        f"`{name}` holds {reprlib.repr(text)}, where | could be mathematics or "
                        f"separate answers; put semicolons between answers, or {_WRITE_A_LIST}."
                    )
            return cls(name, separator, unpacks=True)
        for row, text in texts:
            if "," in text:
                raise row.error(
                    f"`{name}` holds {reprlib.repr(text)}, which could be one answer or several; "
                    f"put semicolons between answers, or {_WRITE_A_LIST}."
                )
        return cls(name, unpacks=True)

    def texts(self, row: Row) -> tuple[str, ...]:
        """The cell's texts in order, trimmed and without blanks."""
        value, what = row.get(self.name), f"`{self.name}`"
        if self.unpacks and (isinstance(unpacked(value), list) or _spells_texts(value)):
            value = unpacked(value)
        if isinstance(value, Mapping) and value.keys() >= {"value", "aliases"}:  # TriviaQA
            value = [value["value"], *row.as_texts(value["aliases"], what)]
        elif isinstance(value, Mapping) and "text" in value:  # SQuAD
            value = value["text"]
        if value is None:
            return ()
        if isinstance(value, list):
            items: Sequence[str] = row.as_texts(value, what)
        else:
            text = row.as_text(value, what)
            items = _split(text, self.separator) if self.separator else [text]
        return tuple(filter(None, map(str.strip, items)))


def short_answer_column(rows: Sequence[Row], name: str | None) -> ListColumn:
    """A table spells lists as text. But `['a', 'b']` may also be the answer to a question."""
    filled = [row for row in rows if row.get(name) is not None]
    for row in filled:
        value = row.get(name)
        if isinstance(value, list) and len(value) > 1 and all(type(item) is int for item in value):
            raise row.error(
                f"{reprlib.repr(value)} could be one answer or several; write one answer as text, "
                'and several as a list of texts such as ["1", "2"].'
            )
    spelled = [row for row in filled if _spells_texts(row.get(name))]
    column = ListColumn.of(rows, name)
    if column.unpacks or not spelled:
        return column
    if len(spelled) == len(filled):
        return ListColumn(name, unpacks=True)
    log.warning(
        "%s: the answer looks like a list but is read as text, since other rows' are not lists.",
        spelled[0].where,
    )
    return column


def check_single_texts(rows: Sequence[Row], name: str, right: str | None) -> None:
    """Refuse a column of one wrong choice that has far more separators than the right ones."""
    texts, right_texts = _plain_texts(rows, name), _plain_texts(rows, right)
    for mark in SEPARATORS + ",":
        separated = [(row, text) for row, text in texts if mark in text]
        excess = len(separated) - sum(mark in text for _, text in right_texts)
        if excess > (0.75 if mark == "," else 0.25) * len(texts):  # commas are common in prose
            raise _holds_a_list(*separated[0], name, _WRITE_A_LIST)


def check_choice_columns(rows: Sequence[Row], names: Sequence[str]) -> None:
    for name in filter(_PLURAL.search, names):
        for row in rows:
            text = row.get(name)
            if isinstance(text, str) and (
                _spells_texts(text) or any(mark in text for mark in SEPARATORS)
            ):
                fix = f"name wrong choices with --columns distractors={name}"
                raise _holds_a_list(row, text, name, fix)


def _split(text: str, separator: str) -> list[str]:
    if separator not in text or (separator == "|" and _has_bars_of_a_formula(text)):
        return [text]
    cuts = [match.start() for match in re.finditer(re.escape(separator), _masked(text))]
    return [text[start + 1 : end] for start, end in pairwise([-1, *cuts, len(text)])]


def _masked(text: str) -> str:
    """The text with a letter in place of each enclosed character."""
    for _ in range(_DEEPEST_BRACKETS):
        text = _ENCLOSED.sub(lambda match: "x" * len(match[0]), text)
    return text


def _has_bars_of_a_formula(text: str) -> bool:
    """As in `|x|` and `ln|x| + C`."""
    pieces = _BAR_AFTER_LAST_WORD.sub("", _masked(text.strip())).split("|")
    if len(pieces) % 2 == 0:  # bars come in pairs, but for a ket such as |0>
        return not pieces[0]
    if re.fullmatch(r"[^|]*\|[a-z]\|-[^|]+", text):
        return True
    outside = [piece.strip() for piece in pieces[::2]]
    return len(pieces) > 1 and (
        any(map(_BEFORE_A_BAR.fullmatch, outside[:-1]))
        or any(map(_AFTER_A_BAR.fullmatch, outside[1:]))
    )


def _holds_a_list(row: Row, text: str, name: str, fix: str) -> Exception:
    return row.error(f"`{name}` seems to hold several choices ({reprlib.repr(text)}); {fix}.")


def _plain_texts(rows: Sequence[Row], name: str | None) -> list[tuple[Row, str]]:
    cells = ((row, row.get(name)) for row in rows)
    return [
        (row, row.as_text(cell, f"`{name}`").strip())
        for row, cell in cells
        if isinstance(cell, str) and not isinstance(unpacked(cell), list | Mapping)
    ]


def _spells_texts(cell: object) -> bool:
    items = unpacked(cell) if isinstance(cell, str) else None
    if isinstance(items, Mapping):
        return "text" in items or "aliases" in items
    return isinstance(items, list) and bool(items) and all(isinstance(item, str) for item in items)


class WrittenAnswer(NamedTuple):
    row: Row
    written: str
    choices: Sequence[str]
    labels: Sequence[str] = ()  # the file's own names for the choices


def check_choices(row: Row, choices: Sequence[str]) -> None:
    if not 2 <= len(choices) <= len(LETTERS):
        raise row.error(f"a question needs 2 to {len(LETTERS)} choices; this has {len(choices)}.")
    for letter, choice in zip(LETTERS, choices, strict=False):
        if not choice.strip():
            raise row.error(f"choice {letter} is empty; fill it in, or move the later ones up.")


def written_answers(row: Row, column: ListColumn, choices: Sequence[str]) -> tuple[str, ...]:
    """The answers in a row's cell. A choice's own text is one answer, whatever it looks like."""
    cell = row.get(column.name)
    if isinstance(cell, str) and cell.strip() in map(str.strip, choices):
        return (row.as_text(cell, "the answer").strip(),)
    return ListColumn(column.name, column.separator, unpacks=True).texts(row)


def marked_right(marks: Sequence[str], count: int) -> tuple[int, ...] | None:
    """The right choices, if each of `count` choices has a 0 or a 1 and some have a 1."""
    if len(marks) != count:
        return None
    flags = [_MARKS.get(_loose(mark)) for mark in marks]
    if None in flags or not any(flags):
        return None
    return tuple(index for index, flag in enumerate(flags) if flag)


def right_choices(
    rows: Sequence[Row],
    written: Sequence[Sequence[str]],
    choices: Sequence[Sequence[str]],
    labels: Sequence[Sequence[str]] | None = None,
    *,
    base: int | None = None,
    form: AnswerForm | None = None,
) -> list[tuple[int, ...]]:
    """For each row, the indices of the choices that its written answers name."""
    marked = list(map(marked_right, written, map(len, choices)))
    answers = [
        WrittenAnswer(row, text, choices[index], labels[index] if labels else ())
        for index, row in enumerate(rows)
        if not marked[index]
        for text in written[index]
    ]
    indices = iter(_resolve_answers(answers, base, form))
    return [
        right or tuple(islice(indices, len(texts)))
        for right, texts in zip(marked, written, strict=True)
    ]


def with_right_choices(question: Answered, indices: Sequence[int]) -> Answered:
    if not indices:
        return question
    first, *others = dict.fromkeys(indices)
    return replace(question, answer=first, other_answers=tuple(others))


def names_a_choice(answer: WrittenAnswer, base: int | None) -> bool:
    """By letter or text. A number counts as a position only if the user gave its `base`."""
    position = _by_letter(answer) if base is None else _by_position(answer, base)
    return position is not None or _by_text(answer) is not None


def _resolve_answers(
    answers: Sequence[WrittenAnswer], base: int | None, form: AnswerForm | None
) -> list[int]:
    """Each answer's index among its choices."""
    if base not in (None, 0, 1):
        raise InputError(f"--answer-base must be 0 or 1, not {base}.")
    if form != "text" and all(answer.written in answer.labels for answer in answers):
        return [answer.labels.index(answer.written) for answer in answers]
    readings = {
        name: [read(answer) for answer in answers]
        for name, read in _readers(answers, base, form).items()
    }
    fitting = {name: reading for name, reading in readings.items() if None not in reading}
    if not fitting:
        if form is None:
            readings["mixed"] = [_by_letter_or_text(answer) for answer in answers]
        best = min(readings.values(), key=lambda reading: reading.count(None))
        if None in best:
            raise _outside_choices(answers[best.index(None)], base)
        fitting = {"mixed": best}
    indices = []
    for answer, *candidates in zip(answers, *fitting.values(), strict=True):
        if len(set(candidates)) > 1:
            raise _ambiguous(answer, could_be_text="text" in fitting)
        indices.append(candidates[0])
    return indices


def _readers(
    answers: Sequence[WrittenAnswer], base: int | None, form: AnswerForm | None
) -> dict[str, Callable[[WrittenAnswer], int | None]]:
    if form is not None:
        return {form: _by_text if form == "text" else _by_letter}
    readers: dict[str, Callable[[WrittenAnswer], int | None]] = {
        f"from {start}": partial(_by_position, base=start)
        for start in ((0, 1) if base is None else (base,))
    }
    if base is None or not any(NUMBER.fullmatch(answer.written) for answer in answers):
        readers["text"] = _by_text
    return readers


def _by_position(answer: WrittenAnswer, base: int) -> int | None:
    if answer.written in answer.labels:
        return answer.labels.index(answer.written)
    if number := NUMBER.fullmatch(answer.written):
        if any(label.isdigit() for label in answer.labels):
            return None
        index = int(number[1]) - base
        return index if 0 <= index < len(answer.choices) else None
    return _by_letter(answer)


def _by_letter(answer: WrittenAnswer) -> int | None:
    """`B`, `b`, `(B)`, `B.`, or `B. text` where the text is that choice's."""
    if not (letter := LETTER.fullmatch(answer.written)):
        return None
    index = LETTERS.index(letter[1].upper())
    if index >= len(answer.choices):
        return None
    return index if not letter[2] or _loose(letter[2]) == _loose(answer.choices[index]) else None


def _by_text(answer: WrittenAnswer) -> int | None:
    choices = [choice.strip() for choice in answer.choices]
    if answer.written in choices:
        return choices.index(answer.written)
    written = _loose(answer.written)
    loose = list(map(_loose, choices))
    if written in YES_NO and written not in loose:
        written = YES_NO[written].lower()
    close = [index for index, choice in enumerate(loose) if choice == written]
    return close[0] if len(close) == 1 else None


def _by_letter_or_text(answer: WrittenAnswer) -> int | None:
    # A small number among letters may as well be a position as a choice's text.
    positions = (_by_position(answer, 0), _by_position(answer, 1))
    text = _by_text(answer)
    if text is None:
        return _by_letter(answer)
    return text if set(positions) <= {text, None} else None


def _loose(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split())).casefold()
    return number[1] if (number := NUMBER.fullmatch(text)) else text


def _outside_choices(answer: WrittenAnswer, base: int | None) -> InputError:
    shown = reprlib.repr(answer.written)
    if _by_text(answer) is not None or _by_position(answer, base or 0) is not None:
        return answer.row.error(
            f"the answer {shown} is written unlike the other rows'; "
            "use letters, numbers from one start, or the choices' text throughout."
        )
    hint = ""
    if NUMBER.fullmatch(answer.written) and base is not None:
        hint = f", counting from {base} (see --answer-base)"
    return answer.row.error(
        f"the answer {shown} is not one of the {len(answer.choices)} choices{hint}."
    )


def _ambiguous(answer: WrittenAnswer, *, could_be_text: bool) -> InputError:
    if not NUMBER.fullmatch(answer.written):
        doubt = "be a choice's letter or another's text"
        fix = "--columns answer_letter=COLUMN or answer_text=COLUMN, or write it as a number"
    elif could_be_text:
        doubt = "be a choice's text or a position"
        fix = "--columns answer_text=COLUMN, or --answer-base 0 or 1"
    else:
        doubt, fix = "count from 0 or from 1", "--answer-base 0 or --answer-base 1"
    return answer.row.error(f"the answer {answer.written!r} could {doubt}; pass {fix}.")
