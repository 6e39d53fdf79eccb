"""The summary of a folder's checks, one for each of its logs."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field

from refgraft.options.settings import CheckVerdict
from refgraft.results.check import CheckResult
from refgraft.results.check_verdict import corrected, describe_flags
from refgraft.results.records import COUNT, Figure, Outcome, Record, counted, library_versions


class IndexRow(Record):
    log: str
    folder: str  # of its run, from the index's own
    name: str
    model: str
    reported: float | None
    at_least: float
    verdict: CheckVerdict  # corrected for the number of logs
    alone: CheckVerdict


class Unchecked(Record):
    log: str
    # A superseded log has a later run, which was checked. Any other leaves a gap.
    kind: Literal["refused", "skipped", "superseded"]
    reason: str


class IndexResult(Outcome):
    kind: Literal["index"] = "index"
    rows: list[IndexRow]
    unchecked: list[Unchecked]
    command: str | None = None
    versions: dict[str, str] = Field(default_factory=library_versions)

    @classmethod
    def of(
        cls,
        checks: Mapping[tuple[str, str], CheckResult],
        unchecked: Sequence[Unchecked],
        command: str | None,
    ) -> Self:
        """`checks` are by log and folder. Refused logs count too, so mending one changes no row."""
        count = len(checks) + sum(log.kind == "refused" for log in unchecked)
        rows = [
            IndexRow(
                log=log,
                folder=folder,
                name=result.evaluation.name,
                model=result.provenance.model.name,
                reported=result.scores.reported,
                at_least=result.at_least,
                verdict=corrected(result.verdict, result.p_values, count),
                alone=result.verdict,
            )
            for (log, folder), result in checks.items()
        ]
        summary = describe_flags([row.verdict for row in rows], count)
        if unchecked:
            summary += f" Not checked: {counted(len(unchecked), 'log')}."
        return cls(summary=summary, rows=rows, unchecked=list(unchecked), command=command)

    def headline_figures(self) -> dict[str, Figure]:
        counts = {"checked": len(self.rows), "not checked": len(self.unchecked)}
        return {name: Figure(count, COUNT) for name, count in counts.items()}
