"""Which logs a file or a folder stands for."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from refgraft.data.readers.files import JSON_SUFFIXES, format_of, read_rows, text_lines
from refgraft.errors import InputError
from refgraft.logs import inspect_log, lm_eval_log
from refgraft.logs.inspect_samples import require_inspect
from refgraft.logs.lm_eval_results import (
    RESULTS_NAME,
    SAMPLES_NAME,
    is_group,
    logs_with,
    samples_beside,
)
from refgraft.logs.types import Log, Run

log = logging.getLogger(__name__)

_INSPECT_NAME = re.compile(r".*\.eval|\d{4}-\d\d-\d\dT\d\d[:-]\d\d[:-]\d\d.*\.json")
_MOST_LISTED = 10
# A renamed log is known by the keys of its first row, as `column_key` spells them.
_INSPECT_SAMPLE = {"epoch", "input", "target", "messages"}
_INSPECT_HEADER = {"eval", "plan", "status"}
_LM_EVAL_SAMPLE = {"docid", "doc", "arguments"}
_LM_EVAL_RESULTS = {"configs", "versions", "nshot"}
_NO_SAMPLES = "holds only results; --log_samples writes samples_*.jsonl"


class PassedOver(NamedTuple):
    path: Path
    reason: str
    is_superseded: bool = False  # by a later run that finished, so nothing goes unchecked


class Found(NamedTuple):
    logs: list[Path]
    passed_over: list[PassedOver]


def logs_named(source: str | Path) -> list[Path]:
    """The log that `source` is, or each evaluation's log in it. [] if it is something else."""
    logs, passed_over = search(source)
    for path, reason, _ in passed_over:
        log.warning("Passing over %s: %s.", path, reason)
    return logs


def search(source: str | Path) -> Found:
    path = Path(source)
    if os.path.isdir(source):  # noqa: PTH112 (Path raises on a name that is too long)
        return _in_folder(path)
    if not os.path.isfile(source):  # noqa: PTH113
        return Found([path] if is_group(source) else [], [])
    if _reader_by_name(path):
        return Found([path], [])
    keys = _log_keys(path)
    if keys >= _LM_EVAL_RESULTS and RESULTS_NAME.fullmatch(path.name):
        if not (found := _with_results([path])).logs:
            raise InputError(f"{path}: {_NO_SAMPLES}.")
        return found
    return Found([path] if keys else [], [])


def _in_folder(folder: Path) -> Found:
    files = sorted(_files_under(folder, {folder.resolve()}))
    if not any(map(_reader_by_name, files)):  # such as a dataset's folder
        return Found([], [])
    named = (file for file in files if RESULTS_NAME.fullmatch(file.name))
    results = [file for file in named if _log_keys(file) >= _LM_EVAL_RESULTS]
    logs, lacking = _with_results(results)
    taken = {path for file in results for path in samples_beside(file).values()}
    others = (file for file in files if file not in taken)
    logs += [file for file in others if _reader_by_name(file) or _is_renamed_log(file)]
    newest, older = _newest(logs)
    return Found(newest, [*lacking, *older])


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Linked folders too, each once. A run's folder holds the logs of its own passes."""
    for path in sorted(folder.glob("[!.]*"), key=Path.is_symlink):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen and not _is_a_run(path):
            seen.add(path.resolve())
            yield from _files_under(path, seen)


def _is_a_run(folder: Path) -> bool:
    is_finished = (folder / "result.json").exists() and (folder / "report.html").exists()
    return is_finished or (folder / ".unfinished").exists()


def _with_results(paths: Iterable[Path]) -> Found:
    """A group's tasks are one log."""
    found = Found([], [])
    for path in paths:
        try:
            logs, missing = logs_with(path)
        except InputError:  # reading each of its samples files will say what is wrong
            logs, missing = list(samples_beside(path).values()), []
        found.logs.extend(logs)
        if missing or not logs:
            reason = f"the samples of {', '.join(missing[:_MOST_LISTED])} are not beside it"
            found.passed_over.append(PassedOver(path, reason if logs else f"it {_NO_SAMPLES}"))
    return found


def _is_renamed_log(path: Path) -> bool:
    keys = _log_keys(path)
    return keys >= _INSPECT_HEADER or keys >= _LM_EVAL_SAMPLE


def only_log(source: str | Path) -> Path | None:
    """The one log that `source` names, if it names any."""
    paths = logs_named(source)
    if len(paths) > 1:
        names = ", ".join(os.path.relpath(path, source) for path in paths[:_MOST_LISTED])
        more = f" and {len(paths) - _MOST_LISTED} more" if len(paths) > _MOST_LISTED else ""
        raise InputError(f"{source}: holds {len(paths)} logs; name one of {names}{more}.")
    return paths[0] if paths else None


def read_log(path: Path, scorer: str | None = None) -> Log:
    logged: Log = reader_of(path).read(path, scorer)
    return logged


def reader_of(path: Path) -> ModuleType:
    """`inspect_log` or `lm_eval_log`, for a path that `logs_named` gave."""
    if reader := _reader_by_name(path):
        return reader
    if (keys := _log_keys(path)) >= _LM_EVAL_RESULTS:
        raise InputError(f"{path}: {_NO_SAMPLES}.")
    return lm_eval_log if keys >= _LM_EVAL_SAMPLE else inspect_log


def _reader_by_name(path: Path) -> ModuleType | None:
    if SAMPLES_NAME.fullmatch(path.name) or is_group(path):
        return lm_eval_log
    return inspect_log if _INSPECT_NAME.fullmatch(path.name) else None


def _log_keys(path: Path) -> set[str]:
    """The keys of the file's first row, if it is a log."""
    if format_of(path) not in JSON_SUFFIXES:
        return set()
    try:
        if next(text_lines(path), "").lstrip().startswith("["):  # spares parsing a large array
            return set()
        first = next(read_rows(path, lambda _: None, trim=False))
    except InputError:  # reading it as questions will say what is wrong with it
        return set()
    kinds = (_INSPECT_SAMPLE, _INSPECT_HEADER, _LM_EVAL_SAMPLE, _LM_EVAL_RESULTS)
    return set(first.cells) if any(first.cells.keys() >= keys for keys in kinds) else set()


def _newest(paths: list[Path]) -> Found:
    """One run of each task on each model. Runs with a graft count only if there are no others."""
    if len(paths) < 2:
        return Found(paths, [])
    runs, passed_over = list(map(_run_of, paths)), []
    if plain := [run for run in runs if not run.is_edited]:
        reason = "it was made with a graft or steering"
        passed_over = [PassedOver(run.path, reason) for run in runs if run.is_edited]
    alike: dict[str, list[Run]] = defaultdict(list)
    for run in plain or runs:
        alike[run.identity].append(run)
    chosen = []
    for repeats in alike.values():
        best = max(repeats, key=lambda run: (run.is_finished, run.time, run.path.name))
        chosen.append(best.path)
        passed_over += [
            PassedOver(run.path, f"{best.path.name} is a later run of it", is_superseded=True)
            if run.time <= best.time
            else PassedOver(run.path, f"it did not finish, and the earlier {best.path.name} did")
            for run in repeats
            if run is not best
        ]
    return Found(sorted(chosen), passed_over)


def _run_of(path: Path) -> Run:
    if (reader := reader_of(path)) is inspect_log:
        require_inspect(path)
    try:
        run: Run = reader.run_of(path)
    except InputError:  # count it as a run of its own; reading it will say what is wrong
        return Run(path=path, task=path.name, identity=str(path), time="")
    return run
