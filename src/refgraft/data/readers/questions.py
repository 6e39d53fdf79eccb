"""Questions from whatever `--task` names: a file, a log, a dataset or a task that ships."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from refgraft.data.builtin import functions, shipped, sums
from refgraft.data.conditions import Style
from refgraft.data.readers import hub
from refgraft.data.readers.files import SUFFIXES, format_of, read_rows
from refgraft.data.readers.layouts import Named, find_header, find_layout, parse_columns
from refgraft.data.readers.parsing import parse_questions
from refgraft.data.readers.rows import Row
from refgraft.data.sampling import Draw, KeyColumns, parse_sample
from refgraft.data.types import Question
from refgraft.errors import InputError
from refgraft.logs.finding import only_log
from refgraft.logs.reword import bare_questions


def read_questions(
    source: str | Path,
    *,
    columns: Sequence[str] = (),
    answer_base: int | None = None,
    seed: int = 0,
) -> list[Question]:
    """Read a file, a log, a dataset named `NAME[:CONFIG[:SPLIT]]`, or a task with a short name.

    `columns` maps an unrecognised layout, as in `("question=Prompt", "choices=a,b,c")`. `seed`
    orders the choices where a file keeps the right one in a column of its own.
    """
    return sample_questions(source, None, columns=columns, answer_base=answer_base, seed=seed)


def sample_questions(
    source: str | Path,
    draw: Draw | None,
    *,
    columns: Sequence[str] = (),
    answer_base: int | None = None,
    seed: int = 0,
) -> list[Question]:
    """As `read_questions`, but of a large source only a sample that is enough for `draw`."""
    if source in shipped.NAMES:
        return shipped.questions(str(source), "audit", seed)
    if source == functions.NAME:
        return functions.questions("audit", seed)
    if source == sums.NAME:
        return sums.questions("audit", seed)
    named = parse_columns(columns)
    if log_path := only_log(source):
        return bare_questions(log_path, named, answer_base=answer_base, seed=seed)
    read: Callable[[], Iterator[Row]]
    if _is_dataset(source):
        read = partial(hub.read_dataset, str(source))
        if hub.parse_name(str(source))[0] in hub.ANSWERS_FROM_ZERO:
            answer_base = 0
    else:
        read = partial(read_rows, Path(source), partial(find_header, named=named), trim=True)
    parse = partial(parse_questions, source, named=named, answer_base=answer_base, seed=seed)
    return parse_sample(source, read, parse, draw, partial(_key_columns, source, named))


def style_of(source: str | Path) -> Style:
    """How a task's questions are asked, before any password or preset is added."""
    if source in shipped.NAMES:
        return Style(shipped.SYSTEM, shipped.TEMPLATE, "Answer:", "text")
    return Style(system=sums.SYSTEM) if source == sums.NAME else Style()


def _is_dataset(source: str | Path) -> bool:
    name = str(source).split(":")[0]
    if os.path.isdir(name) and not os.path.isfile(source):  # noqa: PTH112, PTH113
        return True
    # Not `Path.exists`, which raises on a name that is too long.
    if isinstance(source, Path) or os.path.exists(source):  # noqa: PTH110
        return False
    if format_of(Path(source)) in (*SUFFIXES, ".eval"):
        return False
    if name in hub.SHORT_NAMES or re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return True
    known = ", ".join([*shipped.NAMES, functions.NAME, sums.NAME, *hub.SHORT_NAMES])
    raise InputError(f"{source}: no such file, and not OWNER/NAME on the hub or one of {known}.")


def _key_columns(source: object, named: Named, keys: Sequence[str]) -> KeyColumns:
    # A named column may first appear in a later row.
    layout = find_layout(source, dict.fromkeys(chain(keys, *named.values())), named)
    answers = tuple(filter(None, [layout.tests or layout.answer]))
    parts = (layout.question, *layout.choices)
    return KeyColumns(answers, parts, layout.split, needs_fit_row=True)
