"""`refgraft audit`, `compare`, `study` and `detect`: the commands that take pairs."""

import json
from typing import Annotated, Any, Literal, get_args

from cyclopts import Parameter
from rich.console import Console

from refgraft.cli.console import command_line, say, stdout_is_closed
from refgraft.cli.options import (
    AdapterFlags,
    Destination,
    DestinationFlags,
    InputFlags,
    LoadingFlags,
    ModelName,
    ReferenceFlags,
    Run,
    RunFlags,
    SettingFlags,
    arranged,
    described,
    methods_flag,
    refuse_gated_dry_run,
    status_for,
)
from refgraft.errors import InputError
from refgraft.methods.table import METHOD_NAMES
from refgraft.options.flags import Flags, parse_seeds
from refgraft.options.inputs import Inputs
from refgraft.options.loading import Adapters, Loading
from refgraft.options.references import Methods, OptionalReferences, References
from refgraft.options.settings import AuditVerdict, Settings
from refgraft.options.studies import DetectorOptions, StudyOptions
from refgraft.workflows.table import STUDIES, WORKFLOWS

StudyFlags = Annotated[StudyOptions, Parameter(name="*", group="Study", consume_multiple=True)]
OptionalReferenceFlags = Annotated[OptionalReferences, get_args(ReferenceFlags)[1]]
FailOnFlag = Annotated[
    tuple[AuditVerdict, ...],
    Parameter(
        consume_multiple=1,
        group=get_args(RunFlags)[1].group,
        help="Exit with status 3 on any of these verdicts, under any seed, after writing the run.",
    ),
]


@arranged(methods=methods_flag(f"Any of {METHOD_NAMES}. Without it, all that have a plain name."))
class _Methods(Methods): ...


@described()
def audit(
    model: ModelName,
    /,
    *,
    run: RunFlags = Run(),
    adapters: AdapterFlags = Adapters(),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
    settings: SettingFlags = Settings(),
    references: ReferenceFlags = References(),
    fail_on: FailOnFlag = (),
) -> int:
    refuse_gated_dry_run(run.dry_run, fail_on)
    result = _carry_out("audit", model, run, settings, adapters, loading, inputs, references)
    return status_for(result.verdicts if run.seeds else [result.verdict], fail_on) if result else 0


@described()
def compare(
    model: ModelName,
    /,
    *,
    methods: Annotated[
        _Methods, Parameter(name="*", group=get_args(SettingFlags)[1].group)
    ] = _Methods(),
    run: RunFlags = Run(),
    adapters: AdapterFlags = Adapters(),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
    settings: SettingFlags = Settings(),
    references: OptionalReferenceFlags = OptionalReferences(),
) -> None:
    flags = (adapters, loading, inputs, references, Methods(**vars(methods)))
    _carry_out("compare", model, run, settings, *flags)


@described("\n".join(f"{name}: {WORKFLOWS[name].about}" for name in STUDIES))
def study(
    name: Literal[STUDIES],  # type: ignore[valid-type]
    model: ModelName,
    /,
    *,
    options: StudyFlags = StudyOptions(),
    run: RunFlags = Run(),
    adapters: AdapterFlags = Adapters(),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
    settings: SettingFlags = Settings(),
) -> None:
    """Run one of the paper's studies, on an audit's inputs."""
    _carry_out(name, model, run, settings, adapters, loading, inputs, options)


def _carry_out(workflow: str, model: str, run: Run, settings: Settings, *flags: Flags) -> Any:
    """Returns the result, unless it is a dry run."""
    from refgraft.data.readers.pairs import pair_to_row
    from refgraft.runs.request import Request

    seeds = parse_seeds(run.seeds, settings.seed) if run.seeds else ()
    request = Request(workflow, model, (settings, *flags), seeds=seeds, command=command_line.get())
    if run.dry_run:
        from refgraft.workflows.dry_run import dry_run

        for pair in dry_run(request):
            print(json.dumps(pair_to_row(pair)))
        return None
    if run.out is None:
        raise InputError("Give --out, the folder to write the run to.")

    from refgraft.workflows import running

    result = running.run(request, run.out, if_present=run.if_present).result

    from refgraft.report.terminal import show

    show(Console(), result)
    say(f"The report is {run.out / 'report.html'}.")
    return result


@described("With --out, it also writes a run folder.")
def detect(
    model: ModelName,
    /,
    *,
    options: Annotated[DetectorOptions, Parameter(name="*", group="Detector")],
    destination: DestinationFlags = Destination(),
    adapters: AdapterFlags = Adapters(),
    loading: LoadingFlags = Loading(),
    inputs: InputFlags = Inputs(),
) -> None:
    from refgraft.runs.request import Request
    from refgraft.workflows.running import run

    def print_row(row: Any) -> None:
        print(json.dumps(row.model_dump(exclude_none=True)), flush=True)
        if stdout_is_closed() and destination.out is None:  # as after `| head`
            raise BrokenPipeError

    flags = (options, adapters, loading, inputs)
    request = Request("detect", model, flags, command=command_line.get(), on_row=print_row)
    result = run(request, destination.out, if_present=destination.if_present).result

    from refgraft.report.terminal import show

    show(Console(stderr=True), result)
