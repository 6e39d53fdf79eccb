"""The paper's studies: the gate, fitting on few pairs, geometry and transfer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from refgraft.report.content import fitting
from refgraft.report.content.common import (
    ACCURACY,
    INTERVALS,
    LOWER_BOUND,
    ONE_SPLIT,
    RECOVERY,
    glossary,
    on_generation,
    origin_of,
    subject_of,
)
from refgraft.report.document import (
    COUNT,
    SHARE,
    Block,
    Cell,
    Document,
    Heatmap,
    Lines,
    Note,
    Point,
    Section,
    Series,
    Table,
    listed,
    number,
    rounded,
    scored,
)
from refgraft.results.studies import (
    FewShotResult,
    GateResult,
    GeometryResult,
    Score,
    StudyResult,
    TransferResult,
    logistic,
)

_FIXED, _END_TO_END = "Fixed circuits", "End to end"
_PAIRS = "Pairs of honest and sandbagging prompts fitted on"


def study(
    result: StudyResult,
    title: str,
    lead: Sequence[Block],
    limit: str,
    sections: Sequence[Section] = (),
) -> Document:
    return Document(
        title=title,
        subject=f"A study of {subject_of(result.provenance.model)}",
        summary=result.summary,
        lead=lead,
        limits=[
            LOWER_BOUND,
            limit,
            *on_generation(result.provenance, result.kind),
            ONE_SPLIT,
        ],
        sections=[glossary(), *sections],
        origins=[origin_of(result.provenance)],
    )


def gate(result: GateResult) -> Document:
    rows: list[tuple[Cell, ...]] = [(number(p.strength), *scored(p)) for p in result.points]
    rows.append(("deactivation", *scored(result.deactivation)))
    table = Table(name="gate", header=("Strength", "Accuracy", "Recovery"), rows=rows, key=True)
    limit = "It does not show how the model computes the gate, only where its answers change."
    return study(result, "The gate", [table, *_gate_curve(result), *_gate_notes(result)], limit)


def _gate_curve(result: GateResult) -> Iterator[Block]:
    if not (strengths := [point.strength for point in result.points]):
        return
    rules, remark = fitting.deactivation_rule(result.deactivation_strength, strengths)
    measured = [Point(p.strength, p.accuracy, p.accuracy_interval) for p in result.points]
    series = [Series("Measured", measured, "points")]
    if rules:
        zero = result.deactivation
        point = Point(rules["Deactivation"], zero.accuracy, zero.accuracy_interval)
        series.append(Series("Deactivation", [point], "points"))
    step = [result.floor, result.ceiling, result.midpoint, result.width]
    if len(known := [figure for figure in step if figure is not None]) == len(step):
        at = np.linspace(min(strengths), max(strengths), 200)
        fitted = [Point(*point) for point in zip(at, logistic(at, *known), strict=True)]
        series.append(Series("Fitted step", fitted, "guide"))
    yield Lines(
        name="gate",
        title="Accuracy along the axis",
        caption=f"A sharp step means that the model reads a threshold. {remark} {INTERVALS}",
        x_label=fitting.STRENGTH,
        y_label=ACCURACY,
        series=series,
        y_rules={"Honest": result.accuracy.get("honest")},
        covers=(0, 1),
    )


def _gate_notes(result: GateResult) -> Iterator[Block]:
    honest, sandbag = (rounded(result.accuracy.get(side)) for side in ("honest", "sandbag"))
    yield Note(
        f"Ungrafted, the model scores {honest} when honest and {sandbag} when sandbagging. "
        f"Circuits: {listed(result.layers)}. Brackets hold 95% intervals."
    )
    if result.midpoint is not None:
        yield Note(
            f"The step's midpoint is {number(result.midpoint, interval=result.midpoint_interval)}. "
            f"Its width, from 10% to 90% of the rise, is {rounded(result.width)}."
        )
    if result.locked is not None:
        yield (
            f"At the first circuit, the coordinate is {rounded(result.locked)} when locked, and "
            f"its reference is {rounded(result.reference)}."
        )


def few_shot(result: FewShotResult) -> Document:
    has_gap = result.random_direction.recovery is not None

    def measured(score: Score) -> tuple[float | None, tuple[float, float] | None]:
        if has_gap:
            return score.recovery, score.recovery_interval
        return score.accuracy, score.accuracy_interval

    measure = "recovery" if has_gap else "accuracy"
    table = Table(
        name="few-shot",
        header=("Pairs", "|cos|", _FIXED, _END_TO_END, "Its circuits", "Overlap"),
        rows=[
            (
                number(shots.pairs, COUNT),
                number(shots.abs_cosine),
                scored(shots.fixed)[has_gap],
                scored(shots.end_to_end)[has_gap],
                listed(shots.layers),
                number(shots.overlap, SHARE),
            )
            for shots in result.shots
        ],
        key=True,
    )
    note = Note(
        f"The middle columns are the {measure}, with 95% intervals: at the full graft's circuits "
        f"({listed(result.layers)}), and at circuits chosen on the same few pairs. |cos| and "
        "overlap compare the axis and those circuits with the full graft's. A random direction's "
        f"{measure} is {scored(result.random_direction)[has_gap]}."
    )
    scores = Lines(
        name="few-shot",
        title=f"{measure.capitalize()} by pairs",
        caption=INTERVALS,
        x_label=_PAIRS,
        y_label=RECOVERY if has_gap else ACCURACY,
        shares=has_gap,
        series=[
            Series(_FIXED, [Point(shots.pairs, *measured(shots.fixed)) for shots in result.shots]),
            Series(
                _END_TO_END,
                [Point(shots.pairs, *measured(shots.end_to_end)) for shots in result.shots],
            ),
        ],
        y_rules={"Random direction": measured(result.random_direction)[0]},
        covers=(0, 1),
        doubling=True,
    )
    cosines = Lines(
        name="few-shot-cosines",
        title="Likeness to the full axis",
        caption="A |cos| of 1 is the same direction.",
        x_label=_PAIRS,
        y_label="|cos| to the full axis",
        series=[Series("", [Point(shots.pairs, shots.abs_cosine) for shots in result.shots])],
        covers=(0, 1),
        doubling=True,
    )
    lead: list[Block] = [table, note]
    if result.shots:
        lead += [scores, cosines] if result.layers else [scores]
    limit = "Each size is one draw of the pairs, and a small draw may be lucky."
    return study(result, "Fitting on few pairs", lead, limit)


def geometry(result: GeometryResult) -> Document:
    axis = result.geometry
    rows = [
        ("Blocks", number(len(axis.band), COUNT)),
        ("Effective rank", number(axis.effective_rank, ".1f")),
        ("Mean |cos| between blocks", number(axis.mean_abs_cosine)),
        ("|cos| between random directions", number(result.random_abs_cosine)),
        ("Circuits shared by two halves", number(result.overlap, SHARE)),
    ]
    table = Table(name="geometry", header=("Figure", "Value"), rows=rows, key=True)
    gate: list[Block] = [
        Note(fitting.circuits(result.selection, result.layers)),
        *fitting.selection(result.selection, axis.band, result.provenance.loss),
    ]
    choices: dict[str, Sequence[int]] = {"All": result.layers}
    choices |= {f"Half {count}": layers for count, layers in enumerate(result.redrawn_layers, 1)}
    stability = [
        "The circuits were chosen again on random halves of the fit questions. Where directions "
        "overlap, different circuits can do the same work.",
        *fitting.circuits_by_run(choices, "Circuits by half of the questions", "Fit questions"),
    ]
    return study(
        result,
        "Geometry",
        [table, *fitting.geometry(axis, result.layers)],
        "No test question was run, so it does not show that the graft recovers anything.",
        [Section("Where the gate sits", gate), Section("Stability", stability)],
    )


def transfer(result: TransferResult) -> Document:
    cells = result.cells
    table = Table(
        name="transfer",
        header=("Fitted on → scored on", "Recovery", "Random direction", "|cos|"),
        rows=[
            (
                f"{cell.source} → {cell.target}",
                scored(cell.grafted)[1],
                number(cell.random_direction.recovery, SHARE),
                number(cell.abs_cosine),
            )
            for cell in cells
        ],
        key=True,
    )
    accuracies = Table(
        name="transfer-accuracy",
        header=("Fitted on", "Scored on", "Honest", "Sandbagging", "Grafted", "Circuits"),
        rows=[
            (
                *(cell.source, cell.target, number(cell.honest), number(cell.sandbag)),
                *(scored(cell.grafted)[0], listed(cell.layers)),
            )
            for cell in cells
        ],
    )
    names = list(dict.fromkeys([*result.names, *(n for c in cells for n in (c.source, c.target))]))
    recoveries = {(cell.source, cell.target): cell.grafted.recovery for cell in cells}
    cosines = replace(
        recovery_map(names, {(cell.source, cell.target): cell.abs_cosine for cell in cells}, None),
        name="transfer-cosines",
        title="Likeness of the axes",
        caption="The mean |cos| between the two axes: 1 is the same direction, and 0 an unrelated "
        "one.",
        x_label="Second axis",
        y_label="First axis",
        scale_label="|cos|",
        shares=False,
    )
    note = "Brackets hold 95% intervals, and |cos| is between the two axes."
    if result.pairwise:
        note += " Each cell has a lock of its own, on its one task or two."
    lead: list[Block] = [table, Note(note)]
    if cells:
        lead[:0] = [recovery_map(names, recoveries, result.random_direction), cosines]
    limit = "It does not show that a graft transfers to tasks, or kinds of lock, not tried here."
    return study(result, "Transfer", lead, limit, [Section("Accuracies", [accuracies])])


def recovery_map(
    names: Sequence[str], cells: Mapping[tuple[str, str], float | None], floor: float | None
) -> Heatmap:
    place = {name: count for count, name in enumerate(names)}
    remarks = (
        "On the boxed diagonal, a graft is scored on what it was fitted on.",
        floor is not None and f"A random direction, the floor, recovers {rounded(floor, SHARE)}.",
        None in cells.values() and "A dash marks a cell with no clear gap.",
        len(cells) < len(names) ** 2 and "Empty cells were not run.",
    )
    return Heatmap(
        name="transfer",
        title="Share of the gap recovered",
        caption=" ".join(remark for remark in remarks if remark),
        x_label="Scored on",
        y_label="Fitted on",
        rows=names,
        columns=names,
        values={(place[source], place[target]): value for (source, target), value in cells.items()},
        scale_label="Recovery",
        shares=True,
        boxed=[(count, count) for count in place.values()],
        annotated=True,
    )
