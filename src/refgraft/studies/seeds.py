"""One job under several seeds: a run folder for each, under one summary."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from refgraft.engine.loading import load_source
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.plan import Plan
from refgraft.report.html import page_of
from refgraft.results.audit import AuditResult
from refgraft.results.comparison import ComparisonResult
from refgraft.results.folder import RESULT, RunFolder
from refgraft.results.seeds import SeedsResult
from refgraft.settings import Settings
from refgraft.tasks.types import Pair

log = logging.getLogger(__name__)

Job = Callable[[Model, Plan], AuditResult | ComparisonResult]


def over_seeds(
    source: Source,
    questions: Sequence[tuple[Settings, Sequence[Pair]]],
    work: Job,
    *,
    out: Path,
    overwrite: bool,
    **details: Any,
) -> SeedsResult:
    """Load the model once. A killed run, repeated, keeps the seeds that it finished."""
    plans = {own.seed: Plan.check(source, pairs, own, **details) for own, pairs in questions}
    arguments = {"seeds": list(plans), "runs": [plan.arguments for plan in plans.values()]}
    folder = RunFolder(out, arguments, overwrite=overwrite)
    for seed, plan in plans.items():
        own = RunFolder(out / f"seed-{seed}", plan.arguments, overwrite=overwrite or folder.resumes)
        plans[seed] = replace(plan, folder=own)

    checkpoints, model = folder.begin(), load_source(source)
    folder.remove_finished()  # now, because its seeds are about to be replaced
    results: dict[int, AuditResult | ComparisonResult] = {}
    kind: Any = AuditResult | ComparisonResult
    for seed, plan in plans.items():
        log.info("Seed %d", seed)
        results[seed] = checkpoints.recall(f"seed-{seed}", kind) or work(model, plan)
        checkpoints.note(f"seed-{seed}", kind, results[seed])
    summary = SeedsResult.of(results)
    folder.finish({RESULT: summary.model_dump_json(indent=2), "report.html": page_of(summary)})
    return summary
