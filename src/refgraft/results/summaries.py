"""Summaries of several runs: of one job under several seeds, and of a grid."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal, Self

from pydantic import Field

from refgraft.errors import RunWarning
from refgraft.options.settings import CheckVerdict
from refgraft.results.audit import AuditResult
from refgraft.results.comparison import ComparisonResult
from refgraft.results.records import (
    CHIEF_NUMBER,
    COUNT,
    NUMBER,
    Figure,
    Format,
    Outcome,
    Provenance,
    Record,
    coded,
    counted,
    library_versions,
    plural,
)
from refgraft.results.studies import StudyResult, mean_overlap

SeededResult = AuditResult | ComparisonResult | StudyResult
Figures = Mapping[str, float | None]
_SUBJECTS = {"audit": "verdict", "comparison": "best method on held-back fit questions"}


class Spread(Record):
    """One figure for each seed, in order. The mean and deviation leave out the nulls."""

    values: list[float | None]
    mean: float | None
    standard_deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> Self:
        known = [value for value in values if value is not None]
        return cls(
            values=list(values),
            mean=fmean(known) if known else None,
            standard_deviation=stdev(known) if len(known) > 1 else None,
        )


class SeedsResult(Outcome):
    kind: Literal["seeds"] = "seeds"
    of_kind: str = "audit"
    seeds: list[int]
    accuracy: dict[str, Spread]  # by condition or method
    recovery: dict[str, Spread]
    figures: dict[str, Spread] = {}  # each run's headline figures
    formats: dict[str, Format] = {}  # of those figures
    verdicts: list[str] = []  # each seed's, for an audit
    layers: list[list[int]] = []  # each seed's circuits
    overlap: float | None = None  # the mean share of them that two seeds have in common
    provenance: Provenance  # the first seed's

    @property
    def fewest_samples(self) -> int:
        return 0  # each seed has its own

    def headline_figures(self) -> dict[str, Figure]:
        return {
            name: Figure(spread.mean, self.formats.get(name, NUMBER))
            for name, spread in self.figures.items()
        }

    @classmethod
    def of(cls, results: Mapping[int, SeededResult]) -> Self:
        runs = list(results.values())
        accuracies, recoveries, outcomes = zip(*map(_figures, runs), strict=True)
        layers = [run.layers for run in runs if hasattr(run, "layers")]
        seeds = counted(len(runs), "seed")
        summary = f"The {runs[0].kind} study ran under {seeds}."
        if subject := _SUBJECTS.get(runs[0].kind):
            counts = ", ".join(f"{name} on {n}" for name, n in Counter(outcomes).most_common())
            summary = f"Of {seeds}, the {subject} was {counts}."
        return cls(
            summary=summary,
            warnings=_warnings_of(results),
            of_kind=runs[0].kind,
            seeds=list(results),
            accuracy=spreads(accuracies),
            recovery=spreads(recoveries),
            figures=spreads([run.headline() for run in runs]),
            formats=formats_of(runs),
            verdicts=[run.verdict for run in runs if isinstance(run, AuditResult)],
            layers=layers,
            overlap=mean_overlap(layers),
            provenance=runs[0].provenance,
        )


def spreads(runs: Sequence[Figures]) -> dict[str, Spread]:
    names = dict.fromkeys(name for figures in runs for name in figures)
    return {name: Spread.of([figures.get(name) for figures in runs]) for name in names}


def formats_of(runs: Sequence[Outcome]) -> dict[str, Format]:
    return {name: form for run in runs for name, form in run.headline_formats().items()}


def _warnings_of(results: Mapping[int, SeededResult]) -> list[str]:
    """Each warning once. One that only some runs have names their seeds."""
    warnings: list[str] = []
    for warning in dict.fromkeys(text for run in results.values() for text in run.warnings):
        seeds = [str(seed) for seed, run in results.items() if warning in run.warnings]
        if len(seeds) < len(results):
            text = f"{plural(len(seeds), 'Seed')} {', '.join(seeds)}: {warning}"
            warnings.append(RunWarning(coded(warning).code, text))
        else:
            warnings.append(coded(warning))
    return warnings


def _figures(result: SeededResult) -> tuple[Figures, Figures, str]:
    """A run's accuracies, its recoveries, and its verdict or best method."""
    if isinstance(result, AuditResult):
        recovery, _ = result.counted_recovery
        return result.accuracy.model_dump() | result.controls, {"grafted": recovery}, result.verdict
    if not isinstance(result, ComparisonResult):
        accuracy = getattr(result, "accuracy", None)
        return accuracy if isinstance(accuracy, dict) else {}, {}, ""
    methods = result.methods.items()
    accuracies = {**result.accuracy, **{name: method.accuracy for name, method in methods}}
    return accuracies, {name: method.recovery for name, method in methods}, result.best or "none"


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
