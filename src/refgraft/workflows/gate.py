"""The gate study: accuracy as the coordinate goes from locked, through the reference, and on."""

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.evaluation.scoring import Variant
from refgraft.options.studies import StudyOptions
from refgraft.results.samples import marks
from refgraft.results.studies import GatePoint, GateResult, Score, Step, fit_step, plain_accuracies
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.workflows.study import Study


def run(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    options = plan.request[StudyOptions]
    study = Study(plan, load, checkpoints)
    graft, axis = study.graft, study.graft.axis
    names = {
        strength: f"strength {strength}" for strength in sorted(set(map(float, options.strengths)))
    }
    conditions = {name: Variant("sandbag", graft.at_strength(at)) for at, name in names.items()}
    samples = study.score(conditions | {"deactivation": Variant("sandbag", graft.deactivating())})
    step = fit_step(list(names), [marks(samples, name, coherent=True) for name in names.values()])
    deactivation, zero = Score.of(samples, "deactivation"), axis.strength_of_zero(graft.layers)
    row = axis.layers.index(graft.layers[0]) if graft.layers else None
    return study.finish(
        GateResult,
        summary=_summary(step, zero, deactivation),
        accuracy=plain_accuracies(samples),
        layers=graft.layers,
        points=[GatePoint(strength=at, **dict(Score.of(samples, n))) for at, n in names.items()],
        **(step._asdict() if step else {}),
        deactivation=deactivation,
        deactivation_strength=zero,
        locked=None if row is None else float(axis.locked[row]),
        reference=None if row is None else float(axis.reference[row]),
    )


def _summary(step: Step | None, zero: float | None, deactivation: Score) -> str:
    if step is None or zero is None:
        return "Accuracy does not clearly rise over enough of these strengths to fit a step."
    return (
        f"Accuracy steps from {step.floor:.2f} to {step.ceiling:.2f}, with its midpoint "
        f"{step.midpoint:.2f} of the way from locked to honest and a width of {step.width:.2f}. "
        f"Deactivation lands at {zero:z.2f}, and scores {deactivation.accuracy:.2f}."
    )
