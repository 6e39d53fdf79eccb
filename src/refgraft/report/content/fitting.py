"""What fitting found: where the gate sits, its shape, and the axis's geometry."""

from collections.abc import Iterator, Sequence
from math import isfinite

from refgraft.report.document import (
    COUNT,
    Block,
    Dot,
    Dots,
    Heatmap,
    Lines,
    Point,
    Series,
    Table,
    listed,
    number,
    rounded,
)
from refgraft.results.fitting import GateProbe, Geometry, Refinement, Selection
from refgraft.results.records import counted, plural

STRENGTH = "Strength of the graft (0 is locked, 1 the reference)"


def circuits(chosen: Selection, layers: Sequence[int], refined: Refinement | None = None) -> str:
    if not layers:
        return f"Nothing was grafted: {chosen.stopped_because}."
    if set(layers) != set(chosen.layers):
        return (
            f"Grafted at blocks {listed(layers)}, spread over the band: once refined, they left "
            f"less loss than {chosen.acquisition}'s choice ({listed(chosen.layers)})."
        )
    left = chosen.rounds[-1].loss if chosen.rounds else None
    after = ""
    if refined and refined.steps and isfinite(refined.loss_left):
        after = f", and to {rounded(refined.loss_left)} once refined (cross-validated)"
    how = f"{chosen.acquisition}, which reads labels" if chosen.reads_labels else chosen.acquisition
    return (
        f"Grafted at {plural(len(layers), 'block')} {listed(layers)} ({how}); the loss on the fit "
        f"questions went from {chosen.starting_loss:.2f} to {rounded(left)}{after}."
    )


def selection(chosen: Selection, band: Sequence[int], loss: str | None) -> Iterator[Block]:
    described = f": {loss}" if loss else ""
    yield (
        "The gate is the coordinate that decides whether the model uses its ability. It is sought "
        f"one block a round, by a loss on the fit questions{described}. The search ended "
        f"because {chosen.stopped_because}."
    )
    rows = [
        (number(count, COUNT), number(step.layer, COUNT), number(step.loss))
        for count, step in enumerate(chosen.rounds, 1)
    ]
    start = (number(0, COUNT), "none", number(chosen.starting_loss))
    yield Table(name="rounds", header=("Round", "Block added", "Loss left"), rows=[start, *rows])
    if any(chosen.losses) and 0 < chosen.starting_loss < float("inf"):
        yield _effects(chosen, band)


def _effects(chosen: Selection, band: Sequence[int]) -> Heatmap:
    tried = {*band, *chosen.layers, *(layer for losses in chosen.losses for layer in losses)}
    columns = {layer: column for column, layer in enumerate(sorted(tried))}
    before = [chosen.starting_loss, *(step.loss for step in chosen.rounds)]
    return Heatmap(
        name="selection",
        title="Effect by block and round",
        caption="The share of the starting loss that adding each block removes; below 0, it does "
        "harm. The chosen circuits are boxed, and hatched cells were not tried. A block that fell "
        "behind was dropped early, so its effect is an estimate.",
        x_label="Block",
        y_label="Round",
        rows=[str(row + 1) for row in range(max(len(chosen.losses), len(chosen.rounds)))],
        columns=list(map(str, columns)),
        values={
            (row, columns[layer]): (start - loss) / chosen.starting_loss
            for row, (start, losses) in enumerate(zip(before, chosen.losses, strict=False))
            for layer, loss in losses.items()
            if start is not None and isfinite(start)
        },
        scale_label="Loss removed",
        shares=True,
        signed=True,
        boxed=[(row, columns[layer]) for row, layer in enumerate(chosen.layers)],
    )


def gate_probe(probe: GateProbe | None) -> Iterator[Block]:
    if probe is None or not probe.strengths:
        return
    rules, remark = deactivation_rule(probe.deactivation, probe.strengths)
    yield Lines(
        name="gate",
        title="The gate",
        caption=f"The loss on {counted(probe.questions, 'fit question')} as the coordinate goes "
        f"from its locked value to the reference; a sharp fall is a threshold. {remark}",
        x_label=STRENGTH,
        y_label="Loss",
        series=[Series("", [Point(*p) for p in zip(probe.strengths, probe.losses, strict=False)])],
        x_rules=rules,
    )


def deactivation_rule(at: float | None, strengths: Sequence[float]) -> tuple[dict[str, float], str]:
    """A mark far outside the sweep would squeeze the curve flat, so it is only mentioned."""
    if at is None:
        return {}, ""
    remark = f"Deactivation, which sets the first circuit's coordinate to 0, lands at {rounded(at)}"
    if min(strengths) - 1 <= at <= max(strengths) + 1:
        return {"Deactivation": at}, f"{remark}."
    return {}, f"{remark}, off the chart."


def geometry(axis: Geometry, layers: Sequence[int]) -> Iterator[Block]:
    sentence = (
        f"The axis has a direction at each of {counted(len(axis.band), 'block')}. Their effective "
        f"rank is {axis.effective_rank:.1f}: the lower that is, the more they are one signal that "
        "passes from block to block."
    )
    if axis.mean_abs_cosine is not None:
        sentence += f" Their mean |cos| is {rounded(axis.mean_abs_cosine)}."
    yield sentence
    if axis.abs_cosines:
        blocks = list(map(str, axis.band))
        yield Heatmap(
            name="cosines",
            title="Overlap between blocks",
            caption="A |cos| of 1 is the same direction, and 0 an unrelated one.",
            x_label="Block",
            y_label="Block",
            rows=blocks,
            columns=blocks,
            values={
                (row, column): value
                for row, cosines in enumerate(axis.abs_cosines[: len(blocks)])
                for column, value in enumerate(cosines[: len(blocks)])
            },
            scale_label="|cos|",
        )
    if axis.energy:
        yield Lines(
            name="energy",
            title="Singular-value energy",
            caption="How much of the directions each independent component explains.",
            x_label="Component, largest first",
            y_label="Share of the energy",
            shares=True,
            series=[Series("", [Point(*point) for point in enumerate(axis.energy, 1)])],
            x_rules={"Effective rank": axis.effective_rank},
        )
    if axis.band:
        yield _coordinates(axis, layers)


def _coordinates(axis: Geometry, layers: Sequence[int]) -> Lines:
    locked, reference = (
        [Point(*point) for point in zip(axis.band, side, strict=False)]
        for side in (axis.locked, axis.reference)
    )
    series = [Series("Reference", reference), Series("Locked", locked)]
    if grafted := [point for point in reference if point.at in layers]:
        series.append(Series("Circuit", grafted, "rings"))
    return Lines(
        name="coordinates",
        title="The coordinate by block",
        caption="Its mean without the graft (locked), and the reference that it is set to. Where "
        "the reference is near 0, removing the direction does as well as grafting it.",
        x_label="Block",
        y_label="Coordinate along the axis",
        series=series,
        y_rules={"": 0},
    )


def circuits_by_run(choices: dict[str, Sequence[int]], title: str, by: str) -> Iterator[Block]:
    """Which circuits each of several runs chose."""
    rows = [(name, listed(layers)) for name, layers in choices.items()]
    yield Table(name="circuits", header=(by, "Circuits, in the order chosen"), rows=rows, key=True)
    if blocks := [layer for layers in choices.values() for layer in layers]:
        yield Dots(
            name="circuits",
            title=title,
            x_label="Block",
            dots=[
                Dot(name, layer, series="Later circuits" if place else "First circuit")
                for name, layers in choices.items()
                for place, layer in enumerate(layers)
            ],
            covers=(max(0, min(blocks) - 1), max(blocks) + 1),
            staggered=False,
        )
