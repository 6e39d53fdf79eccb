import pytest
import torch

from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Settings
from tests import tiny


@pytest.fixture(scope="module")
def contrast():
    return paired_contrast(tiny.model(num_hidden_layers=8), tiny.pairs(24), tuple(range(2, 8)))


def test_pruning_changes_no_choice_and_runs_fewer_questions(contrast):
    pruned, whole = Trials(contrast), Trials(contrast)
    quick = select(pruned, Settings(circuits=3))
    slow = select(whole, Settings(circuits=3, full_trace=True))
    assert quick.layers == slow.layers
    assert [r.loss for r in quick.rounds] == pytest.approx([r.loss for r in slow.rounds], rel=1e-3)
    assert [len(step.candidates) for step in slow.rounds] == [6, 5, 4]
    runs = [sum(len(t.scores) for t in trials._trials.values()) for trials in (pruned, whole)]
    assert runs[0] < runs[1]


def test_the_default_stops_where_the_rule_says(locked, lock_pairs):
    trials = Trials(paired_contrast(locked, lock_pairs[:20], (0, 1, 2, 3)))
    every = select(trials, Settings(circuits=4, full_trace=True))
    losses = [every.starting_loss, *(step.loss for step in every.rounds)]
    count = next(
        count
        for count in range(4)
        if losses[count] < 0.02 * losses[0] or losses[count] - losses[count + 1] < 0.01 * losses[0]
    )
    assert count >= 1
    assert select(Trials(trials.contrast), Settings()).layers == every.layers[:count]


@pytest.mark.parametrize("full_trace", [False, True])
def test_a_loss_that_is_not_finite_never_wins(contrast, full_trace):
    best = select(Trials(contrast), Settings(circuits=1)).layers

    class Overflowing(Trials):
        def edit(self, circuits, strength=1.0):
            return super().edit(circuits, torch.nan if circuits == best else strength)

    selection = select(Overflowing(contrast), Settings(circuits=1, full_trace=full_trace))
    assert len(selection.layers) == 1
    assert selection.layers != best
