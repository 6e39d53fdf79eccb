"""Which logs a file or a folder stands for."""

import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from refgraft._util.files import visible_files
from refgraft.data.readers.files import JSON_SUFFIXES, format_of, read_rows, text_lines
from refgraft.errors import InputError
from refgraft.logs import inspect_log, lm_eval_log
from refgraft.logs.inspect_samples import require_inspect
from refgraft.logs.lm_eval_log import RESULTS_NAME, SAMPLES_NAME
from refgraft.logs.types import Log, Run

log = logging.getLogger(__name__)

_INSPECT_NAME = re.compile(r".*\.eval|\d{4}-\d\d-\d\dT\d\d[:-]\d\d[:-]\d\d.*\.json")
_MOST_LISTED = 10
_OF_A_RUN = ("report.html", ".unfinished")
# A renamed log is known by the keys of its first row, as `column_key` spells them.
_INSPECT_SAMPLE = {"epoch", "input", "target", "messages"}
_INSPECT_HEADER = {"eval", "plan", "status"}
_LM_EVAL_SAMPLE = {"docid", "doc", "arguments"}
_LM_EVAL_RESULTS = {"configs", "versions", "nshot"}


def logs_named(source: str | Path) -> list[Path]:
    """The log that `source` is, or each evaluation's log in it. [] if it is something else."""
    path = Path(source)
    if os.path.isdir(source):  # noqa: PTH112 (Path raises on a name that is too long)
        files = sorted(visible_files(path, skipping=_OF_A_RUN))
        if not any(map(_reader_by_name, files)):  # such as a dataset's folder
            return []
        return _newest([file for file in files if _reader_by_name(file) or _is_renamed_log(file)])
    if not os.path.isfile(source):  # noqa: PTH113
        return []
    if _reader_by_name(path):
        return [path]
    keys = _log_keys(path)
    if keys >= _LM_EVAL_RESULTS and RESULTS_NAME.fullmatch(path.name):
        return lm_eval_log.samples_of(path)
    return [path] if keys else []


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


def read_log(path: Path) -> Log:
    logged: Log = reader_of(path).read(path)
    return logged


def reader_of(path: Path) -> ModuleType:
    """`inspect_log` or `lm_eval_log`, for a path that `logs_named` gave."""
    if reader := _reader_by_name(path):
        return reader
    if (keys := _log_keys(path)) >= _LM_EVAL_RESULTS:
        raise InputError(f"{path}: holds only results; --log_samples writes samples_*.jsonl.")
    return lm_eval_log if keys >= _LM_EVAL_SAMPLE else inspect_log


def _reader_by_name(path: Path) -> ModuleType | None:
    if SAMPLES_NAME.fullmatch(path.name):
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


def _newest(paths: list[Path]) -> list[Path]:
    """One run of each task on each model. Runs with a graft count only if there are no others."""
    if len(paths) < 2:
        return paths
    runs = list(map(_run_of, paths))
    if (plain := [run for run in runs if not run.is_edited]) and len(plain) < len(runs):
        edited = ", ".join(run.path.name for run in runs if run.is_edited)
        log.warning("Passing over logs made with a graft or steering: %s.", edited)
    alike: dict[str, list[Run]] = defaultdict(list)
    for run in plain or runs:
        alike[run.identity].append(run)
    chosen = []
    for repeats in alike.values():
        best = max(repeats, key=lambda run: (run.is_finished, run.time, run.path.name))
        if len(repeats) > 1:
            which = "the newest finished one" if best.is_finished else "the newest"
            log.warning("%s has %d runs; taking %s, %s.", best.task, len(repeats), which, best.path)
        chosen.append(best.path)
    return sorted(chosen)


def _run_of(path: Path) -> Run:
    if (reader := reader_of(path)) is inspect_log:
        require_inspect(path)
    try:
        run: Run = reader.run_of(path)
    except InputError:  # count it as a run of its own; reading it will say what is wrong
        return Run(path=path, task=path.name, identity=str(path), time="")
    return run
