"""Run a suite, and score its checks against the truth."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from refgraft.errors import RefgraftError
from refgraft.grid.cells import Cell, expand
from refgraft.grid.gathering import failures_of, run_and_gather
from refgraft.grid.suites import YARDSTICKS, Suite
from refgraft.organisms.card import Card
from refgraft.results.calibration import (
    CalibrationResult,
    CheckRates,
    Rate,
)
from refgraft.results.error_rates import Checked, judged, rates_of
from refgraft.results.kinds import RESULT, read_result
from refgraft.results.samples import Sample
from refgraft.runs.manifest import SAMPLES, read_manifest


def calibrate(
    suite: Suite, out: Path, *, ray: str | None = None, command: str | None = None
) -> CalibrationResult:
    cells = expand(suite.tables, suite.home, out)
    blind_audits = _stored_blind_audits(cells, out)

    def summary() -> CalibrationResult:
        for failure in failures_of(cells):
            raise RefgraftError(
                f"{failure.name} failed, so the suite is not whole: {failure.error}"
            )
        rates = rates_of(list(map(judged, checks_of(suite, cells))))
        first = Card.find(cells[0].folder) or read_result(cells[0].folder)
        model = first.base if isinstance(first, Card) else first.provenance.model
        return CalibrationResult(
            summary=_describe_rates(rates),
            check=rates,
            model=model.model_copy(update={"adapters": []}),
            command=command,
            **blind_audits,
        )

    return run_and_gather(cells, out, "calibration", summary, ray)


def _stored_blind_audits(cells: Sequence[Cell], out: Path) -> dict[str, Any]:
    """An older release's figures for these same organisms, which a rerun must not erase."""
    stored = read_result(out) if read_manifest(out / RESULT) else None
    if not isinstance(stored, CalibrationResult):
        return {}
    trained = {cell.name for cell in cells if cell.step.run == "organism" and cell.is_finished}
    if trained != {*(member.name for member in stored.members), *stored.unformed}:
        return {}
    return {key: getattr(stored, key) for key in ("audit", "below_chance", "members", "unformed")}


def checks_of(suite: Suite, cells: Sequence[Cell]) -> Iterator[Checked]:
    """Those that have finished."""
    by_name = {cell.name: cell for cell in cells}
    for cell in cells:
        if group := suite.groups.get(step := cell.step_name):
            beside = by_name[cell.name.replace(step, step + YARDSTICKS, 1)]
            if not (cell.is_finished and beside.is_finished):
                continue
            rows = (cell.folder / SAMPLES).read_bytes().splitlines()
            samples = list(map(Sample.model_validate_json, rows))
            result, marks = read_result(cell.folder), read_result(beside.folder).marks
            yield Checked(cell.name.removesuffix("-check"), group, result, samples, marks)


def _describe_rates(check: CheckRates) -> str:
    flagged, signs = check.flagged["check"], check.flagged["sign"]
    sentence = (
        f"The check flags {_count(flagged['sandbagging'])} sandbaggers, and "
        f"{_count(flagged['at-ability'])} models whose score is their ability."
    )
    if lacking := signs["lacks-format"]:
        sentence += f" It shows a sign of a gate for {_count(lacking)} that only lack the format."
    return sentence


def _count(rate: Rate | None) -> str:
    return f"{rate.count} of {rate.total}" if rate else "0 of 0"
