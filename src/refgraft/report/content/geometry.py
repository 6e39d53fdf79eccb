"""The geometry study: how the blocks' directions overlap, and how stable the circuits are."""

from collections.abc import Sequence

from refgraft.report.content import fitting
from refgraft.report.content.studies import study
from refgraft.report.document import COUNT, SHARE, Block, Document, Note, Section, Table, number
from refgraft.results.studies import GeometryResult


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
