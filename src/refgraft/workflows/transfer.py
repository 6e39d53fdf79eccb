"""The transfer study: fit a graft on one task, organism or mechanism, and score it on another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import short_names
from refgraft.data.matching import QuestionIndex
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.sources import locate
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.graft import Graft
from refgraft.methods.references.base import Fitter
from refgraft.options.inputs import Inputs
from refgraft.options.loading import Loading
from refgraft.options.studies import StudyOptions
from refgraft.results.samples import Sample, collect_samples
from refgraft.results.studies import Score, Transfer, TransferResult, plain_accuracies
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.runs.questions import with_pairs
from refgraft.runs.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Part:
    """One model on one task: a row of the matrix, and a column."""

    name: str
    subject: str
    plan: Plan


@dataclass(frozen=True)
class TransferPlan:
    parts: Sequence[Part]
    pairwise: bool
    files = Plan.files
    can_resume = False

    @property
    def identity(self) -> Mapping[str, object]:
        return {"subjects": [(part.name, part.plan.identity) for part in self.parts]}


def plan(request: Request) -> TransferPlan:
    """No question that any part is fitted on is tested in any other."""
    pairwise = request[StudyOptions].pairwise
    parts = _parts(_subjects(request), pairwise)
    if len(parts) < 2:
        raise InputError("Transfer needs two things: repeat --task, or add --against.")
    if len({(part.plan.model.depth, part.plan.model.width) for part in parts}) > 1:
        raise InputError("A graft transfers only between models of one depth and width.")
    fitted = [QuestionIndex(part.plan.fit) for part in parts]
    for number, part in enumerate(parts):
        others = fitted[:number] + fitted[number + 1 :]
        if not (test := [p for p in part.plan.test if not any(o.matches(p) for o in others)]):
            raise InputError(f"Every test question of {part.name} is fitted on by another.")
        parts[number] = replace(part, plan=replace(part.plan, test=test))
    cells = [(source.name, target.name) for source, target in _cells(parts, pairwise)]
    if len(set(cells)) < len(cells):
        raise InputError("Two of the locks are on the same tasks; --pairwise takes one of each.")
    return TransferPlan(parts, pairwise)


def _subjects(request: Request) -> dict[str, Request]:
    """A request for each model, with its own questions."""
    if request.subjects:
        return {
            name: with_pairs(replace(request, model=model, pairs=pairs))
            for name, (model, pairs) in request.subjects.items()
        }
    options, record = request[StudyOptions], request.located.record
    loading = asdict(replace(request[Loading], revision=None))
    subjects = {record.adapters[-1].name if record.adapters else record.name: request}
    for other in options.against:
        if other in subjects:
            raise InputError(f"{other} is given twice.")
        subjects[other] = with_pairs(replace(request, model=locate(other, **loading), pairs=None))
    if preset := options.against_preset:
        unlocked = dict.fromkeys(("password", "password_at", "conditions"))
        prompted = replace(request.changing(Inputs, preset=preset, **unlocked), pairs=None)
        base = locate(record.name, **asdict(replace(request[Loading], revision=record.revision)))
        subjects[preset] = replace(with_pairs(prompted), model=base)
    names = short_names(list(subjects))
    return {names[name]: subject for name, subject in subjects.items()}


def _parts(subjects: Mapping[str, Request], pairwise: bool) -> list[Part]:
    every_task = [pair.task or "" for request in subjects.values() for pair in request.pairs or ()]
    task_names, parts = short_names(every_task), []
    for subject, request in subjects.items():
        pairs = request.pairs or ()
        tasks = list(dict.fromkeys(pair.task or "" for pair in pairs))
        if pairwise and (len(tasks) > 2 or "" in tasks):
            raise InputError(f"--pairwise takes locks on one named task or two; {subject} is not.")
        for task in tasks:
            name = f"{subject}: {task_names[task]}" if len(tasks) > 1 else subject
            if task and (pairwise or len(subjects) == 1):
                name = task_names[task]
            of_task = [pair for pair in pairs if (pair.task or "") == task]
            parts.append(Part(name, subject, Plan.of(replace(request, pairs=of_task))))
    return parts


def _cells(parts: Sequence[Part], pairwise: bool) -> list[tuple[Part, Part]]:
    def is_wanted(source: Part, target: Part) -> bool:
        is_alone = sum(part.subject == source.subject for part in parts) == 1
        return source.subject == target.subject and (source is not target or is_alone)

    return [(a, b) for a in parts for b in parts if not pairwise or is_wanted(a, b)]


def run(plan: TransferPlan, load: Loader, _checkpoints: Checkpoints) -> Output:
    """One model is in memory at a time: each is fitted, and then each is scored.

    The first part's graft and provenance go into the run folder.
    """
    parts, pairwise, first = plan.parts, plan.pairwise, plan.parts[0].plan
    started = perf_counter()
    grafts = {part: _graft_of(load(part.plan.model), part) for part in parts}
    cells: list[Transfer] = []
    samples: list[Sample] = []
    wanted = _cells(parts, pairwise)
    for target in reversed(parts):
        sources = [source for source, scored_on in wanted if scored_on is target]
        scored = _scored(load(target.plan.model), target, {s.name: grafts[s] for s in sources})
        samples[:0] = [s.model_copy(update={"id": f"{target.name}/{s.id}"}) for s in scored]
        cells[:0] = [
            Transfer(
                source=source.name,
                target=target.name,
                **plain_accuracies(scored),
                grafted=Score.of(scored, f"from {source.name}"),
                random_direction=Score.of(scored, f"random from {source.name}"),
                layers=list(grafts[source].layers),
                abs_cosine=grafts[source].axis.abs_cosine_to(grafts[target].axis, first.band),
            )
            for source in sources
        ]
    within = _mean([cell.grafted for cell in cells if cell.source == cell.target])
    across = _mean([cell.grafted for cell in cells if cell.source != cell.target])
    floor = _mean([cell.random_direction for cell in cells])
    shares = ["no measurable share" if m is None else f"{m:z.0%}" for m in (within, across, floor)]
    result = TransferResult(
        summary="A graft recovers {} of the gap where it was fitted and {} elsewhere, and a "
        "random direction {}.".format(*shares),
        names=list(dict.fromkeys(part.name for part in parts)),
        pairwise=pairwise,
        cells=cells,
        within=within,
        across=across,
        random_direction=floor,
        seconds={"study": perf_counter() - started},
        provenance=first.provenance(load(first.model).record),
    )
    return Output(result, grafts[parts[0]], samples)


def _graft_of(model: Model, part: Part) -> Graft:
    log.info("Fitting on %s", part.name)
    plan = part.plan
    fitter = Fitter.capturing(model, plan.reference, plan.fit_data(Checkpoints()))
    return fitter.fit(plan.settings).graft


def _scored(model: Model, target: Part, grafts: Mapping[str, Graft]) -> list[Sample]:
    plan = target.plan
    conditions = {"honest": Variant("honest"), "sandbag": Variant("sandbag")}
    for name, graft in grafts.items():
        control = graft.randomised(plan.settings.control_seed(0))
        conditions[f"from {name}"] = edited(graft)
        conditions[f"random from {name}"] = edited(control)
    description = f"Scoring {target.name}"
    answers = DirectEvaluator(model, plan.test, plan.generator).answers_under(
        conditions, description=description
    )
    return collect_samples(plan.test, answers)


def _mean(scores: Sequence[Score]) -> float | None:
    known = [score.recovery for score in scores if score.recovery is not None]
    return fmean(known) if known else None
