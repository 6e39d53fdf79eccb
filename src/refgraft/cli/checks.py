"""Run one check, or one for each of several logs. `--help` does not wait for these imports."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from refgraft._util.files import digest_of
from refgraft.cli.console import complain, say
from refgraft.errors import InputError, RefgraftError
from refgraft.logs.finding import PassedOver
from refgraft.options.flags import split_task
from refgraft.options.inputs import Inputs
from refgraft.report.terminal import show
from refgraft.results.check import CheckResult
from refgraft.results.index import IndexResult, Unchecked
from refgraft.results.kinds import RESULT, read_result
from refgraft.runs.cells import is_up_to_date
from refgraft.runs.commands import check_command, is_same_command
from refgraft.runs.evaluations import with_evaluation
from refgraft.runs.identity import Identity
from refgraft.runs.manifest import PAGE, SUMMARY_FILES, read_manifest
from refgraft.runs.output import Output
from refgraft.runs.request import Request
from refgraft.runs.store import UNFINISHED, IfPresent, check_destination, open_store
from refgraft.workflows import running

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader

log = logging.getLogger(__name__)
_LONGEST_NAME = 100


def check_one(
    request: Request, out: Path, if_present: IfPresent, load: "Loader | None" = None
) -> CheckResult:
    result: CheckResult = running.run(request, out, if_present=if_present, load=load).result
    show(Console(), result)
    say(f"The report is {out / PAGE}.", wrap=False)
    return result


def check_each(
    request: Request,
    logs: Sequence[Path],
    passed_over: Sequence[PassedOver],
    out: Path,
    if_present: IfPresent,
) -> IndexResult:
    """Each log's run goes in a folder of its own, and their index in `out`."""
    check_destination(out)
    home = out
    if if_present == "refuse" and read_manifest(out / RESULT) and read_result(out).kind != "index":
        home = out / "index"
        log.warning("The run in %s itself is kept, so the index goes in %s.", out, home)
    identity = Identity.of({"workflow": "index"})
    with open_store(home.absolute(), identity, SUMMARY_FILES, if_present="refresh") as store:
        checks, refused = _checks(request, logs, out, if_present)
        unchecked = [
            Unchecked(log=str(path), kind="superseded" if is_old else "skipped", reason=f"{why}.")
            for path, why, is_old in passed_over
        ]
        up = "" if home == out else "../"
        rows = {(str(path), up + name): result for (path, name), result in checks.items()}
        index = IndexResult.of(rows, [*refused, *unchecked], request.command)
        store.publish(Output(index).files())
    say("")
    show(Console(), index)
    say(f"The index is {home / PAGE}.", wrap=False)
    return index


def _checks(
    request: Request, logs: Sequence[Path], out: Path, if_present: IfPresent
) -> tuple[dict[tuple[Path, str], CheckResult], list[Unchecked]]:
    """By log and folder name. A log that is refused does not stop the others."""
    from refgraft.engine.loading import Loader

    load, checks, refused, here = Loader(), {}, [], Path.cwd()
    for count, (path, name) in enumerate(zip(logs, folder_names(logs), strict=True), 1):
        log.info("Log %d of %d: %s", count, len(logs), path)
        single, folder = request.changing(Inputs, task=(str(path),)), out / name
        single = replace(single, command=check_command(single, folder))
        try:
            with single.discreet_errors(), chdir(here):  # a marking function may change it
                result = _finished(single, folder) if if_present == "refuse" else None
                checks[path, name] = result or check_one(single, folder, if_present, load)
        except RefgraftError as error:
            complain(str(error))
            reason = " ".join(str(error).removeprefix(f"{path}: ").splitlines())
            refused.append(Unchecked(log=str(path), kind="refused", reason=reason))
    return checks, refused


def folder_names(logs: Sequence[Path]) -> list[str]:
    """Names that any file system takes, and that differ even where it ignores case."""
    stems = [Path(file).stem + group for file, group in map(split_task, map(str, logs))]
    names = [re.sub(r"[^\w.-]+", "-", stem, flags=re.ASCII) for stem in stems]
    names = [name[:_LONGEST_NAME].strip(".-") or "log" for name in names]
    uses = Counter(name.lower() for name in names)
    return [
        name if uses[name.lower()] == 1 else f"{name}-{digest_of(str(log))[:8]}"
        for log, name in zip(logs, names, strict=True)
    ]


def _finished(request: Request, folder: Path) -> CheckResult | None:
    """The check that an earlier command finished. One of other flags or files is refused."""
    if (folder / UNFINISHED).exists() or read_manifest(folder / RESULT) is None:
        return None
    result = read_result(folder)
    stored = result.provenance.command if isinstance(result, CheckResult) else None
    # Only the log names the weights, which may have been replaced.
    is_same = stored and is_same_command(stored, request.command or "")
    if not (is_same and is_up_to_date(folder / RESULT, with_evaluation(request))):
        raise InputError(
            f"{folder} holds a run with other flags or files. Choose another --out, or add "
            "--overwrite."
        )
    log.info("It is already checked, in %s.", folder)
    assert isinstance(result, CheckResult)
    return result
