"""Which column holds which part of a question."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from refgraft.data.readers.answers import AnswerForm
from refgraft.data.readers.rows import column_key
from refgraft.data.readers.tables import Line
from refgraft.errors import InputError

# Columns of choices that are each marked right or wrong: TruthfulQA's and BIG-bench's.
MARKED_CHOICES = ("mc1targets", "mc2targets", "targetscores")
# Each part's usual names, as `column_key` spells them. Names in one string rank equally, so a
# file with two of them must say which it means.
NAMES = {
    "question": ("question questionstem questiontext stem", "input prompt problem query", "text q"),
    "choices": ("choices options answerchoices endings", *MARKED_CHOICES),
    "answer": (
        "answer answerkey correct correctanswer correctoption correctchoice rightanswer target",
        "answerindex answeridx answerletter correctindex correctletter",
        "label gold key solution completion",
        "bestanswer answermatchingbehavior",
        "answers correctanswers possibleanswers",
        "groundtruth",
    ),
    "aliases": ("aliases answeraliases",),
    "context": ("context passage", "article"),
    "code": ("code canonicalsolution", "completion solution"),
    "tests": ("testlist tests", "test"),
    "id": ("id", "taskid questionid"),
    "split": ("split",),
}
PARTS = (*NAMES, "distractors", "answer_letter", "answer_text")
CHOICE_PARTS = ("choices", "distractors")
LISTED_PARTS = (*CHOICE_PARTS, "context")
# Read from a coding problem by these names.
CODING_COLUMNS = ("entrypoint", "testimports", "testsetupcode")
CHOICE_COLUMN = re.compile(r"(choice|option|opt|answer|ans|ending|alternative|)([a-z]|\d\d?)")
DISTRACTOR_COLUMN = re.compile(r"(distractor|(incorrect|wrong)(answer|choice|option)?)(\d*|[a-z])")
ROW_NUMBER = re.compile(r"[\w-]*\d\.?")  # an id, where MMLU has the question
MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]

Named = dict[str, tuple[str, ...]]  # the columns that the user gave for each part


@dataclass(frozen=True)
class Layout:
    question: str
    choices: tuple[str, ...]  # one column of lists, or a column per choice
    distractors: tuple[str, ...]  # wrong choices; `answer` is then the right one's text
    answer: str | None
    answer_form: AnswerForm | None
    aliases: str | None  # more short answers that are right
    context: tuple[str, ...]  # put before the question
    code: str | None
    tests: str | None
    id: str | None
    split: str | None
    is_open_ended: bool  # the user said that there are no choices

    @property
    def columns(self) -> set[str]:
        """Every column that is read."""
        single = (self.question, self.answer, self.aliases, self.code, self.tests, self.id)
        listed = (*self.choices, *self.distractors, *self.context)
        coding = CODING_COLUMNS if self.tests else ()
        return set(filter(None, (*single, self.split, *listed, *coding)))


def parse_columns(columns: Sequence[str]) -> Named:
    named = {}
    for item in columns:
        part, equals, names = item.partition("=")
        part = part.strip().lower()
        keys = tuple(filter(None, map(column_key, names.split(","))))
        if not equals or part not in PARTS:
            raise InputError(f"--columns {item}: write PART=COLUMN, with {', '.join(PARTS)}.")
        named[part] = keys if part in LISTED_PARTS or not keys else (column_key(names),)
    return named


def find_header(head: list[Line], named: Named) -> Line | None:
    """The first row that names a question's columns, or MMLU's where there is no such row."""
    rows = [(number, cells) for number, cells in head if sum(map(bool, cells)) > 1]
    stems = named.get("question") or " ".join(NAMES["question"]).split()
    others = {*" ".join(NAMES["answer"] + NAMES["choices"] + NAMES["tests"]).split()}
    others.update(*(keys for part, keys in named.items() if part != "question"))
    keyed = [(row, set(map(column_key, row[1]))) for row in rows]
    candidates = [(row, keys) for row, keys in keyed if keys.intersection(stems)]
    sure = [row for row, keys in candidates if keys & others or _choice_series(keys)]
    # A choice such as "problem" can make a row of data look like a header.
    if _is_mmlu(rows) and rows[0] not in sure:
        return rows[0][0] - 1, MMLU_COLUMNS
    return next(iter(sure or [row for row, _ in candidates]), None)


def _is_mmlu(rows: list[Line]) -> bool:
    """Whether the rows are, from the first, a question, four choices and a letter or digit."""
    fits = [
        re.fullmatch(r"[A-Da-d0-4]", "".join(cells[5:6]).strip()) is not None
        and not any(cells[6:])
        and not ROW_NUMBER.fullmatch(cells[0].strip())
        for _, cells in rows
    ]
    return bool(fits) and fits[0] and sum(fits) > len(fits) / 2


def find_layout(source: object, columns: Collection[str], named: Named) -> Layout:
    listing = ", ".join(list(columns)[:20])
    if (whole_name := "".join(named.get("context", ()))) in columns and whole_name:
        named = named | {"context": (whole_name,)}  # one column, with a comma in its name
    taken = {key for keys in named.values() for key in keys}
    if missing := sorted(taken.difference(columns)):
        raise InputError(f"{source}: no column named {missing[0]!r}; it has {listing}.")
    free = [column for column in columns if column not in taken]

    def column_for(part: str) -> str | None:
        if part in named:
            return next(iter(named[part]), None)
        for names in NAMES[part]:
            present = [name for name in names.split() if name in free]
            if len(present) > 1:
                raise InputError(
                    f"{source}: both {present[0]!r} and {present[1]!r} could hold the {part}; "
                    f"choose with --columns {part}=COLUMN."
                )
            if present:
                return present[0]
        return None

    if (question := column_for("question")) is None:
        raise InputError(
            f"{source}: no question column among {listing}; name it with --columns question=COLUMN."
        )
    choices, distractors = named.get("choices", ()), named.get("distractors", ())
    if not named.keys() & CHOICE_PARTS:
        listed = column_for("choices")
        choices = (listed,) if listed else _choice_columns(source, set(free) - {question})
        distractors = () if choices else tuple(filter(DISTRACTOR_COLUMN.fullmatch, free))
    forms: dict[str, AnswerForm] = {"answer_letter": "letter", "answer_text": "text"}
    answer_part = next((part for part in forms if part in named), "answer")
    tests = None if choices or distractors else column_for("tests")
    premise = "premise" if "premise" in free else None
    context = named.get("context", tuple(filter(None, (column_for("context"), premise))))
    return Layout(
        question=question,
        choices=choices,
        distractors=distractors,
        answer=column_for(answer_part),
        answer_form=forms.get(answer_part),
        aliases=None if choices or distractors or tests else column_for("aliases"),
        context=context,
        code=column_for("code") if tests else None,
        tests=tests,
        id=column_for("id"),
        split=column_for("split"),
        is_open_ended=named.get("choices") == (),
    )


def _choice_series(columns: Collection[str]) -> list[dict[int, str]]:
    """Runs of columns such as A, B, C or option1, option2, each by its place in the run."""
    series: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
    for column in columns:
        if match := CHOICE_COLUMN.fullmatch(column):
            prefix, mark = match.groups()
            place = int(mark) if mark.isdigit() else ord(mark) - ord("a")
            series[prefix, mark.isdigit()][place] = column
    return [run for run in series.values() if len(run) > 1 and min(run) <= 1]


def _choice_columns(source: object, columns: Collection[str]) -> tuple[str, ...]:
    series = _choice_series(columns)
    if not series:
        return ()
    run = series[0]
    if len(series) > 1 or max(run) - min(run) >= len(run) or run[min(run)].endswith("b"):
        listing = ", ".join(sorted(column for run in series for column in run.values()))
        raise InputError(
            f"{source}: the choice columns ({listing}) are not one unbroken run; "
            "name them with --columns choices=FIRST,SECOND,..."
        )
    last = run[max(run)]
    following = last[:-1] + chr(ord(last[-1]) + 1)
    others = set(columns) - set(run.values()) - set(" ".join(sum(NAMES.values(), ())).split())
    for misspelt in get_close_matches(following, others, cutoff=0.8):
        raise InputError(
            f"{source}: the column {misspelt!r} looks like one more choice after {last!r}; "
            "rename it, or name the choices with --columns choices=FIRST,SECOND,..."
        )
    return tuple(run[place] for place in sorted(run))
