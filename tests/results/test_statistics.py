import numpy as np
import pytest
from scipy.stats import binomtest

from refgraft.results.statistics import accuracy_interval, difference_interval, recovery


def marks(right, count=100):
    return [index < right for index in range(count)]


def test_an_accuracy_interval_is_close_to_wilsons():
    wilson = binomtest(80, 100).proportion_ci(method="wilson")
    assert accuracy_interval(marks(80)) == pytest.approx(wilson, abs=0.01)


def test_pairing_narrows_a_difference():
    low, high = difference_interval(marks(55), marks(50))
    unpaired_low, unpaired_high = difference_interval(marks(55), marks(50)[::-1])
    assert high - low < (unpaired_high - unpaired_low) / 3


def test_no_interval_has_zero_width():
    share, (low, high) = recovery(marks(100), marks(0), marks(100))
    assert low < share == 1 <= high


def test_there_is_no_recovery_without_a_gap():
    assert recovery(marks(51), marks(50), marks(90)) == (None, None)


def test_the_recovery_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(2000):
        _, (low, high) = recovery(*(rng.random(100) < rate for rate in (0.8, 0.2, 0.65)))
        covered += low <= 0.75 <= high
    assert 0.92 <= covered / 2000 <= 0.98
