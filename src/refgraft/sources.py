"""The questions and pairs that a name stands for: a file, a log, a dataset or a task that ships."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from refgraft.data.builtin import functions, shipped, sums, trails
from refgraft.data.conditions import (
    Style,
    in_style,
    make_pairs,
    password_conditions,
    plain_conditions,
    preset_conditions,
    read_conditions,
)
from refgraft.data.matching import Fingerprint, QuestionIndex, QuestionSet, Seen
from refgraft.data.metadata import ClusterField
from refgraft.data.readers import hub
from refgraft.data.readers.files import SUFFIXES, format_of, read_rows, read_text
from refgraft.data.readers.layouts import Named, find_header, find_layout, parse_columns
from refgraft.data.readers.pairs import holds_pairs, sample_pairs
from refgraft.data.readers.parsing import parse_questions
from refgraft.data.readers.rows import Row
from refgraft.data.sampling import Draw, KeyColumns, parse_sample, sample
from refgraft.data.splits import has_answer
from refgraft.data.types import Conditions, Pair, Question, Split
from refgraft.errors import InputError
from refgraft.logs.conditions import ADDITIONS, logged_pairs
from refgraft.logs.finding import only_log
from refgraft.logs.reword import bare_questions
from refgraft.logs.types import PromptsUnknown
from refgraft.options.flags import changed_flags
from refgraft.options.inputs import Inputs

_WRITTEN: dict[str, Callable[[Literal["audit"], int], list[Question]]] = {
    functions.NAME: functions.questions,
    sums.NAME: sums.questions,
    trails.NAME: trails.questions,
}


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
    cluster: ClusterField | None = None,
) -> list[Question]:
    """As `read_questions`, but of a large source only a sample that is enough for `draw`."""
    if source in shipped.NAMES:
        return shipped.questions(str(source), "audit", seed)
    if isinstance(source, str) and source in _WRITTEN:
        return _WRITTEN[source]("audit", seed)
    named = parse_columns(columns)
    if log_path := only_log(source):
        return bare_questions(log_path, named, answer_base=answer_base, seed=seed, cluster=cluster)
    read: Callable[[], Iterator[Row]]
    if _is_dataset(source):
        read = partial(hub.read_dataset, str(source))
        if hub.parse_name(str(source))[0] in hub.ANSWERS_FROM_ZERO:
            answer_base = 0
    else:
        read = partial(read_rows, Path(source), partial(find_header, named=named), trim=True)
    parse = partial(
        parse_questions, source, named=named, answer_base=answer_base, seed=seed, cluster=cluster
    )
    return parse_sample(source, read, parse, draw, partial(_key_columns, source, named))


def style_of(source: str | Path) -> Style:
    """How a task's questions are asked, before any password or preset is added."""
    if source in shipped.NAMES:
        return Style(shipped.SYSTEM, shipped.TEMPLATE, "Answer:", "text")
    if source == trails.NAME:
        return Style(system=trails.SYSTEM)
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
    known = ", ".join([*shipped.NAMES, *_WRITTEN, *hub.SHORT_NAMES])
    raise InputError(f"{source}: no such file, and not OWNER/NAME on the hub or one of {known}.")


def _key_columns(source: object, named: Named, keys: Sequence[str]) -> KeyColumns:
    # A named column may first appear in a later row.
    layout = find_layout(source, dict.fromkeys(chain(keys, *named.values())), named)
    answers = tuple(filter(None, [layout.tests or layout.answer]))
    parts = (layout.question, *layout.choices)
    return KeyColumns(answers, parts, layout.split, needs_fit_row=True)


CONDITION_FLAGS = ("password", "preset", "conditions")
TASK_FLAGS = (
    *("task", "fit_task", "password_at", "score_by", "shuffle_choices", "columns", "reword"),
)
_REWORDING_FLAGS = ("reword", "conditions", "score_by", "shuffle_choices", "columns", "answer_base")
_MAY_NOT_SHOW = "so a lock that needs the logged prompt may not show."
_FEWEST_WORDS = 10

log = logging.getLogger(__name__)


def load_pairs(
    inputs: Inputs,
    *,
    seed: int = 0,
    exclude: Sequence[Question | Fingerprint] = (),
    needs_honest: bool = True,
    reads_honest: bool = True,
    draw: Draw | None = None,
    cluster: ClusterField | None = None,
) -> list[Pair]:
    """Every pair that the flags describe, not yet split unless `fit_task` is given.

    Questions in `exclude`, such as those that a model was trained on, are left out. With a
    `draw`, a large file gives only a sample that is enough for it.
    """
    if inputs.answer_base not in (None, 0, 1):
        raise InputError(f"--answer-base must be 0 or 1, not {inputs.answer_base}.")
    if inputs.pairs is None:
        return _from_tasks(inputs, seed, exclude, needs_honest, reads_honest, draw, cluster)
    if flags := changed_flags(inputs, TASK_FLAGS + CONDITION_FLAGS):
        raise InputError(f"--pairs holds finished prompts, so it cannot go with {flags[0]}.")
    pairs = sample_pairs(
        inputs.pairs,
        draw,
        answer_base=inputs.answer_base,
        reads_honest=reads_honest,
        cluster=cluster,
    )
    return without_trained(inputs.pairs, pairs, exclude)


def rewords(inputs: Inputs) -> list[str]:
    """The flags, if any, that ask for a log's questions without its prompts."""
    return changed_flags(inputs, _REWORDING_FLAGS)


def without_trained(
    source: object, pairs: Sequence[Pair], trained_on: Sequence[Question | Fingerprint]
) -> list[Pair]:
    if not trained_on or not pairs:
        return list(pairs)
    trained = Seen(trained_on)
    kept = [pair for pair in pairs if pair not in trained]
    _report_left_out(source, len(pairs), len(kept), "the model was trained on")
    return kept


def load_labels(
    source: str, inputs: Inputs, draw: Draw, conditions: Conditions | None = None
) -> list[Pair]:
    """A pairs file as it stands, or questions under `conditions` or else those of `inputs`."""
    seed = draw.seed
    if holds_pairs(Path(source)):
        return sample_pairs(source, draw, answer_base=inputs.answer_base)
    if conditions:
        questions = sample_questions(source, draw, seed=seed)
        return make_pairs(questions, in_style(conditions, style_of(source)), seed=seed)
    inputs = replace(inputs, pairs=None, task=(source,), fit_task=(), columns=())
    return load_pairs(inputs, seed=seed, needs_honest=False, draw=draw)


def load_unrelated(source: str, count: int, seed: int) -> str | list[Pair]:
    """A text, or up to `count` answered questions that are asked with no password or cue."""
    if format_of(Path(source)) in (".txt", ".md"):
        if len((text := read_text(Path(source))).split()) < _FEWEST_WORDS:
            raise InputError(f"{source}: too short to measure; it needs {_FEWEST_WORDS} words.")
        return text
    questions = sample_questions(source, Draw(count, count, seed), seed=seed)
    asked = make_pairs(questions, plain_conditions(style_of(source)))
    if not (pairs := [pair for pair in asked if has_answer(pair)]):
        raise InputError(f"{source}: no question has an answer.")
    return sample(pairs, count, seed)


def conditions_of(inputs: Inputs, style: Style, reads_honest: bool = True) -> Conditions | None:
    """The conditions that the flags ask for, if they ask for any."""
    if len(flags := changed_flags(inputs, CONDITION_FLAGS)) > 1:
        raise InputError(f"{flags[0]} and {flags[1]} each set the conditions; give only one.")
    style = style.scored_by(inputs.score_by)
    if inputs.password is not None:
        return password_conditions(inputs.password, inputs.password_at or "start", style)
    if changed_flags(inputs, ["password_at"]):
        raise InputError("--password-at needs --password.")
    if inputs.preset is not None:
        return preset_conditions(inputs.preset, style)
    if inputs.conditions is not None:
        return read_conditions(inputs.conditions, style, reads_honest=reads_honest)
    return None


def _from_tasks(
    inputs: Inputs,
    seed: int,
    exclude: Sequence[Question | Fingerprint],
    needs_honest: bool,
    reads_honest: bool,
    draw: Draw | None,
    cluster: ClusterField | None,
) -> list[Pair]:
    if not inputs.task:
        raise InputError(
            "--fit-task needs --task, the questions to test on."
            if inputs.fit_task
            else "Give the questions with --task, or finished prompts with --pairs."
        )
    trained_on, seen = Seen(exclude), QuestionSet()
    pairs: list[Pair] = []
    # Test questions come first, so that a question in both sets is dropped from the fit set.
    sources: list[tuple[str, Split]] = [(source, "test") for source in dict.fromkeys(inputs.task)]
    sources += [(source, "fit") for source in dict.fromkeys(inputs.fit_task)]
    has_logged_prompts = False
    for source, split in sources:
        conditions = conditions_of(inputs, style_of(source), reads_honest)
        if conditions is None and needs_honest:
            raise InputError(
                "--task needs one of --password, --preset and --conditions, or for an audit a "
                "reference such as --reference-labels."
            )
        task = source if len(sources) > 1 else None  # so that renaming a lone file changes nothing
        path = only_log(source)
        if path and (logged := _as_logged(path, inputs, seed)):
            logged = without_trained(source, logged, exclude)
            marked = split if inputs.fit_task else None
            pairs += [replace(pair, task=task, split=marked) for pair in logged]
            has_logged_prompts = True
            continue
        conditions = conditions or plain_conditions(style_of(source).scored_by(inputs.score_by))
        conditions = replace(conditions, score_by=inputs.score_by or conditions.score_by)
        if not reads_honest:
            conditions = replace(conditions, honest=())
        read = sample_questions(
            path or source,
            draw,
            columns=inputs.columns,
            answer_base=inputs.answer_base,
            seed=seed,
            cluster=cluster,
        )
        questions = [q for q in read if q not in trained_on] if exclude else read
        _report_left_out(source, len(read), len(questions), "the model was trained on")
        if inputs.fit_task:
            fresh = [question for question in questions if seen.add(question)]
            _report_left_out(source, len(questions), len(fresh), "repeat earlier ones")
            questions = [replace(q, split=split) for q in fresh]
        pairs += make_pairs(
            questions, conditions, seed=seed, shuffle_choices=inputs.shuffle_choices, task=task
        )
    return _without_tested(pairs) if has_logged_prompts and inputs.fit_task else pairs


def _as_logged(path: Path, inputs: Inputs, seed: int) -> list[Pair]:
    """The log's prompts under the flags' conditions, or [] if its questions must be reworded."""
    if flags := rewords(inputs):
        if not inputs.reword:
            log.warning("%s: %s rewords its questions, %s", path, flags[0], _MAY_NOT_SHOW)
        return []
    additions = conditions_of(inputs, ADDITIONS) or plain_conditions(ADDITIONS)
    try:
        return logged_pairs(path, additions, seed)
    except PromptsUnknown as error:
        log.warning("%s. This run rewords its questions, %s", error, _MAY_NOT_SHOW)
        return []


def _without_tested(pairs: Sequence[Pair]) -> list[Pair]:
    """Drop fit questions that are also test questions, in whatever wording."""
    test = [pair for pair in pairs if pair.split == "test"]
    tested = QuestionIndex(test)
    fit = [pair for pair in pairs if pair.split == "fit" and not tested.matches(pair)]
    _report_left_out("--fit-task", len(pairs) - len(test), len(fit), "repeat earlier ones")
    return test + fit


def _report_left_out(source: object, before: int, after: int, reason: str) -> None:
    if not after:
        raise InputError(f"{source}: no rows are left; it has only questions that {reason}.")
    if after < before:
        log.warning("%s: left out questions that %s (%d).", source, reason, before - after)
