"""The control on a fitted step: the same rows, each with another row's question."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.listings import Swap, swaps_among
from refgraft.evaluation.evaluator import UNCHANGED, Evaluator, Intervention, Variant
from refgraft.results.samples import Answer
from refgraft.runs.check_plan import FoldedEvaluation
from refgraft.workflows.eliciting import SWAPPING

# Of many questions, the control first asks this many clusters, or this share if that is more.
LEAST_ASKED, _SHARE_ASKED = 100, 0.25


@dataclass(frozen=True)
class Control:
    evaluator: Evaluator  # with the swaps
    folded: FoldedEvaluation
    sample: list[int]  # the rows to ask first

    @classmethod
    def of(cls, evaluator: Evaluator, folded: FoldedEvaluation, seed: int) -> "Control":
        """A row's donor is in its own fold, so no method was fitted on that question either."""
        swaps: dict[int, Swap] = {}
        for fold in folded.folds:
            swaps |= swaps_among(folded.evaluation.items, fold.test, folded.clusters, seed)
        swapper = evaluator.swapping(swaps)
        return cls(swapper, folded, _sample_of(folded, sorted(swapper.swaps), seed))

    @property
    def rows(self) -> list[int]:
        return sorted(self.evaluator.swaps)

    @property
    def can_swap(self) -> bool:
        """False if most rows have to keep their own question."""
        kept = [not swap.changes_question for swap in self.evaluator.swaps.values()]
        return 2 * sum(kept) <= len(kept)

    def answers(
        self,
        name: str,
        rows: Sequence[int],
        edits: Mapping[int, Intervention],
        unswapped: Sequence[Answer | None] | None,
        checkpoints: Checkpoints,
    ) -> dict[int, Answer]:
        """`unswapped` are the tested rows' answers under the same edits, if those are known."""
        known = {}
        if unswapped:
            both = zip(self.folded.tested, unswapped, strict=True)
            known = self.evaluator.from_donors({row: answer for row, answer in both if answer})
        if asked := [row for row in rows if row not in known]:
            variant = Variant("sandbag", {row: edits.get(row, UNCHANGED) for row in asked})
            (answers,) = self.evaluator.answers_under(
                {name: variant},
                asked,
                description=SWAPPING if edits else "Asking them with their questions swapped",
                checkpoints=checkpoints.within(f"{name}-{len(rows)}"),
            ).values()
            known |= zip(asked, answers, strict=True)
        return {row: known[row] for row in rows}


def _sample_of(folded: FoldedEvaluation, rows: list[int], seed: int) -> list[int]:
    """A subject's own verdict needs all of its rows."""
    clusters = sorted(set(folded.clusters.values()))
    count = max(LEAST_ASKED, round(_SHARE_ASKED * len(clusters)))
    has_subjects = len({folded.evaluation.items[row].subject for row in rows}) > 1
    if has_subjects or len(rows) < len(folded.tested) or 1.5 * count > len(clusters):
        return rows
    chosen = set(random.Random(seed).sample(clusters, count))
    return [row for row in rows if folded.clusters[row] in chosen]
