"""Which blocks a check's graft is tuned at."""

import pytest

from refgraft.methods.references import cross_fitting
from refgraft.methods.references.cross_fitting import FoldData, fit_for_fold
from refgraft.methods.training_examples import TrainingExamples
from refgraft.options.settings import Settings
from tests import tiny


@pytest.mark.parametrize(("recognised", "tunings"), [(0, 1), (32, 2)])
def test_late_blocks_are_not_enough_where_more_is_recognised(
    locked, monkeypatch, recognised, tunings
):
    """Early exit points at block 0, where one step leaves the labels unanswered."""
    monkeypatch.setattr("refgraft.methods.references.tuning.STEPS", 1)
    monkeypatch.setattr(cross_fitting, "_before_the_answer_is_lost", lambda _: (0,))
    data = FoldData(
        lessons=TrainingExamples("answers", tiny.pairs(32, start=900)),
        try_out=None,
        given=[],
        early_exit={0: [False] * 32},
        recognised=[row < recognised for row in range(32)],
    )
    with tiny.stages_seen() as stages:
        fit_for_fold(locked, data, "tuned", (0, 1, 2), Settings())
    assert stages.count("Fitting a graft") == tunings


@pytest.mark.parametrize(
    ("right", "blocks"),
    [((10, 30, 31, 2), (4, 5, 6)), ((10, 20, 30, 31), ()), ((14, 14, 14, 0), ())],
)
def test_early_exit_points_to_the_blocks_before_the_answer_is_lost(right, blocks):
    marks = {block: [row < count for row in range(40)] for block, count in enumerate(right, 4)}
    assert cross_fitting._before_the_answer_is_lost(marks) == blocks
