"""The one way from a request to a finished run: plan it, run it, and store it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from refgraft._util.checkpoints import Checkpoints
from refgraft.errors import InputError
from refgraft.options.loading import Adapters, Loading
from refgraft.options.settings import Checking, Settings
from refgraft.results.kinds import RESULT, parse_result
from refgraft.results.records import Outcome
from refgraft.results.summaries import SeedsResult
from refgraft.results.warnings import with_warnings
from refgraft.runs.evaluations import GIVE_THE_MODEL, with_evaluation
from refgraft.runs.identity import Identity
from refgraft.runs.manifest import SUMMARY_FILES, seed_folder
from refgraft.runs.output import Output
from refgraft.runs.questions import with_pairs
from refgraft.runs.request import Request
from refgraft.runs.store import IfPresent, check_destination, open_store
from refgraft.workflows.table import WORKFLOWS

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader
    from refgraft.runs.plan import AnyPlan

log = logging.getLogger(__name__)


def run(
    request: Request,
    out: str | Path | None = None,
    *,
    if_present: IfPresent = "refuse",
    load: "Loader | None" = None,
) -> Output:
    """With `out`, the run resumes from that folder and is written to it."""
    with request.discreet_errors():
        return _run(request, out, if_present, load)


def _run(
    request: Request, out: str | Path | None, if_present: IfPresent, load: "Loader | None"
) -> Output:
    workflow = WORKFLOWS[request.workflow]
    # A user's marking function may change the directory.
    folder = None if out is None else Path(out).absolute()
    if out is not None:
        check_destination(Path(out), workflow.marker if if_present == "refuse" else None)
    if Checking in workflow.flags:
        request = replace(with_evaluation(request), out=None if out is None else Path(out))
    # One seed's questions are in memory at a time.
    requests = (request.changing(Settings, seed=seed) for seed in request.seeds)
    with_questions = (
        with_pairs(seeded) if Settings in workflow.flags else seeded
        for seeded in (requests if request.seeds else [request])
    )
    first = next(with_questions)

    # torch takes seconds to import, so bad files are refused before this point.
    from refgraft.engine.loading import Loader
    from refgraft.engine.sources import Source
    from refgraft.runs.memory import announce_memory

    with_model = located(request)
    model, name = with_model.model, with_model.model_name
    plans = [
        plan_of(replace(seeded, model=model, model_name=name))
        for seeded in chain([first], with_questions)
    ]
    del first
    plan = _SeedsPlan(request, plans) if request.seeds else plans[0]

    def work(checkpoints: Checkpoints) -> Output:
        if isinstance(model, Source):
            announce_memory(model, plans[0])
        if request.seeds:
            return _run_seeds(request, plans, load or Loader(), checkpoints)
        return _run_plan(request, plan, load or Loader(), checkpoints)

    if folder is None:
        return work(Checkpoints())
    identity = Identity.of_run(request, plan.identity, getattr(plan, "task_files", ()))
    inputs = request.named_files()
    with open_store(folder, identity, plan.files, if_present=if_present, inputs=inputs) as store:
        output = work(store.checkpoints if plan.can_resume else Checkpoints())
        store.publish(output.files(request.redacts))
    return output


def _run_plan(
    request: Request, plan: "AnyPlan", load: "Loader", checkpoints: Checkpoints
) -> Output:
    module, function = _entry_point(request)
    output: Output = getattr(module, function)(plan, load, checkpoints)
    if isinstance(output.result, Outcome):
        return replace(output, result=with_warnings(output.result, output.samples))
    return output


@dataclass(frozen=True)
class _SeedsPlan:
    """One run for each seed, each in a folder of its own, under one summary."""

    request: Request
    plans: "Sequence[AnyPlan]"

    @property
    def files(self) -> Sequence[str]:
        folders, inner = map(seed_folder, self.request.seeds), self.plans[0].files
        return [*SUMMARY_FILES, *(f"{folder}/{name}" for folder in folders for name in inner)]

    @property
    def identity(self) -> dict[str, object]:
        parts = [plan.identity for plan in self.plans]
        return {name: [part[name] for part in parts] for name in parts[0]}

    @property
    def can_resume(self) -> bool:
        """Finished seeds are kept even where one seed's own stages cannot be."""
        return isinstance(self.request.model, str) and not self.request.has_marking_function


def _run_seeds(
    request: Request, plans: "Sequence[AnyPlan]", load: "Loader", checkpoints: Checkpoints
) -> Output:
    def files_of(plan: "AnyPlan", stages: Checkpoints) -> dict[str, bytes]:
        output = _run_plan(request, plan, load, stages if plan.can_resume else Checkpoints())
        return output.files(request.redacts)

    results = {}
    files: dict[str, bytes] = {}
    for seed, plan in zip(request.seeds, plans, strict=True):
        log.info("Seed %d", seed)
        written = checkpoints.files_from(seed_folder(seed), partial(files_of, plan))
        results[seed] = parse_result(written[RESULT])
        files |= {f"{seed_folder(seed)}/{name}": data for name, data in written.items()}
    return Output(with_warnings(SeedsResult.of(results)), other_files=files)


def located(request: Request) -> Request:
    """The request with its model found and checked, but not loaded."""
    if not isinstance(request.model, str):
        return request

    from refgraft.engine.sources import locate

    try:
        source = locate(request.model, request[Adapters].adapter, **asdict(request[Loading]))
    except InputError as error:
        logged = request.evaluation and request.evaluation.model
        if not logged or logged.name != request.model:
            raise
        adapters = " Give any adapter with --adapter." if logged.adapters else ""
        raise InputError(f"{error} The log names it. {GIVE_THE_MODEL}{adapters}") from error
    return replace(request, model=source, model_name=request.model)


def plan_of(request: Request) -> "AnyPlan":
    from refgraft.runs.plan import Plan

    plan: AnyPlan = getattr(_entry_point(request)[0], "plan", Plan.of)(request)
    return plan


def _entry_point(request: Request) -> tuple[ModuleType, str]:
    module, _, function = WORKFLOWS[request.workflow].module.partition(":")
    return import_module(f"refgraft.workflows.{module}"), function or "run"
