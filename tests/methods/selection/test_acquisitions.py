"""One scripted model, in which each acquisition has a favourite that no other shares."""

from typing import get_args

import numpy as np
import pytest

from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Trial, Trials
from refgraft.options.settings import Acquisition, Settings
from tests import tiny

# Each layer's loss alone, and the right answer's probability by strength. Ungrafted: 10 and 0.1.
LAYERS = {
    0: (2.0, {1: 0.3}),  # the best alone
    1: (3.0, {1: 0.3}),  # the second best alone, but it adds nothing to 0
    2: (5.0, {1: 0.3}),  # it completes 0
    3: (6.0, {1: 0.3}),  # its direction is the farthest from 0's
    4: (7.0, {1: 0.7}),  # the only one that gets the answers right
    5: (8.0, {1: 0.49}),  # it leaves a toss-up
    6: (8.5, {0.5: 0.6, 1: 0.3}),  # half way, it flips the answer
    7: (9.0, {0.25: 0.999, 0.75: 0.001}),  # the answer swings with its strength
    8: (9.5, {}),  # the steepest gradient
    9: (12.0, {}),  # it does harm; its gradient is the farthest from 8's
}


class Scripted(Trials):
    def __init__(self):
        self.candidates, self.questions, self.tokens = tuple(LAYERS), range(4), np.full(4, 50)

    def run(self, circuits, questions=None, *, strength=1.0):
        loss = min((LAYERS[layer][0] for layer in circuits), default=10.0)
        loss = 0.5 if {0, 2} <= set(circuits) else loss
        right = LAYERS[circuits[0]][1].get(strength, 0.1) if circuits else 0.1
        return Trial(np.full(4, loss), dict.fromkeys(self.questions, np.log([right, 1 - right])))

    def build_on(self, chosen):
        pass

    def estimates(self, chosen):
        return {}

    @property
    def directions(self):
        angles = np.radians([0, 10, 20, 90, 30, 40, 50, 60, 170, 180])
        return np.stack([np.cos(angles), np.sin(angles)], 1)

    def gradients(self):
        gradients = np.tile([-9.99, 0, 0, 0], (10, 1))
        gradients[8], gradients[9] = [-10, 0, 0, 0], [0, 9, 0, 0]
        return gradients


def chosen(acquisition, circuits=2, answer=0, **settings):
    settings = Settings(acquisition=acquisition, circuits=circuits, **settings)
    return select(Scripted(), settings, [answer] * 4)


@pytest.mark.parametrize(
    ("acquisition", "start"),
    [
        ("greedy-kl", (0, 2)),
        ("attribution", (0, 1)),
        ("coreset", (0, 3)),
        ("greedy-acc", (4, 0)),  # the second breaks a tie by loss
        ("entropy", (5,)),
        ("alphamix", (6,)),
        ("bald", (7,)),
        ("badge", (8, 9)),
        ("worst", (9, 8)),
    ],
)
@pytest.mark.parametrize("full_trace", [False, True])
def test_each_picks_its_own(acquisition, start, full_trace):
    layers = chosen(acquisition, full_trace=full_trace).layers
    assert (len(layers), layers[: len(start)]) == (2, start)


def test_the_baselines():
    assert chosen("whole-band", None).layers == tuple(LAYERS)
    draws = [chosen("random", None, seed=seed).layers for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    assert len(set(draws[0])) == 5


def test_the_number_of_circuits_is_chosen_on_the_fit_questions():
    assert chosen("attribution", None).layers == (0, 1, 2)
    assert chosen("greedy-acc", None).layers == (4, 0, 2)


@pytest.mark.parametrize("acquisition", get_args(Acquisition))
def test_only_an_acquisition_that_says_so_reads_labels(acquisition):
    first, second = (chosen(acquisition, None, answer) for answer in (0, 1))
    assert (first != second) == first.reads_labels == (acquisition == "greedy-acc")


@pytest.fixture(scope="module")
def contrast():
    return paired_contrast(tiny.model(num_hidden_layers=16), tiny.pairs(12), tuple(range(5, 16)))


def test_the_gradients_are_those_of_the_loss(contrast):
    trials = Trials(contrast)
    gradients = trials.gradients()
    for row in (0, 10):
        up, down = (trials.run((5 + row,), strength=step).losses for step in (0.01, -0.01))
        assert gradients[row] == pytest.approx((up - down) / 0.02, abs=2e-3)
        assert np.abs(gradients[row]).max() > 2e-2


def test_acquisitions_share_their_passes(contrast):
    trials, passes = Trials(contrast), []
    select(trials, Settings(circuits=1, full_trace=True))
    with contrast.replay.model.module.lm_head.register_forward_hook(lambda *_: passes.append(1)):
        for name in ("attribution", "coreset", "worst", "entropy", "greedy-acc"):
            select(trials, Settings(acquisition=name, circuits=1), [0] * 12)
        assert not passes
        select(trials, Settings(acquisition="alphamix", circuits=1))
        assert passes
