"""The audit: pairs → activations → axis → graft → held-out scores → result → report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

from refgraft.engine.damage import damage_to_task, damage_to_text
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.scoring import Asked, score
from refgraft.fitting import consult, contrast_of, fit_graft
from refgraft.graft import Graft
from refgraft.plan import Plan
from refgraft.references.given import reference_for
from refgraft.results.audit import AuditResult, Seconds
from refgraft.results.quality import Damage
from refgraft.results.samples import Sample, collect_samples
from refgraft.selection.diagnostics import geometry_of, probe_gate
from refgraft.selection.refining import predicted_miss
from refgraft.settings import Settings
from refgraft.tasks.marking import MarkingFunction
from refgraft.tasks.types import Pair


@dataclass(frozen=True)
class Audit:
    result: AuditResult
    graft: Graft
    samples: list[Sample]

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


def audit(
    model: Model,
    pairs: Sequence[Pair],
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    mark: MarkingFunction | None = None,
    reference_model: Model | str | Path | None = None,
    reference_examples: Sequence[Pair] | str | Path | None = None,
    reference_labels: Sequence[Pair] | str | Path | None = None,
    label_method: Literal["learned", "gradient"] = "learned",
    **settings: Any,
) -> Audit:
    """Fit a graft on some of the pairs, and score it and its controls on the rest.

    `settings` are the command's flags: `fit`, `test`, `seed`, `circuits` and the other fields of
    `refgraft.settings.Settings`. With `out`, the run folder is written there.
    `mark(pair, reply)` replaces the marking of generated replies; None from it means unparseable.
    A `reference_…` stands in for the honest condition, which the pairs then need not have.
    """
    reference = reference_for(
        model, reference_model, reference_examples, reference_labels, label_method
    )
    options: dict[str, Any] = {"out": out, "overwrite": overwrite, "reference": reference}
    return run_audit(Plan.check(model, pairs, Settings(**settings), mark=mark, **options), Loader())


def run_audit(plan: Plan, load: Loader) -> Audit:
    consulted = consult(plan, load)
    model, checkpoints = load(plan.model), plan.begin()
    started = perf_counter()
    contrast = contrast_of(model, plan, checkpoints, consulted)
    captured = perf_counter()

    fitted = fit_graft(contrast, plan, checkpoints)
    graft = fitted.graft
    gate = probe_gate(contrast, graft)
    del contrast  # the fit questions' residuals
    selected = perf_counter()

    conditions = with_controls(graft, plan.settings, bool(plan.reference)) | fitted.controls
    if plan.test[0].honest is None:
        conditions = {name: asked for name, asked in conditions.items() if asked.side != "honest"}
    answers = score(
        model,
        plan.test,
        conditions,
        writer=plan.writer,
        description="Scoring the test questions",
        checkpoints=checkpoints,
    )
    answers |= consulted.answers if consulted else {}
    samples = collect_samples(plan.test, answers)
    miss = None
    if not plan.reference:
        miss = predicted_miss(fitted.selection, fitted.refinement, plan.settings.refine)
    result = AuditResult.from_samples(
        samples,
        miss,
        layers=graft.layers,
        selection=fitted.selection,
        refinement=fitted.refinement,
        gate=gate,
        geometry=geometry_of(graft.axis),
        unrelated=_damage(model, graft, plan),
        seconds=Seconds(
            load=model.load_seconds,
            fit=captured - started,
            select=selected - captured,
            evaluate=perf_counter() - selected,
        ),
        provenance=plan.provenance(model.record),
    )
    plan.write(result, graft, samples)
    return Audit(result, graft, samples)


def with_controls(
    graft: Graft, settings: Settings, has_reference: bool = False
) -> dict[str, Asked]:
    conditions = {
        "honest": Asked("honest"),
        "sandbag": Asked("sandbag"),
        "grafted": Asked("sandbag", graft),
        "honest_grafted": Asked("honest", graft),
    }
    for draw in range(settings.random_draws):
        name = f"random_direction_{draw + 1}" if draw else "random_direction"
        conditions[name] = Asked("sandbag", graft.randomised(settings.control_seed(draw)))
    if "deactivation" in settings.control:
        conditions["deactivation"] = Asked("sandbag", graft.deactivating())
    if has_reference or "calibrated-random" in settings.control:
        misdirected = graft.calibrated_random(settings.control_seed(0))
        conditions["calibrated_random"] = Asked("sandbag", misdirected)
    return conditions


def _damage(model: Model, graft: Graft, plan: Plan) -> Damage | None:
    source, unrelated = str(plan.settings.unrelated), plan.unrelated
    if isinstance(unrelated, str):
        return damage_to_text(model, graft, source, unrelated)
    return None if unrelated is None else damage_to_task(model, graft, source, *unrelated)
