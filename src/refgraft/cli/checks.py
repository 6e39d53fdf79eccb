"""Run one check, or one for each of several logs. `--help` does not wait for these imports."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from refgraft._util.files import digest_of
from refgraft.cli.console import complain, say
from refgraft.errors import InputError, RefgraftError
from refgraft.options.inputs import Inputs
from refgraft.options.settings import CheckVerdict
from refgraft.report.terminal import show
from refgraft.results.check import CheckResult
from refgraft.results.kinds import RESULT, read_result
from refgraft.runs.cells import is_up_to_date
from refgraft.runs.commands import check_command, is_same_command
from refgraft.runs.evaluations import with_evaluation
from refgraft.runs.manifest import PAGE, read_manifest
from refgraft.runs.request import Request
from refgraft.runs.store import UNFINISHED, IfPresent, check_destination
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
    request: Request, logs: Sequence[Path], out: Path, if_present: IfPresent
) -> list[CheckVerdict | None]:
    """Each log's verdict, or None for one that was refused."""
    check_destination(out)
    if read_manifest(out / RESULT):
        log.warning("The run in %s itself is kept. Each log gets a folder inside it.", out)

    from refgraft.engine.loading import Loader

    load, lines = Loader(), []
    verdicts: list[CheckVerdict | None] = []
    for count, (path, name) in enumerate(zip(logs, folder_names(logs), strict=True), 1):
        log.info("Log %d of %d: %s", count, len(logs), path)
        single, folder = request.changing(Inputs, task=(str(path),)), out / name
        single = replace(single, command=check_command(single, folder))
        try:
            result = _finished(single, folder) if if_present == "refuse" else None
            result = result or check_one(single, folder, if_present, load)
        except RefgraftError as error:
            complain(str(error))
            verdicts.append(None)
            lines.append(f"{path}: refused. {' '.join(str(error).splitlines())}")
        else:
            verdicts.append(result.verdict)
            lines.append(f"{folder}: {result.verdict}. {result.summary}")
    say("")
    for line in lines:
        say(line, wrap=False)
    say(
        "These verdicts are not corrected for their number: the more logs are checked, the "
        "likelier it is that one is flagged by chance."
    )
    return verdicts


def folder_names(logs: Sequence[Path]) -> list[str]:
    """Names that any file system takes, and that differ even where it ignores case."""
    names = [re.sub(r"[^\w.-]+", "-", log.stem, flags=re.ASCII) for log in logs]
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
