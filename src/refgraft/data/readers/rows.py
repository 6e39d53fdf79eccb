"""A row of any file or dataset, and the values in its cells."""

import ast
import json
import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from refgraft.data import tools
from refgraft.data.readers.limits import MAX_PROMPT_CHARACTERS, check_limit
from refgraft.data.types import AFTER_BOS, Message, Split
from refgraft.errors import InputError

ROLES = ("system", "user", "assistant", AFTER_BOS, tools.RESULT, tools.TOOLS, tools.CALLS)
SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
# pandas saves an array with no commas, and Python would join its strings into one.
_ARRAY = re.compile(rf"\[(?:{_QUOTED.pattern})(?:\s+(?:{_QUOTED.pattern}))+\]")


class UnreadableCell(str):
    """Stands for a cell that cannot be trusted, and says why. It is an error only if it is used."""


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name without case, spaces or punctuation: `Answer Key` is `answerkey`."""
    return re.sub(r"\W|(?<!^)_", "", unicodedata.normalize("NFKC", name).casefold())


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value  # NaN is a data frame's empty cell


def unpacked(value: Any) -> Any:
    """The list or object that a spreadsheet cell spells in JSON or Python; else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        text = value.strip()
        if _ARRAY.fullmatch(text):
            text = f"[{', '.join(_QUOTED.findall(text))}]"
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def texts_in(value: object) -> Iterator[str]:
    """Every text in a cell, however deep in lists and objects."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), Mapping | list):
            pending += reversed(list(item.values()) if isinstance(item, Mapping) else item)
        elif text := str(item).strip():
            yield text


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # such as "quiz.csv, line 7"
    cells: dict[str, Any]  # by `column_key`

    @classmethod
    def of(cls, where: str, record: object) -> "Row":
        if not isinstance(record, dict):
            raise InputError(f"{where}: expected an object, not {reprlib.repr(record)}.")
        row = cls(where, {column_key(name): value for name, value in record.items()})
        if len(row.cells) < len(record):
            raise row.error("two keys differ only in case or punctuation; rename one.")
        return row

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def get(self, column: str | None) -> Any:
        """A cell's value; None where it is blank or absent."""
        value = None if column is None else self.cells.get(column)
        return None if is_blank(value) else value

    def text(self, column: str | None) -> str | None:
        """A cell's text, trimmed; None where it is blank or absent."""
        value = self.get(column)
        return None if value is None else self.as_text(value, f"`{column}`").strip()

    def as_text(self, value: object, what: str) -> str:
        if not isinstance(value, str | int | float):
            raise self.error(f"{what} must be text, not {reprlib.repr(value)}.")
        if isinstance(value, UnreadableCell):
            raise self.error(f"{value}.")
        text = str(value)
        check_limit(self.where, len(text), MAX_PROMPT_CHARACTERS, "characters in a prompt")
        if not text.isascii() and SURROGATE.search(text):
            raise self.error(f"{what} holds half of a Unicode character (a lone surrogate).")
        return text

    def as_texts(self, value: object, what: str) -> tuple[str, ...]:
        items = unpacked(value)
        if not isinstance(items, list):
            if isinstance(value, UnreadableCell):
                raise self.error(f"{value}.")
            raise self.error(
                f'{what} must be a list such as ["x", "y"], not {reprlib.repr(value)}.'
            )
        return tuple("" if item is None else self.as_text(item, what) for item in items)

    def as_sources(self, value: object, what: str) -> tuple[str, ...]:
        """Python source, given as one string or as a list of them."""
        if value is None:
            return ()
        return self.as_texts(value if isinstance(unpacked(value), list) else [value], what)

    def as_tools(self, value: Any, what: str, role: str = tools.TOOLS) -> Message:
        """Their definitions, or with that `role` their calls."""
        try:
            if role == tools.CALLS:
                return tools.calls_in(value)
            return tools.tools_message(tools.definitions_in(value), role)
        except (ValueError, TypeError) as error:
            raise self.error(f"cannot read the tools in {what} ({error}).") from error

    def as_messages(self, value: list[Any], what: str) -> tuple[Message, ...]:
        messages = []
        for item in value:
            role = str(item.get("role")).strip().lower() if isinstance(item, Mapping) else None
            if role is None or role not in (*ROLES, tools.TEMPLATE_TOOLS):
                raise self.error(
                    f"each message of {what} needs a `content` and a `role` ({', '.join(ROLES)})."
                )
            content, calls = item.get("content"), item.get("tool_calls")
            if role in (tools.TOOLS, tools.TEMPLATE_TOOLS, tools.CALLS):
                messages.append(self.as_tools(content, what, role))
                continue
            text = self.as_text(
                content or "" if calls else content, f"a message's content in {what}"
            )
            messages.append(Message(role, text))
            if calls:
                messages.append(self.as_tools(calls, what, tools.CALLS))
        if all(message.role != "user" for message in messages):
            raise self.error(f"{what} has no user message.")
        length = sum(len(message.content) for message in messages)
        check_limit(self.where, length, MAX_PROMPT_CHARACTERS, "characters in a prompt")
        return tuple(messages)

    def split(self, column: str | None) -> Split | None:
        match (self.text(column) or "").lower():
            case "":
                return None
            case "fit":
                return "fit"
            case "test":
                return "test"
            case other:
                raise self.error(f"the split must be fit or test, not {reprlib.repr(other)}.")
