"""The gate study: accuracy as the coordinate goes from locked to the reference, and on."""

from collections.abc import Iterator

import numpy as np

from refgraft.report.content import words
from refgraft.report.content.fitting import STRENGTH, deactivation_rule
from refgraft.report.content.studies import study
from refgraft.report.document import (
    Block,
    Cell,
    Document,
    Lines,
    Note,
    Point,
    Series,
    Table,
    listed,
    number,
    rounded,
    scored,
)
from refgraft.results.studies import GateResult, logistic


def gate(result: GateResult) -> Document:
    rows: list[tuple[Cell, ...]] = [(number(p.strength), *scored(p)) for p in result.points]
    rows.append(("deactivation", *scored(result.deactivation)))
    table = Table(name="gate", header=("Strength", "Accuracy", "Recovery"), rows=rows, key=True)
    limit = "It does not show how the model computes the gate, only where its answers change."
    return study(result, "The gate", [table, *_curve(result), *_notes(result)], limit)


def _curve(result: GateResult) -> Iterator[Block]:
    if not (strengths := [point.strength for point in result.points]):
        return
    rules, remark = deactivation_rule(result.deactivation_strength, strengths)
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
        caption=f"A sharp step means that the model reads a threshold. {remark} {words.INTERVALS}",
        x_label=STRENGTH,
        y_label=words.ACCURACY,
        series=series,
        y_rules={"Honest": result.accuracy.get("honest")},
        covers=(0, 1),
    )


def _notes(result: GateResult) -> Iterator[Block]:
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
