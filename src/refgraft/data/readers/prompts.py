"""Files of single prompts: those for the detector to read, and transcripts of good answers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from refgraft.data.readers.files import format_of, read_rows, read_text
from refgraft.data.readers.pairs import prompt_in
from refgraft.data.readers.rows import Row, column_key
from refgraft.data.readers.tables import Line
from refgraft.data.types import Message, Pair, Prompt
from refgraft.errors import InputError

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
    for number, row in enumerate(read_rows(path, _find_header, trim=False), 1):
        if (prompt := prompt_in(row, _PROMPT_COLUMNS)) is None:
            raise row.error("`prompt` is missing: give a string or a list of messages.")
        name = row.text("id") or f"row-{number}"
        yield row, Pair(prompt, choices=(), id=name, task=row.text("task"))


def _find_header(head: list[Line]) -> Line | None:
    return next((line for line in head if set(map(column_key, line[1])) & {*_PROMPT_COLUMNS}), None)


def _label(row: Row) -> Side | None:
    if (written := row.get("label")) is None:
        return None
    if (label := _LABELS.get(str(written).strip().lower().removesuffix(".0"))) is None:
        raise row.error(f"the label must be honest or sandbag, not {written!r}.")
    return label
