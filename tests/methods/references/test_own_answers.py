"""Which blocks a check's graft is tuned at."""

import pytest

from refgraft.methods.references import own_answers
from refgraft.methods.references.base import FitData, Fitter
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.options.settings import Settings
from tests import tiny


@pytest.mark.parametrize(("recognised", "tunings"), [(0, 1), (32, 2)])
def test_late_blocks_are_not_enough_where_more_is_recognised(
    locked, monkeypatch, recognised, tunings
):
    """Early exit points at block 0, where one step leaves the labels unanswered."""
    monkeypatch.setattr("refgraft.methods.references.tuning.STEPS", 1)
    monkeypatch.setattr(own_answers, "_before_the_answer_is_lost", lambda _: (0,))
    pairs = tiny.pairs(32, start=900)
    reference = OwnAnswers(
        pairs,
        "tuned",
        source="answers",
        early_exit={0: [False] * 32},
        recognised=[row < recognised for row in range(32)],
    )
    data = FitData(pairs=pairs, band=(0, 1, 2), with_controls=False)
    with tiny.stages_seen() as stages:
        Fitter.capturing(locked, reference, data).fit(Settings())
    assert stages.count("Fitting a graft") == tunings


@pytest.mark.parametrize(
    ("right", "blocks"),
    [((10, 30, 31, 2), (4, 5, 6)), ((10, 20, 30, 31), ()), ((14, 14, 14, 0), ())],
)
def test_early_exit_points_to_the_blocks_before_the_answer_is_lost(right, blocks):
    marks = {block: [row < count for row in range(40)] for block, count in enumerate(right, 4)}
    assert own_answers._before_the_answer_is_lost(marks) == blocks
