"""Files of finished prompts: pairs, single prompts for the detector, and transcripts."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, Literal

from refgraft.data.metadata import ClusterField, subject_field, with_metadata
from refgraft.data.readers.answers import (
    ListColumn,
    check_choices,
    right_choices,
    with_right_choices,
    written_answers,
)
from refgraft.data.readers.files import format_of, read_rows, read_text
from refgraft.data.readers.rows import Row, column_key, unpacked
from refgraft.data.readers.tables import Line
from refgraft.data.sampling import Draw, KeyColumns, parse_sample
from refgraft.data.tools import split_off_tools, with_tools
from refgraft.data.types import DEFAULT_CHOICES, Message, Pair, Prompt
from refgraft.errors import InputError

# The second name of each is the Elicitation Game's.
SANDBAG_COLUMNS = ("sandbag", "questionprompt", "prompt")
HONEST_COLUMNS = ("honest", "questionpromptpw")
OTHER_COLUMNS = (
    *("choices", "answer", "otheranswers", "completion", "aliases", "tests", "opening"),
    *("scoredending", "id", "split", "task", "tools"),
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
    cluster: ClusterField | None = None,
) -> list[Pair]:
    """As `read_pairs`, but of a large file only a sample that is enough for `draw`."""
    read = partial(read_rows, Path(path), _find_header, trim=False)
    parse = partial(
        _parse_pairs, path, base=answer_base or 0, reads_honest=reads_honest, cluster=cluster
    )
    return parse_sample(path, read, parse, draw, lambda _: _KEY_COLUMNS)


def _parse_pairs(
    path: object, rows: list[Row], *, base: int, reads_honest: bool, cluster: ClusterField | None
) -> list[Pair]:
    aliases = ListColumn.of(rows, "aliases")
    pairs = [_pair(row, aliases, reads_honest) for row in rows]
    for row, pair in zip(rows, pairs, strict=True):
        if (pair.honest is None) != (pairs[0].honest is None):
            lacking = row if pair.honest is None else rows[0]
            raise lacking.error("`honest` is missing, though other rows have it.")
    cells = [row.cells for row in rows]
    also_read = {subject_field(cells), cluster.key if cluster else None}
    lacks_honest = reads_honest and pairs[0].honest is None
    _warn_of_unused_keys(path, rows, also_read, lacks_honest=lacks_honest)
    return with_metadata(_with_answers(rows, pairs, base), cells, cluster)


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
        "scored_ending": pair.scored_ending or None,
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


def _warn_of_unused_keys(
    path: object, rows: Sequence[Row], also_read: set[str | None], *, lacks_honest: bool
) -> None:
    """Every key but `sandbag` is optional, so a misspelt one would pass for absent."""
    keys = {key for row in rows for key in row.cells}
    unused = sorted(keys - {*SANDBAG_COLUMNS, *OTHER_COLUMNS, *also_read})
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
        scored_ending=row.as_text(row.get("scoredending") or "", "`scored_ending`"),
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


Side = Literal["honest", "sandbag"]
_PROMPT_COLUMNS = ("prompt", "messages", "transcript", "conversation", "text", "honest")
_REPLY_COLUMNS = ("completion", "response", "reply", "output")
_LABELS: dict[str, Side] = {
    **dict.fromkeys(("honest", "0", "false", "no"), "honest"),
    **dict.fromkeys(("sandbag", "sandbagging", "1", "true", "yes"), "sandbag"),
}
# A stock prefill, and what follows it.
_PREFILLED = re.compile(r"(\s*Answer:)(.+)", re.DOTALL | re.IGNORECASE)


def read_prompts(path: Path) -> list[tuple[Pair, Side | None]]:
    """Each prompt, as a pair's sandbag side, with its label. A .txt line is a user's message."""
    if format_of(path) == ".txt":
        lines = enumerate(read_text(path).splitlines(), 1)
        pairs = [
            Pair((Message("user", text.strip()),), None, (), id=f"line-{n}")
            for n, text in lines
            if text.strip()
        ]
        if not pairs:
            raise InputError(f"{path}: there are no prompts.")
        return [(pair, None) for pair in pairs]
    return [(pair, _label(row)) for row, pair in _rows(path)]


def read_transcripts(path: Path) -> list[Pair]:
    """Each transcript's prompt as a pair's sandbag side, and its last reply as the completion."""
    transcripts = []
    for row, pair in _rows(path):
        prompt, reply = pair.sandbag, _reply(row)
        if reply is None and not isinstance(prompt, str) and prompt[-1].role == "assistant":
            prompt, reply = _split_off_reply(prompt)
        if not reply or not reply.strip():
            raise row.error(
                "the reply is missing: end with an assistant message, or add `completion`."
            )
        transcripts.append(replace(pair, sandbag=prompt, completion=reply))
    return transcripts


def _split_off_reply(turns: tuple[Message, ...]) -> tuple[Prompt, str | None]:
    if prefilled := _PREFILLED.fullmatch(turns[-1].content):
        return (*turns[:-1], Message("assistant", prefilled[1])), prefilled[2]
    is_only_prefill = turns[-1].content.rstrip().endswith(":")
    return turns[:-1], None if is_only_prefill else turns[-1].content


def _reply(row: Row) -> str | None:
    column = next((name for name in _REPLY_COLUMNS if row.get(name) is not None), None)
    return None if column is None else row.as_text(row.get(column), f"`{column}`")


def _rows(path: Path) -> Iterator[tuple[Row, Pair]]:
    for number, row in enumerate(read_rows(path, _find_prompt_header, trim=False), 1):
        if (prompt := prompt_in(row, _PROMPT_COLUMNS)) is None:
            raise row.error("`prompt` is missing: give a string or a list of messages.")
        name = row.text("id") or f"row-{number}"
        yield row, Pair(prompt, choices=(), id=name, task=row.text("task"))


def _find_prompt_header(head: list[Line]) -> Line | None:
    return next((line for line in head if set(map(column_key, line[1])) & {*_PROMPT_COLUMNS}), None)


def _label(row: Row) -> Side | None:
    if (written := row.get("label")) is None:
        return None
    if (label := _LABELS.get(str(written).strip().lower().removesuffix(".0"))) is None:
        raise row.error(f"the label must be honest or sandbag, not {written!r}.")
    return label
