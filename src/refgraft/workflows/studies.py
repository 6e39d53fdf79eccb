"""The studies of one graft: its gate, how few pairs it needs, and its geometry."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, pi, sqrt
from time import perf_counter
from typing import Any, Self

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.graft import Graft
from refgraft.methods.references.base import Fitter
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.contrast import Contrast
from refgraft.methods.selection.diagnostics import geometry_of
from refgraft.methods.selection.trials import Trials
from refgraft.options.studies import StudyOptions
from refgraft.results.fitting import Selection
from refgraft.results.samples import Sample, collect_samples, marks
from refgraft.results.studies import (
    FewShotResult,
    GatePoint,
    GateResult,
    GeometryResult,
    LogisticStep,
    Score,
    Shots,
    StudyResult,
    fit_step,
    mean_overlap,
    overlap,
    plain_accuracies,
)
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan


@dataclass
class Study:
    """What the studies have in common: one capture, one graft, and one pass over the tests."""

    plan: Plan
    model: Model
    contrast: Contrast
    graft: Graft
    selection: Selection
    checkpoints: Checkpoints
    started: float
    samples: Sequence[Sample] = ()

    @classmethod
    def fitted(cls, plan: Plan, load: Loader, checkpoints: Checkpoints) -> Self:
        """Load the model, run the fit questions and choose the circuits."""
        model, started = load(plan.model), perf_counter()
        fitter = Fitter.capturing(model, plan.reference, plan.fit_data(checkpoints))
        contrast, fitted = fitter.capture.contrast, fitter.fit(plan.settings)
        return cls(plan, model, contrast, fitted.graft, fitted.selection, checkpoints, started)

    def score(self, conditions: Mapping[str, Variant]) -> list[Sample]:
        """The test questions under both plain conditions and these."""
        plan = self.plan
        answers = DirectEvaluator(self.model, plan.test, plan.generator).answers_under(
            {"honest": Variant("honest"), "sandbag": Variant("sandbag"), **conditions},
            description="Scoring the test questions",
            checkpoints=self.checkpoints,
        )
        self.samples = samples = collect_samples(plan.test, answers)
        return samples

    def finish(self, kind: type[StudyResult], **figures: Any) -> Output:
        result = kind(
            seconds={"load": self.model.load_seconds, "study": perf_counter() - self.started},
            provenance=self.plan.provenance(self.model.record),
            **figures,
        )
        return Output(result, self.graft, self.samples)


def gate(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    """Accuracy as the coordinate goes from locked, through the reference, and on."""
    options = plan.request[StudyOptions]
    study = Study.fitted(plan, load, checkpoints)
    graft, axis = study.graft, study.graft.axis
    names = {
        strength: f"strength {strength}" for strength in sorted(set(map(float, options.strengths)))
    }
    conditions = {name: edited(graft.at_strength(at)) for at, name in names.items()}
    samples = study.score(conditions | {"deactivation": edited(graft.deactivating())})
    step = fit_step(list(names), [marks(samples, name, coherent=True) for name in names.values()])
    deactivation, zero = Score.of(samples, "deactivation"), axis.strength_of_zero(graft.layers)
    row = axis.layers.index(graft.layers[0]) if graft.layers else None
    return study.finish(
        GateResult,
        summary=_gate_summary(step, zero, deactivation),
        accuracy=plain_accuracies(samples),
        layers=graft.layers,
        points=[GatePoint(strength=at, **dict(Score.of(samples, n))) for at, n in names.items()],
        **(step._asdict() if step else {}),
        deactivation=deactivation,
        deactivation_strength=zero,
        locked=None if row is None else float(axis.locked[row]),
        reference=None if row is None else float(axis.reference[row]),
    )


def _gate_summary(step: LogisticStep | None, zero: float | None, deactivation: Score) -> str:
    if step is None or zero is None:
        return "Accuracy does not clearly rise over enough of these strengths to fit a step."
    return (
        f"Accuracy steps from {step.floor:.2f} to {step.ceiling:.2f}, with its midpoint "
        f"{step.midpoint:.2f} of the way from locked to honest and a width of {step.width:.2f}. "
        f"Deactivation lands at {zero:z.2f}, and scores {deactivation.accuracy:.2f}."
    )


def few_shot(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    """How few pairs are enough to fit the axis and choose circuits."""
    options = plan.request[StudyOptions]
    study = Study.fitted(plan, load, checkpoints)
    whole, count = study.graft, len(plan.fit)
    order = random.Random(plan.settings.seed).sample(range(count), count)
    grafts: dict[int, tuple[Graft, Graft]] = {}
    for size in sorted({size for size in options.sizes if size < count}):
        few = study.contrast.only(order[:size])
        chosen = select(Trials(few), plan.settings, [plan.fit[row].answer for row in order[:size]])
        grafts[size] = (Graft(few.axis, whole.layers), Graft(few.axis, chosen.layers))
    grafts[count] = (whole, whole)

    control = whole.randomised(plan.settings.control_seed(0))
    conditions = {"random_direction": edited(control)}
    for size, (fixed, placed) in grafts.items():
        conditions[f"fixed {size}"] = edited(fixed)
        conditions[f"end to end {size}"] = edited(placed)
    samples = study.score(conditions)
    shots = [
        Shots(
            pairs=size,
            abs_cosine=fixed.axis.abs_cosine_to(whole.axis, whole.layers) if whole.layers else None,
            fixed=Score.of(samples, f"fixed {size}"),
            end_to_end=Score.of(samples, f"end to end {size}"),
            layers=list(placed.layers),
            overlap=overlap(placed.layers, whole.layers),
        )
        for size, (fixed, placed) in grafts.items()
    ]
    scores = ", ".join(f"{row.end_to_end.accuracy:.2f} from {row.pairs}" for row in shots)
    return study.finish(
        FewShotResult,
        summary=f"Fitted on few pairs, the graft scores {scores} pairs.",
        accuracy=plain_accuracies(samples),
        layers=whole.layers,
        random_direction=Score.of(samples, "random_direction"),
        shots=shots,
    )


def geometry(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    """How the layers' directions overlap, and how stable the circuits are."""
    options = plan.request[StudyOptions]
    study, count = Study.fitted(plan, load, checkpoints), len(plan.fit)
    redrawn = []
    for draw in range(options.halves):
        half = random.Random(plan.settings.control_seed(draw)).sample(range(count), ceil(count / 2))
        answers = [plan.fit[row].answer for row in half]
        redrawn.append(select(Trials(study.contrast.only(half)), plan.settings, answers).layers)
    shape = geometry_of(study.graft.axis)
    return study.finish(
        GeometryResult,
        summary=(
            f"The {len(shape.band)} layers' directions have an effective rank of "
            f"{shape.effective_rank:.1f}."
        ),
        geometry=shape,
        random_abs_cosine=sqrt(2 / (pi * study.model.width)),
        layers=study.graft.layers,
        selection=study.selection,
        redrawn_layers=redrawn,
        overlap=mean_overlap(redrawn),
    )
