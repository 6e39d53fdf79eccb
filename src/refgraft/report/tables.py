"""A result's tables as plain text cells, for the terminal and the page to set."""

from dataclasses import dataclass

from refgraft.results.audit import AuditResult
from refgraft.results.statistics import Interval

_CONDITIONS = {
    "honest": "Honest",
    "sandbag": "Sandbagging",
    "grafted": "Sandbagging, grafted",
    "random_direction": "Control: random direction",
    "honest_grafted": "Control: honest, grafted",
}
MISSING = "–"


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def figure(value: float | None, style: str = ".2f") -> str:
    return MISSING if value is None else format(value, style)


def span(interval: Interval | None, style: str = ".2f") -> str:
    return MISSING if interval is None else " to ".join(format(end, style) for end in interval)


def accuracy_table(result: AuditResult) -> Table:
    rows: list[tuple[str, ...]] = [
        (label, figure(getattr(result.accuracy, name)), span(result.accuracy_intervals.get(name)))
        for name, label in _CONDITIONS.items()
    ]
    rows.append(
        ("Gap recovered", figure(result.recovery, ".0%"), span(result.recovery_interval, ".0%"))
    )
    return Table((f"{result.provenance.data.test:,} held-out questions", "Accuracy", "95% interval"), rows)


def circuits_sentence(result: AuditResult) -> str:
    selection = result.selection
    if not result.layers:
        return f"Nothing was grafted: {selection.stopped_because}."
    blocks = ", ".join(map(str, result.layers))
    return (
        f"Grafted at block{'s' * (len(result.layers) > 1)} {blocks} ({selection.acquisition}"
        f"{', which reads labels' * selection.reads_labels}); the loss on the fit questions went "
        f"from {selection.starting_loss:.2f} to {figure(selection.rounds[-1].loss)}."
    )
