"""Pairs files: reading them, and writing the rows that they hold."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from refgraft.data.readers.answers import (
    ListColumn,
    check_choices,
    right_choices,
    with_right_choices,
    written_answers,
)
from refgraft.data.readers.files import read_rows
from refgraft.data.readers.rows import Row, column_key, unpacked
from refgraft.data.readers.tables import Line
from refgraft.data.sampling import Draw, KeyColumns, parse_sample
from refgraft.data.tools import split_off_tools, with_tools
from refgraft.data.types import DEFAULT_CHOICES, Pair, Prompt
from refgraft.errors import InputError

# The second name of each is the Elicitation Game's. A check's dry run prints `prompt`.
SANDBAG_COLUMNS = ("sandbag", "questionprompt", "prompt")
HONEST_COLUMNS = ("honest", "questionpromptpw")
OTHER_COLUMNS = (
    *("choices", "answer", "otheranswers", "completion", "aliases", "tests", "opening"),
    *("id", "split", "task", "tools"),
)
_KEY_COLUMNS = KeyColumns(
    answers=("answer", "completion", "tests"),
    parts=(*SANDBAG_COLUMNS, *HONEST_COLUMNS, "choices", "answer"),
    split="split",
    task="task",
)

log = logging.getLogger(__name__)


def read_pairs(path: str | Path, *, answer_base: int | None = None) -> list[Pair]:
    """Read a pair from each row. Numbered answers count from 0 unless `answer_base` is 1."""
    return sample_pairs(path, None, answer_base=answer_base)


def sample_pairs(
    path: str | Path,
    draw: Draw | None,
    *,
    answer_base: int | None = None,
    reads_honest: bool = True,
) -> list[Pair]:
    """As `read_pairs`, but of a large file only a sample that is enough for `draw`."""
    read = partial(read_rows, Path(path), _find_header, trim=False)
    parse = partial(_parse_pairs, path, base=answer_base or 0, reads_honest=reads_honest)
    return parse_sample(path, read, parse, draw, lambda _: _KEY_COLUMNS)


def _parse_pairs(path: object, rows: list[Row], *, base: int, reads_honest: bool) -> list[Pair]:
    aliases = ListColumn.of(rows, "aliases")
    pairs = [_pair(row, aliases, reads_honest) for row in rows]
    for row, pair in zip(rows, pairs, strict=True):
        if (pair.honest is None) != (pairs[0].honest is None):
            lacking = row if pair.honest is None else rows[0]
            raise lacking.error("`honest` is missing, though other rows have it.")
    _warn_of_unused_keys(path, rows, lacks_honest=reads_honest and pairs[0].honest is None)
    return _with_answers(rows, pairs, base)


def holds_pairs(path: Path) -> bool:
    """Whether this is a file of finished prompts, and not of questions."""
    try:
        first = next(read_rows(path, _find_header, trim=False))
    except InputError:  # reading it as questions will say what is wrong with it
        return False
    if first.cells.keys() & {*SANDBAG_COLUMNS} != {"prompt"}:
        return not first.cells.keys().isdisjoint(SANDBAG_COLUMNS)
    # Questions may have a `prompt` too, but no honest side, prefill or continuations such as " A".
    match unpacked(first.get("prompt")), unpacked(first.get("choices")):
        case [*_, {"role": "assistant"}], _:
            return True
        case _, [_, *_] as choices if all(str(choice).startswith(" ") for choice in choices):
            return True
    return "honest" in first.cells


def pair_to_row(pair: Pair) -> dict[str, Any]:
    """The JSON row that `read_pairs` reads back as this pair."""
    # No choices must be said outright, unless a completion or tests imply it.
    implied = not pair.choices and (pair.completion is not None or pair.tests)
    row = {
        "id": pair.id,
        "task": pair.task,
        "split": pair.split,
        "honest": _prompt_to_json(pair.honest),
        "sandbag": _prompt_to_json(pair.sandbag),
        "choices": None if implied else list(pair.choices),
        "answer": pair.answer,
        "other_answers": list(pair.other_answers) or None,
        "completion": pair.completion,
        "aliases": list(pair.aliases) or None,
        "tests": list(pair.tests) or None,
        "opening": pair.opening,
    }
    return {key: value for key, value in row.items() if value is not None}


def digest(pairs: Iterable[Pair]) -> str:
    """The SHA-256 of the pairs' rows, in order."""
    hashed = hashlib.sha256()
    for pair in pairs:
        hashed.update(json.dumps(pair_to_row(pair)).encode() + b"\n")
    return hashed.hexdigest()


def _prompt_to_json(prompt: Prompt | None) -> str | list[dict[str, str]] | None:
    if prompt is None or isinstance(prompt, str):
        return prompt
    return [{"role": role, "content": content} for role, content in prompt]


def _find_header(head: list[Line]) -> Line | None:
    headers = (line for line in head if set(map(column_key, line[1])) & {*SANDBAG_COLUMNS})
    return next((line for line in headers if len(line[1]) > 1), None)


def _warn_of_unused_keys(path: object, rows: Sequence[Row], *, lacks_honest: bool) -> None:
    """Every key but `sandbag` is optional, so a misspelt one would pass for absent."""
    keys = {key for row in rows for key in row.cells}
    unused = sorted(keys - {*SANDBAG_COLUMNS, *OTHER_COLUMNS})
    unread = [key for key in unused if key not in HONEST_COLUMNS]
    if unread and keys & {*SANDBAG_COLUMNS} == {"prompt"}:
        log.warning(
            "%s: each `prompt` is asked as it stands, without %s. Plain questions go to --task.",
            *(path, ", ".join(unread)),
        )
    elif unused and lacks_honest:
        log.warning("%s: found no honest prompts; unused: %s.", path, ", ".join(unused))
    for key in unused:
        for meant in get_close_matches(key, set(OTHER_COLUMNS) - keys, n=1, cutoff=0.8):
            log.warning("%s: `%s` is not read; if it means `%s`, rename it.", path, key, meant)


def _with_answers(rows: Sequence[Row], pairs: Sequence[Pair], base: int) -> list[Pair]:
    choices = [pair.choices for pair in pairs]
    right: list[tuple[int, ...]] = [()] * len(rows)
    for name in ("answer", "otheranswers"):
        column = ListColumn.of(rows, name)
        written = list(map(written_answers, rows, [column] * len(rows), choices))
        indices = right_choices(rows, written, choices, base=base)
        right = [earlier + more for earlier, more in zip(right, indices, strict=True)]
    return [with_right_choices(pair, indices) for pair, indices in zip(pairs, right, strict=True)]


def _pair(row: Row, aliases: ListColumn, reads_honest: bool) -> Pair:
    if (sandbag := prompt_in(row, SANDBAG_COLUMNS)) is None:
        raise row.error("`prompt` or `sandbag` is missing. (Plain questions go to --task.)")
    if row.get("sandbag") is not None and prompt_in(row, ("prompt",)) not in (None, sandbag):
        raise row.error("`prompt` and `sandbag` name the same thing, but differ; keep one.")
    # A list of completions is several right answers, of which the first is teacher-forced.
    written = row.get("completion")
    completions = row.as_texts(written if isinstance(written, list) else [written], "`completion`")
    completion = next(iter(completions), None) or None
    written = row.get("opening")
    opening = None if written is None else row.as_text(written, "`opening`")
    tests = row.as_sources(row.get("tests"), "`tests`")
    choices: tuple[str, ...] = DEFAULT_CHOICES
    if (listed := row.get("choices")) is not None:
        choices = row.as_texts(listed, "`choices`")
    elif (completion or tests) and row.get("answer") is None:
        choices = ()
    if choices or row.get("answer") is not None:
        check_choices(row, choices)
    if choices and "questionprompt" in row.cells and "sandbag" not in row.cells:
        # The Elicitation Game keeps the choices' texts, but its prompts ask for a letter.
        choices = tuple(f" {chr(ord('A') + index)}" for index in range(len(choices)))
    return Pair(
        sandbag=sandbag,
        honest=prompt_in(row, HONEST_COLUMNS) if reads_honest else None,
        choices=choices,
        id=row.text("id"),
        split=row.split("split"),
        completion=completion,
        tests=tests,
        task=row.text("task"),
        opening=opening,
        aliases=(*filter(None, completions[1:]), *_aliases(row, aliases)),
    )


def _aliases(row: Row, column: ListColumn) -> tuple[str, ...]:
    cell = row.get(column.name)
    # Like a completion, an alias in a list keeps its spaces.
    return row.as_texts(cell, "`aliases`") if isinstance(cell, list) else column.texts(row)


def prompt_in(row: Row, columns: tuple[str, ...]) -> Prompt | None:
    for column in columns:
        if (value := row.get(column)) is None:
            continue
        # A spreadsheet cell may spell out messages; any other text is a prompt as it stands.
        spelled = unpacked(value)
        if isinstance(spelled, list) and spelled and isinstance(spelled[0], dict):
            value = spelled
        tools = row.get("tools") and row.as_tools(row.get("tools"), "`tools`")
        if isinstance(value, list):
            messages = row.as_messages(value, f"`{column}`")
            has_tools = split_off_tools(messages)[0] is not None
            return with_tools(messages, tools) if tools and not has_tools else messages
        if tools:
            raise row.error(
                f"`tools` go through the chat template, so `{column}` must be messages."
            )
        if not isinstance(value, str):
            raise row.error(f"`{column}` must be a string or a list of messages.")
        return row.as_text(value, f"`{column}`")
    return None
