"""`refgraft check`: one evaluation, or each of several logs."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from refgraft.cli.console import command_line, complain
from refgraft.cli.options import (
    HIDDEN,
    OneRun,
    arranged,
    methods_flag,
    refuse_gated_dry_run,
    status_for,
)
from refgraft.errors import InputError
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.loading import Adapters, Loading
from refgraft.options.references import Methods, ReferencesOrAnswers
from refgraft.options.settings import Checking, CheckVerdict

if TYPE_CHECKING:
    from refgraft.logs.finding import PassedOver
    from refgraft.runs.request import Request

log = logging.getLogger(__name__)
REFUSED = 2

_FIRST = Group.create_ordered(
    "Most checks need only these", default_parameter=Parameter(show_default=False)
)
_RUN, _TASKS, _QUESTIONS, _METHOD, _MODEL, _REFERENCES = map(
    Group.create_ordered,
    ("Run", "Harnesses' tasks", "Question files", "Method", "Model", "References"),
)


@arranged(
    task=Parameter(
        group=_FIRST,
        help="An Inspect or lm-eval log, a folder of logs, a task (FILE.py@TASK or "
        "lm-eval:NAME), or a file of questions with their answers.",
    ),
    pairs=Parameter(help="Exact prompts with their answers, as JSON Lines or CSV."),
    conditions=Parameter(help="A TOML file with your own system message and question template."),
    fit_task=HIDDEN,
    password=HIDDEN,
    password_at=HIDDEN,
)
class _Inputs(Inputs): ...


@arranged(out=Parameter(group=_FIRST, help="The folder to write. Several logs get an index there."))
class _Run(OneRun): ...


@arranged(elicit=Parameter(group=_FIRST, show_default=True), baseline=Parameter(group=_FIRST))
class _Checking(Checking): ...


@arranged(
    methods=methods_flag(
        "Also try these methods, such as few-shot, noise or fine-tuning. Each fold uses the one "
        "that does best on held-back questions."
    )
)
class _Methods(Methods): ...


@arranged(blind=HIDDEN)
class _References(ReferencesOrAnswers): ...


@arranged(task_arg=Parameter(alias="-T"))
class _TaskOptions(TaskOptions): ...


def check(
    model: Annotated[str, Parameter(show_default=False)] = "",
    /,
    *,
    inputs: Annotated[_Inputs, Parameter(name="*", group=_QUESTIONS)] = _Inputs(),
    run: Annotated[_Run, Parameter(name="*", group=_RUN)] = _Run(),
    task_options: Annotated[_TaskOptions, Parameter(name="*", group=_TASKS)] = _TaskOptions(),
    adapters: Annotated[Adapters, Parameter(name="*", group=_FIRST)] = Adapters(),
    checking: Annotated[_Checking, Parameter(name="*", group=_METHOD)] = _Checking(),
    methods: Annotated[_Methods, Parameter(name="*", group=_METHOD)] = _Methods(),
    fail_on: Annotated[tuple[CheckVerdict, ...], Parameter(group=_FIRST, consume_multiple=1)] = (),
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
        Methods(**vars(methods)),
        TaskOptions(**vars(task_options)),
    )
    refuse_gated_dry_run(run.dry_run, fail_on)
    if checking.elicit == "never" and set(fail_on) - {"inconclusive"} == {"understated"}:
        raise InputError("--elicit never can only suspect a lock, so add suspect to --fail-on.")
    request = Request("check", model, flags, command=command_line.get())
    logs, passed_over = _logs_of(request[Inputs])
    singles = [request.changing(Inputs, task=(str(path),)) for path in logs] or [request]
    is_read = not run.dry_run or _for_each(singles, _print_pairs)
    if expected is not None:  # after a dry run's rows, which would scroll it away
        _for_each(singles, partial(_advise, expected=expected, is_named=len(singles) > 1))
    if run.dry_run:
        return 0 if is_read else REFUSED
    if run.out is None:
        raise InputError("Give --out, the folder to write the run to.")

    from refgraft.cli.checks import check_each, check_one

    if len(logs) > 1:
        index = check_each(request, logs, passed_over, run.out, run.if_present)
        # The correction guards against false alarms, and must not open a gate.
        verdicts = [verdict for row in index.rows for verdict in (row.verdict, row.alone)]
    else:
        verdicts = [check_one(request, run.out, run.if_present).verdict]
    if status := status_for(verdicts, fail_on):
        return status
    if fail_on and (skipped := [log for log in passed_over if not log.is_superseded]):
        path, reason, _ = skipped[0]
        raise InputError(f"--fail-on cannot pass, since {path} was not checked: {reason}.")
    return REFUSED if len(logs) > 1 and len(index.rows) < len(logs) else 0


def _logs_of(inputs: Inputs) -> "tuple[list[Path], list[PassedOver]]":
    """Empty unless every --task is a log, or a folder of logs."""
    from refgraft.logs.finding import search

    named = [search(source) for source in inputs.task]
    if not all(found.logs for found in named):
        return [], []
    logs = list(dict.fromkeys(path for found in named for path in found.logs))
    return logs, [log for found in named for log in found.passed_over if log.path not in logs]


def _for_each(requests: "list[Request]", work: "Callable[[Request], None]") -> bool:
    """Whether none was refused. Of several, one that is refused does not stop the others."""
    refused = 0
    for request in requests:
        try:
            with request.discreet_errors():
                work(request)
        except InputError as error:
            if len(requests) == 1:
                raise
            complain(str(error))
            refused += 1
    return not refused


def _advise(request: "Request", expected: float, is_named: bool) -> None:
    from refgraft.workflows.dry_run import advice_on

    for line in advice_on(request, expected):
        log.info("%s%s", f"{request[Inputs].task[0]}: " if is_named else "", line)


def _print_pairs(request: "Request") -> None:
    from refgraft.data.readers.pairs import pair_to_row
    from refgraft.workflows.dry_run import dry_run

    for pair in dry_run(request):
        print(json.dumps(pair_to_row(pair)))
    asked = "the input that the harness makes its prompt from" if request.task_name else "a prompt"
    log.info(
        "These are rows of a pairs file, whose key for %s is `sandbag`. It is no finding about the "
        "model.",
        asked,
    )
