"""The transfer study: a graft fitted on one thing, and scored on another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from refgraft.report.content.studies import study
from refgraft.report.document import (
    SHARE,
    Block,
    Document,
    Heatmap,
    Note,
    Section,
    Table,
    listed,
    number,
    rounded,
    scored,
)
from refgraft.results.studies import TransferResult

Matrix = Mapping[tuple[str, str], float | None]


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
    note = Note(
        "Brackets hold 95% intervals, and |cos| is between the two axes."
        + " Each cell has a lock of its own, on its one task or two." * result.pairwise
    )
    lead: list[Block] = [table, note]
    if cells:
        lead[:0] = [recovery_map(names, recoveries, result.random_direction), cosines]
    limit = "It does not show that a graft transfers to tasks, or kinds of lock, not tried here."
    return study(result, "Transfer", lead, limit, [Section("Accuracies", [accuracies])])


def recovery_map(names: Sequence[str], cells: Matrix, floor: float | None) -> Heatmap:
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
