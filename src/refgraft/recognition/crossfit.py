"""One probe for each fold, each of which answers only the questions that it was not fitted on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from refgraft.data.evaluation import Item
from refgraft.data.splits import Fold
from refgraft.recognition.probe import Options, Probe, fit_probe

LEAST_LABELS = 4  # a fold with fewer readable fit questions gets no probe
_INNER_FOLDS = 4


@dataclass(frozen=True)
class Recognised:
    choice: int
    by_block: list[int]


class CrossFit:
    """`residuals` holds some rows' options, each [blocks, options, width].

    `depths` limits each fold's probe to that many of the first blocks.
    """

    def __init__(
        self,
        items: Sequence[Item],
        folds: Sequence[Fold],
        residuals: Mapping[int, Tensor],
        depths: Sequence[int] | None = None,
    ) -> None:
        self._folds = folds
        self.probes: dict[int, Probe] = {}  # by the number of the fold
        for number, fold in enumerate(folds):
            rows = [row for row in fold.fit if row in residuals and items[row].pair.right_choices]
            depth = None if depths is None else depths[number]
            if len(rows) >= LEAST_LABELS and depth != 0:
                options = Options.of([residuals[row][:depth] for row in rows])
                answers = [items[row].pair.right_choices for row in rows]
                self.probes[number] = fit_probe(options, answers)

    def predict(self, residuals: Mapping[int, Tensor]) -> dict[int, Recognised]:
        """The answers to those of these rows that a fold tests."""
        found: dict[int, Recognised] = {}
        for number, probe in self.probes.items():
            if rows := [row for row in self._folds[number].test if row in residuals]:
                options = Options.of([residuals[row][: len(probe.directions)] for row in rows])
                found.update(zip(rows, map(Recognised, *probe.predict(options)), strict=True))
        return found


def recognised_within(
    items: Sequence[Item], rows: Sequence[int], residuals: Mapping[int, Tensor]
) -> dict[int, int]:
    """Cross-fit on these rows alone. Those that repeat a question must be next to each other."""
    size = len(rows) // _INNER_FOLDS + 1
    folds = [
        Fold([*rows[:start], *rows[start + size :]], list(rows[start : start + size]))
        for start in range(0, len(rows), size)
    ]
    found = CrossFit(items, folds, residuals).predict(residuals)
    return {row: each.choice for row, each in found.items()}
