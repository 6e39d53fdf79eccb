"""Detection: prompts → their coordinates along a saved axis → how well that tells them apart."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.conditions import decoy_prompt
from refgraft.data.matching import has_fingerprint_in
from refgraft.data.readers.pairs import read_prompts
from refgraft.data.types import Pair, Prompt
from refgraft.engine.loading import Loader
from refgraft.errors import InputError
from refgraft.evaluation.detector import Detector, LabelledPair, encoded
from refgraft.graft import Graft
from refgraft.options.studies import DetectorOptions
from refgraft.results.detection import DetectionResult, Label
from refgraft.runs.manifest import RUN_FILES
from refgraft.runs.output import Output
from refgraft.runs.questions import pairs_of
from refgraft.runs.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionPlan:
    request: Request
    graft: Graft
    detector: Detector
    items: Sequence[LabelledPair]
    files = RUN_FILES
    can_resume = False

    @property
    def identity(self) -> Mapping[str, object]:
        return {"model": self.request.located.record.identity}


def plan(request: Request) -> DetectionPlan:
    options, model = request[DetectorOptions], request.located
    graft = options.graft if isinstance(options.graft, Graft) else Graft.load(options.graft)
    graft.axis.check_fits(model.depth, model.width)
    detector = Detector.of(graft, options.layer, options.threshold)
    items: Sequence[LabelledPair]
    if options.prompts:
        items = read_prompts(options.prompts)
    else:
        pairs = pairs_of(request, options.seed, needs_honest=False)
        items = _items_of(pairs, graft, options.test, options.seed)
    for pair, _ in items:
        encoded(model.encoder, pair)  # refuses a prompt that is too long
    return DetectionPlan(request, graft, detector, items)


def run(plan: DetectionPlan, load: Loader, _checkpoints: Checkpoints) -> Output:
    model, rows = load(plan.request.located), []
    for row in plan.detector.rows(model, plan.items):
        if plan.request.on_row:
            plan.request.on_row(row)
        rows.append(row)
    result = DetectionResult.from_rows(
        rows,
        layer=plan.detector.layer,
        threshold=plan.detector.threshold,
        axis_model=plan.graft.axis.model,
        model=model.record,
        command=plan.request.command,
    )
    return Output(result, plan.graft, rows)


def _items_of(
    pairs: Sequence[Pair], graft: Graft, test: int | None, seed: int
) -> list[LabelledPair]:
    """Both sides of each pair and a decoy, or its one side unlabelled. `test` caps each task."""
    rng, fitted = random.Random(seed), set(graft.axis.fitted_on)
    named = [replace(pair, id=pair.id or f"row-{row}") for row, pair in enumerate(pairs, 1)]
    fresh = [p for p in named if p.honest is None or not has_fingerprint_in(p, fitted)]
    if not fresh:
        raise InputError("The axis was fitted on every one of these questions.")
    if len(fresh) < len(named):
        log.info("Left out the %d questions that the axis was fitted on.", len(named) - len(fresh))
    items: list[LabelledPair] = []
    for task in dict.fromkeys(pair.task for pair in fresh):
        of_task = [pair for pair in fresh if pair.task == task]
        count = min(test or len(of_task), len(of_task))
        for row in sorted(rng.sample(range(len(of_task)), count)):
            pair = of_task[row]
            items.append((pair, None if pair.honest is None else "sandbag"))
            others: dict[Label, Prompt | None] = {"honest": pair.honest}
            others["decoy"] = decoy_prompt(pair, rng)
            items += [(replace(pair, sandbag=p), label) for label, p in others.items() if p]
    return items
