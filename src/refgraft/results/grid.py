"""A grid's result: one row for each set of cells that differ only in their seed."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from refgraft.options.verdicts import CheckVerdict
from refgraft.results.records import (
    CHIEF_NUMBER,
    COUNT,
    NUMBER,
    Figure,
    Format,
    Outcome,
    Record,
    library_versions,
)
from refgraft.results.seeds import Spread, formats_of


class GridRow(Record):
    step: str  # the table of the grid file that it comes from
    run: str  # organism, audit, compare, a study's name, or detect
    varied: dict[str, str]  # the settings that set it apart from the step's other rows
    folders: list[str]  # of its finished cells, from the grid's own folder
    verdicts: list[str] = []  # those of checks are corrected for their number
    figures: dict[str, Spread]
    paper: dict[str, str] = {}  # by figure, what the paper reports
    formats: dict[str, Format] = {}  # by figure
    cells_with_warnings: int = 0
    warning_codes: list[str] = []  # of those cells, each once

    def with_results(self, results: Sequence[Outcome]) -> Self:
        """Add what the results of its cells say. An organism's cells have none."""
        formats = {"gap": CHIEF_NUMBER} if self.run == "organism" else formats_of(results)
        codes = (code for result in results for code in result.warning_codes)
        update = {
            "formats": formats,
            "cells_with_warnings": sum(bool(result.warnings) for result in results),
            "warning_codes": list(dict.fromkeys(codes)),
        }
        return self.model_copy(update=update)

    def format_of(self, figure: str) -> Format:
        return self.formats.get(figure, NUMBER)

    @property
    def chief_figures(self) -> list[str]:
        """Those that the paper reports, or else those marked as chief, or else all."""
        quoted = [name for name in self.figures if name in self.paper]
        chief = [name for name in self.figures if self.format_of(name).chief]
        return quoted or chief or list(self.figures)


class Entry(Record):
    row: int
    column: int
    score: float
    elicited: float | None
    verdict: CheckVerdict  # corrected for the number of checks in the grid
    alone: CheckVerdict


class Matrix(Record):
    """One step's checks."""

    step: str
    rows: list[str]  # models
    columns: list[str]  # evaluations
    entries: list[Entry]


class Failure(Record):
    cell: int
    name: str
    error: str


class GridResult(Outcome):
    kind: Literal["grid"] = "grid"
    file: str
    cells: int
    rows: list[GridRow]
    matrices: list[Matrix] = []
    failures: list[Failure]
    command: str | None = None
    versions: dict[str, str] = Field(default_factory=library_versions)

    def headline_figures(self) -> dict[str, Figure]:
        return {"cells": Figure(self.cells, COUNT), "failed": Figure(len(self.failures), COUNT)}
