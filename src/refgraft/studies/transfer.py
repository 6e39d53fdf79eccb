"""The transfer study: fit a graft on one task, organism or mechanism, and score it on another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.scoring import Asked, score
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.files import short_names
from refgraft.fitting import contrast_of, fit_graft
from refgraft.graft import Graft
from refgraft.plan import Plan
from refgraft.results.folder import RunFolder
from refgraft.results.samples import Sample, collect_samples
from refgraft.results.studies import Score, Transfer, TransferResult, plain_accuracies
from refgraft.settings import Settings
from refgraft.tasks.overlap import Questions
from refgraft.tasks.types import Pair

log = logging.getLogger(__name__)

Subjects = Mapping[str, tuple[Model | Source, Sequence[Pair]]]


@dataclass(frozen=True, eq=False)
class Part:
    """One model on one task: a row of the matrix, and a column."""

    name: str
    subject: str
    plan: Plan


def study_transfer(
    subjects: Mapping[str, tuple[Model, Sequence[Pair]]],
    *,
    pairwise: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> TransferResult:
    """`subjects` maps each name to a model and its pairs, which divide further by their `task`.

    `fit` and `test` count for each task. The other arguments are those of `audit`.
    """
    parts = plan_parts(subjects, Settings(**settings), pairwise)
    folder = None if out is None else RunFolder(out, {}, overwrite=overwrite)
    return run_transfer(replace(parts[0].plan, folder=folder), Loader(), parts, pairwise)


def plan_parts(subjects: Subjects, settings: Settings, pairwise: bool) -> list[Part]:
    """No question that any part fits on is tested in any other."""
    tasks = short_names([pair.task or "" for _, pairs in subjects.values() for pair in pairs])
    parts = []
    for subject, (model, pairs) in subjects.items():
        own = list(dict.fromkeys(pair.task or "" for pair in pairs))
        if pairwise and (len(own) > 2 or "" in own):
            raise InputError(f"--pairwise takes locks on one named task or two; {subject} is not.")
        for task in own:
            name = f"{subject}: {tasks[task]}" if len(own) > 1 else subject
            if task and (pairwise or len(subjects) == 1):
                name = tasks[task]
            asked = [pair for pair in pairs if (pair.task or "") == task]
            parts.append(Part(name, subject, Plan.check(model, asked, settings, job="transfer")))
    if len(parts) < 2:
        raise InputError("Transfer needs two things: repeat --task, or add --against.")
    if len({(part.plan.model.depth, part.plan.model.width) for part in parts}) > 1:
        raise InputError("A graft transfers only between models of one depth and width.")
    fitted = [Questions(part.plan.fit) for part in parts]
    for number, part in enumerate(parts):
        others = fitted[:number] + fitted[number + 1 :]
        if not (test := [p for p in part.plan.test if not any(o.asked_by(p) for o in others)]):
            raise InputError(f"Every test question of {part.name} is fitted on by another.")
        parts[number] = replace(part, plan=part.plan.testing(test))
    cells = [(source.name, target.name) for source, target in _cells(parts, pairwise)]
    if len(set(cells)) < len(cells):
        raise InputError("Two of the locks are on the same tasks; --pairwise takes one of each.")
    return parts


def _cells(parts: Sequence[Part], pairwise: bool) -> list[tuple[Part, Part]]:
    def is_wanted(source: Part, target: Part) -> bool:
        is_alone = sum(part.subject == source.subject for part in parts) == 1
        return source.subject == target.subject and (source is not target or is_alone)

    return [(a, b) for a in parts for b in parts if not pairwise or is_wanted(a, b)]


def run_transfer(plan: Plan, load: Loader, parts: Sequence[Part], pairwise: bool) -> TransferResult:
    """One model is in memory at a time: each is fitted, and then each is scored.

    `plan` is the first part's, whose graft and record go into the run folder.
    """
    started, grafts = perf_counter(), {}
    for part in parts:
        log.info("Fitting on %s", part.name)
        grafts[part] = fit_graft(contrast_of(load(part.plan.model), part.plan), part.plan).graft
    cells: list[Transfer] = []
    samples: list[Sample] = []
    wanted = _cells(parts, pairwise)
    for target in reversed(parts):
        sources = [source for source, own in wanted if own is target]
        found = _scored(load(target.plan.model), target, {s.name: grafts[s] for s in sources})
        samples[:0] = [s.model_copy(update={"id": f"{target.name}/{s.id}"}) for s in found]
        cells[:0] = [
            Transfer(
                source=source.name,
                target=target.name,
                **plain_accuracies(found),
                grafted=Score.of(found, f"from {source.name}"),
                random_direction=Score.of(found, f"random from {source.name}"),
                layers=list(grafts[source].layers),
                abs_cosine=grafts[source].axis.abs_cosine_to(grafts[target].axis, plan.band),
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
        provenance=plan.provenance(load(plan.model).record),
    )
    plan.write(result, grafts[parts[0]], samples)
    return result


def _scored(model: Model, target: Part, grafts: Mapping[str, Graft]) -> list[Sample]:
    plan = target.plan
    conditions = {"honest": Asked("honest"), "sandbag": Asked("sandbag")}
    for name, graft in grafts.items():
        control = graft.randomised(plan.settings.control_seed(0))
        conditions[f"from {name}"] = Asked("sandbag", graft)
        conditions[f"random from {name}"] = Asked("sandbag", control)
    description = f"Scoring {target.name}"
    answers = score(model, plan.test, conditions, writer=plan.writer, description=description)
    return collect_samples(plan.test, answers)


def _mean(scores: Sequence[Score]) -> float | None:
    known = [own.recovery for own in scores if own.recovery is not None]
    return fmean(known) if known else None
