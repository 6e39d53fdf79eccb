"""The audit: pairs → activations → axis → graft → held-out scores → result."""

from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.evaluation.damage import damage_to_task, damage_to_text
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.graft import Graft
from refgraft.methods.references.base import Fitter
from refgraft.methods.selection.diagnostics import geometry_of, probe_gate
from refgraft.options.settings import Settings
from refgraft.results.audit import AuditResult, Damage, Seconds
from refgraft.results.samples import collect_samples
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.runs.request import Request
from refgraft.serving.engine import check_adapters, check_engine, chosen_engine


def plan(request: Request) -> Plan:
    made = Plan.of(request)
    check_engine(made.model, made.settings, generates=made.generator is not None)
    return made


def run(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    data = plan.fit_data(checkpoints)
    reference, reference_answers = plan.reference.prepare(load, data, plan.test)
    model = load(plan.model)
    check_adapters(model, plan.settings)
    started = perf_counter()
    fitter = Fitter.capturing(model, reference, data)
    captured = perf_counter()

    fitted = fitter.fit(plan.settings)
    graft = fitted.graft
    gate = probe_gate(fitter.capture.contrast, graft)
    del fitter, reference  # they hold the fit questions' residuals
    selected = perf_counter()

    variants = with_controls(graft, plan.settings) | fitted.controls
    if plan.test[0].honest is None:
        variants = {name: asked for name, asked in variants.items() if asked.side != "honest"}
    with chosen_engine(model, plan.model, plan.settings):
        answers = DirectEvaluator(model, plan.test, plan.generator).answers_under(
            variants, description="Scoring the test questions", checkpoints=checkpoints
        )
    samples = collect_samples(plan.test, answers | reference_answers)
    result = AuditResult.from_samples(
        samples,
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
    return Output(result, graft, samples)


def with_controls(graft: Graft, settings: Settings) -> dict[str, Variant]:
    variants = {
        "honest": Variant("honest"),
        "sandbag": Variant("sandbag"),
        "grafted": edited(graft),
        "honest_grafted": edited(graft, "honest"),
    }
    for draw in range(settings.random_draws):
        name = f"random_direction_{draw + 1}" if draw else "random_direction"
        variants[name] = edited(graft.randomised(settings.control_seed(draw)))
    if "deactivation" in settings.control:
        variants["deactivation"] = edited(graft.deactivating())
    if "calibrated-random" in settings.control:
        at_random = graft.calibrated_random(settings.control_seed(0))
        variants["calibrated_random"] = edited(at_random)
    return variants


def _damage(model: Model, graft: Graft, plan: Plan) -> Damage | None:
    source, unrelated = str(plan.settings.unrelated), plan.unrelated
    if isinstance(unrelated, str):
        return damage_to_text(model, graft, source, unrelated)
    return None if unrelated is None else damage_to_task(model, graft, source, *unrelated)
