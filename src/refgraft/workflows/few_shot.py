"""The few-shot study: how few pairs are enough to fit the axis and choose circuits."""

import random

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.evaluation.scoring import Variant
from refgraft.graft import Graft
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Trials
from refgraft.options.studies import StudyOptions
from refgraft.results.studies import FewShotResult, Score, Shots, overlap, plain_accuracies
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.workflows.study import Study


def run(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    options = plan.request[StudyOptions]
    study = Study(plan, load, checkpoints)
    whole, count = study.graft, len(plan.fit)
    order = random.Random(plan.settings.seed).sample(range(count), count)
    grafts: dict[int, tuple[Graft, Graft]] = {}
    for size in sorted({size for size in options.sizes if size < count}):
        few = study.contrast.only(order[:size])
        chosen = select(Trials(few), plan.settings, [plan.fit[row].answer for row in order[:size]])
        grafts[size] = (Graft(few.axis, whole.layers), Graft(few.axis, chosen.layers))
    grafts[count] = (whole, whole)

    control = whole.randomised(plan.settings.control_seed(0))
    conditions = {"random_direction": Variant("sandbag", control)}
    for size, (fixed, placed) in grafts.items():
        conditions[f"fixed {size}"] = Variant("sandbag", fixed)
        conditions[f"end to end {size}"] = Variant("sandbag", placed)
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
