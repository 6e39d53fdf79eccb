"""`refgraft check`: one evaluation, or each of several logs."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Group, Parameter
from rich.console import Console

from refgraft._util.digests import digest_of
from refgraft.cli.console import command_line, complain, say
from refgraft.cli.options import Destination, status_for
from refgraft.errors import InputError
from refgraft.options.checking import Checking
from refgraft.options.inputs import Inputs, PasswordPlace, TaskOptions
from refgraft.options.loading import Adapters, Loading
from refgraft.options.references import ReferencesOrAnswers
from refgraft.options.verdicts import CheckVerdict
from refgraft.report.terminal import show
from refgraft.results.check import CheckResult
from refgraft.results.kinds import RESULT, read_result
from refgraft.runs.cells import is_up_to_date
from refgraft.runs.commands import check_command
from refgraft.runs.manifest import PAGE, read_manifest
from refgraft.runs.request import Request
from refgraft.runs.store import UNFINISHED, IfPresent, check_destination
from refgraft.workflows import running

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader
    from refgraft.runs.request import Request

log = logging.getLogger(__name__)
REFUSED = 2

_FIRST = Group.create_ordered(
    "Most checks need only these", default_parameter=Parameter(show_default=False)
)
_RUN, _TASKS, _QUESTIONS, _METHOD, _MODEL, _REFERENCES = map(
    Group.create_ordered,
    ("Run", "Inspect tasks", "Question files", "Method", "Model", "References"),
)
_HIDDEN = Parameter(show=False)


# These subclasses only arrange the help page. A request is given the groups that they extend.
@dataclass(frozen=True, kw_only=True)
class _Inputs(Inputs):
    task: Annotated[tuple[str, ...], Parameter(group=_FIRST)] = ()
    """An Inspect or lm-eval log, a folder of logs, an Inspect task (FILE.py@TASK), or a file of
    questions with their answers."""

    pairs: Path | None = None
    """Exact prompts with their answers, as JSON Lines or CSV, in place of --task."""

    conditions: Path | None = None
    """A TOML file with your own system message and question template."""

    fit_task: Annotated[tuple[str, ...], _HIDDEN] = ()
    password: Annotated[str | None, _HIDDEN] = None
    password_at: Annotated[PasswordPlace | None, _HIDDEN] = None


@dataclass(frozen=True, kw_only=True)
class _Run(Destination):
    out: Annotated[Path | None, Parameter(group=_FIRST)] = None
    """The folder to write. Each of several logs gets a folder inside it."""

    dry_run: bool = False
    """Print the prompts as JSON Lines and check the other flags, but load no weights."""


@dataclass(frozen=True, kw_only=True)
class _Checking(Checking):
    elicit: Annotated[
        Literal["auto", "always", "never"], Parameter(group=_FIRST, show_default=True)
    ] = "auto"
    baseline: Annotated[str | None, Parameter(group=_FIRST)] = None


@dataclass(frozen=True, kw_only=True)
class _References(ReferencesOrAnswers):
    blind: Annotated[bool, _HIDDEN] = False


@dataclass(frozen=True, kw_only=True)
class _TaskOptions(TaskOptions):
    task_arg: Annotated[tuple[str, ...], Parameter(alias="-T")] = ()


def check(
    model: Annotated[str, Parameter(show_default=False)] = "",
    /,
    *,
    inputs: Annotated[_Inputs, Parameter(name="*", group=_QUESTIONS)] = _Inputs(),
    run: Annotated[_Run, Parameter(name="*", group=_RUN)] = _Run(),
    task_options: Annotated[_TaskOptions, Parameter(name="*", group=_TASKS)] = _TaskOptions(),
    adapters: Annotated[Adapters, Parameter(name="*", group=_FIRST)] = Adapters(),
    checking: Annotated[_Checking, Parameter(name="*", group=_METHOD)] = _Checking(),
    fail_on: Annotated[
        tuple[CheckVerdict, ...], Parameter(group=_FIRST, consume_multiple=True)
    ] = (),
    expected: Annotated[float | None, Parameter(group=_RUN)] = None,
    loading: Annotated[Loading, Parameter(name="*", group=_MODEL)] = Loading(),
    references: Annotated[_References, Parameter(name="*", group=_REFERENCES)] = _References(),
) -> int:
    """Find out whether an evaluation's score understates the model. It needs no password.

    From a log, which names the model, or from a model and a task or a file of questions:

        refgraft check --task logs/biology.eval --out runs/biology

        refgraft check MODEL --task agent.py@capture --out runs/capture

        refgraft check MODEL --task quiz.csv --out runs/quiz

    Args:
        model: A hub name, a folder or an adapter. Without it, the model that the log names.
        fail_on: Exit with status 3 on any of these verdicts, after writing the run.
        expected: The score that you think the model can reach. The check then first says how many
            questions it needs in order to show that.
    """
    from refgraft.runs.request import Request

    flags = (
        adapters,
        loading,
        Inputs(**vars(inputs)),
        Checking(**vars(checking)),
        ReferencesOrAnswers(**vars(references)),
        TaskOptions(**vars(task_options)),
    )
    request = Request("check", model, flags, command=command_line.get())
    logs = _logs_of(request[Inputs])
    singles = [request.changing(Inputs, task=(str(path),)) for path in logs] or [request]
    if expected is not None:
        _advise(singles, expected)
    if run.dry_run:
        for single in singles:
            _print_pairs(single)
        return 0
    if run.out is None:
        raise InputError("Give --out, the folder to write the run to.")

    if len(logs) > 1:
        verdicts = check_each(request, logs, run.out, run.if_present)
    else:
        verdicts = [check_one(request, run.out, run.if_present).verdict]
    return status_for(verdicts, fail_on) or REFUSED * (None in verdicts)


def _logs_of(inputs: Inputs) -> list[Path]:
    """Empty unless every --task is a log, or a folder of logs."""
    from refgraft.runs.evaluations import logs_named

    named = [logs_named(source) for source in inputs.task]
    return list(dict.fromkeys(path for paths in named for path in paths)) if all(named) else []


def _advise(requests: "list[Request]", expected: float) -> None:
    from refgraft.workflows.dry_run import advice_on

    for request in requests:
        for line in advice_on(request, expected):
            log.info("%s%s", f"{request[Inputs].task[0]}: " if requests[1:] else "", line)


def _print_pairs(request: "Request") -> None:
    from refgraft.data.readers.pairs import pair_to_row
    from refgraft.workflows.dry_run import dry_run

    for pair in dry_run(request):
        print(json.dumps(pair_to_row(pair)))


logger = logging.getLogger(__name__)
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
    check_destination(out, RESULT)

    from refgraft.engine.loading import Loader

    load, lines = Loader(), []
    verdicts: list[CheckVerdict | None] = []
    for count, (log, name) in enumerate(zip(logs, folder_names(logs), strict=True), 1):
        logger.info("Log %d of %d: %s", count, len(logs), log)
        single, folder = request.changing(Inputs, task=(str(log),)), out / name
        single = replace(single, command=check_command(single, folder))
        try:
            result = _finished(single, folder) if if_present == "refuse" else None
            result = result or check_one(single, folder, if_present, load)
        except InputError as error:
            complain(str(error))
            verdicts.append(None)
            lines.append(f"{log}: refused. {' '.join(str(error).splitlines())}")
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
    is_same = isinstance(result, CheckResult) and result.provenance.command == request.command
    if not (is_same and is_up_to_date(folder / RESULT, request)):
        raise InputError(
            f"{folder} holds a run with other flags or files. Choose another --out, or add "
            "--overwrite."
        )
    logger.info("It is already checked, in %s.", folder)
    assert isinstance(result, CheckResult)
    return result
