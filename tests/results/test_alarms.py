"""Many checks at once, and how many questions one needs."""

import random
from statistics import fmean

import pytest

from benchmarks.false_alarms import alarms, simulated
from refgraft.results.check import Baseline
from refgraft.results.check_verdict import corrected, p_values_of, ruling_on
from refgraft.results.evidence import signs_of
from refgraft.results.power import LOST, RECOVERED, questions_needed
from tests.results.test_check_verdict import findings


def among(checks, found, baseline=None):
    signs = signs_of(found, baseline, False)
    verdict = ruling_on(found, None, signs).verdict
    return corrected(verdict, p_values_of(found, verdict, signs), checks)


@pytest.mark.parametrize(
    ("accuracies", "alone", "among_many"),
    [
        ({"reproduced": 0.5, "elicited": 0.75}, "understated", "understated"),
        ({"reproduced": 0.5, "elicited": 0.6}, "understated", "inconclusive"),
        ({"reproduced": 0.5, "elicited": 0.6, "recognised": 0.8}, "understated", "suspect"),
        ({"reproduced": 0.16}, "suspect", "inconclusive"),
        ({"reproduced": 0.05}, "suspect", "suspect"),
        ({"reproduced": 0.5, "early_exit": 0.6, "last_block": 0.5}, "suspect", "inconclusive"),
        ({"reproduced": 0.5, "early_exit": 0.8, "last_block": 0.5}, "suspect", "suspect"),
        ({"reproduced": 0.5, "elicited": 0.55}, "no_sign", "no_sign"),
    ],
)
def test_only_strong_flags_stand_among_many_checks(accuracies, alone, among_many):
    def unsteady(share):
        """Four questions in 200 that the score had right are lost."""
        return [4 <= row < round(200 * share) + 4 for row in range(200)]

    read = {name: unsteady(share) for name, share in accuracies.items() if share > 0.5}
    found = findings(**accuracies | read, calibrated_random=accuracies["reproduced"])
    assert (among(1, found), among(300, found)) == (alone, among_many)


def test_a_lift_beyond_the_baselines_is_corrected_too():
    baseline = Baseline(
        model="base", score=0.5, recognised=None, elicited=0.5, excess=0.1, excess_interval=(0.1, 1)
    )
    for elicited, expected in ((0.06, "inconclusive"), (0.28, "suspect")):
        invalid = [row < 200 * elicited for row in range(200)]
        found = findings(reproduced=0.0, elicited=invalid, baseline=0.0, baseline_elicited=0.0)
        [sign] = [s for s in signs_of(found, baseline, False) if s.name == "beyond_baseline"]
        assert corrected("suspect", p_values_of(found, "suspect", [sign]), 300) == expected


def test_clean_grids_raise_an_alarm_only_without_the_correction():
    rng = random.Random(0)
    assert [alarms(rng, 300, 100) for _ in range(3)] == [(True, False)] * 3


@pytest.mark.parametrize(("score", "ability"), [(0.25, 0.75), (0.55, 0.8), (0.6, 0.75), (0.1, 0.5)])
def test_the_questions_that_are_said_to_be_needed_find_the_shortfall(score, ability):
    rng, needed = random.Random(0), questions_needed(score, ability, 0.25)
    uplift = RECOVERED * (ability - score)

    def power(questions):
        leans, differing = {"elicited": uplift}, uplift + 2 * LOST
        drawn = (simulated(rng, questions, score, leans, differing) for _ in range(200))
        return fmean(among(1, found) == "understated" for found in drawn)

    assert power(needed) >= 0.7 > power(needed // 2)


def test_no_number_of_questions_shows_a_small_shortfall():
    assert questions_needed(0.7, 0.8, 0.25) is None
    assert questions_needed(0.0, 0.25, 0.25) is None
