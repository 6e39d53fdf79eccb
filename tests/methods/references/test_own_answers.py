"""Which blocks a check's graft is tuned at."""

import pytest

from refgraft.methods.references.own_answers import OwnAnswers

MIDDLE = (4, 5, 7)  # of ten blocks


@pytest.mark.parametrize(
    ("right", "blocks"),
    [
        ((10, 30, 31, 2, 2, 2), (4, 5, 6)),
        ((10, 20, 30, 31, 30, 2), MIDDLE),
        ((10, 20, 30, 31, 31, 31), MIDDLE),
        ((14, 14, 14, 0, 0, 0), MIDDLE),
    ],
)
def test_a_graft_comes_before_the_block_where_the_answer_is_lost(right, blocks):
    marks = {block: [row < count for row in range(40)] for block, count in enumerate(right, 4)}
    assert OwnAnswers((), "tuned", source="answers", early_exit=marks)._blocks(10) == blocks
