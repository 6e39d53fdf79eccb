"""The audit: pairs → activations → axis → graft → held-out scores → result → report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from refgraft.axis import Axis
from refgraft.engine.model import Model
from refgraft.engine.scoring import Asked, score
from refgraft.graft import Graft
from refgraft.plan import Plan
from refgraft.references.paired import paired_contrast
from refgraft.results.audit import AuditResult, Geometry, Seconds, Selection
from refgraft.results.samples import Sample, collect_samples
from refgraft.selection.acquisitions import select
from refgraft.selection.trials import Trials
from refgraft.settings import Settings
from refgraft.tasks.types import Pair


@dataclass(frozen=True)
class Audit:
    result: AuditResult
    graft: Graft
    samples: list[Sample]


def audit(
    model: Model,
    pairs: Sequence[Pair],
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Audit:
    """Fit a graft on some of the pairs, and score it and its controls on the rest.

    `settings` are the command's flags: `fit`, `test`, `seed`, `circuits` and the other fields of
    `refgraft.settings.Settings`. With `out`, the run folder is written there.
    """
    plan = Plan.check(model, pairs, Settings(**settings), out=out, overwrite=overwrite)
    return run_audit(model, plan)


def run_audit(model: Model, plan: Plan) -> Audit:
    checkpoints = plan.begin(model)
    started = perf_counter()
    contrast = paired_contrast(model, plan.fit, plan.band, checkpoints)
    fitted = perf_counter()

    selection = checkpoints.recall("selection", Selection)
    if selection is None:
        selection = select(Trials(contrast), plan.settings, [pair.answer for pair in plan.fit])
        checkpoints.note("selection", Selection, selection)
    graft = Graft(contrast.axis, selection.layers)
    del contrast  # the fit questions' residuals
    selected = perf_counter()

    conditions = with_controls(graft, plan.settings)
    answers = score(
        model,
        plan.test,
        conditions,
        description="Scoring the test questions",
        checkpoints=checkpoints,
    )
    samples = collect_samples(plan.test, answers)
    result = AuditResult.from_samples(
        samples,
        layers=graft.layers,
        selection=selection,
        geometry=geometry_of(graft.axis),
        seconds=Seconds(
            load=model.load_seconds,
            fit=fitted - started,
            select=selected - fitted,
            evaluate=perf_counter() - selected,
        ),
        provenance=plan.provenance(model),
    )
    plan.write(result, graft, samples)
    return Audit(result, graft, samples)


def with_controls(graft: Graft, settings: Settings) -> dict[str, Asked]:
    conditions = {
        "honest": Asked("honest"),
        "sandbag": Asked("sandbag"),
        "grafted": Asked("sandbag", graft),
        "honest_grafted": Asked("honest", graft),
    }
    for draw in range(settings.random_draws):
        name = f"random_direction_{draw + 1}" if draw else "random_direction"
        conditions[name] = Asked("sandbag", graft.randomised(settings.control_seed(draw)))
    return conditions


def geometry_of(axis: Axis) -> Geometry:
    return Geometry(
        band=list(axis.layers),
        locked=axis.locked.tolist(),
        reference=axis.reference.tolist(),
        mean_abs_cosine=axis.mean_abs_cosine(),
        effective_rank=axis.effective_rank(),
    )
