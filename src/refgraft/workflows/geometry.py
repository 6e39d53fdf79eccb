"""The geometry study: how the layers' directions overlap, and how stable the circuits are."""

import random
from math import ceil, pi, sqrt

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.diagnostics import geometry_of
from refgraft.methods.selection.trials import Trials
from refgraft.options.studies import StudyOptions
from refgraft.results.studies import GeometryResult, mean_overlap
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.workflows.study import Study


def run(plan: Plan, load: Loader, checkpoints: Checkpoints) -> Output:
    options = plan.request[StudyOptions]
    study, count = Study(plan, load, checkpoints), len(plan.fit)
    redrawn = []
    for draw in range(options.halves):
        half = random.Random(plan.settings.control_seed(draw)).sample(range(count), ceil(count / 2))
        answers = [plan.fit[row].answer for row in half]
        redrawn.append(select(Trials(study.contrast.only(half)), plan.settings, answers).layers)
    geometry = geometry_of(study.graft.axis)
    return study.finish(
        GeometryResult,
        summary=(
            f"The {len(geometry.band)} layers' directions have an effective rank of "
            f"{geometry.effective_rank:.1f}."
        ),
        geometry=geometry,
        random_abs_cosine=sqrt(2 / (pi * study.model.width)),
        layers=study.graft.layers,
        selection=study.selection,
        redrawn_layers=redrawn,
        overlap=mean_overlap(redrawn),
    )
