from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refgraft.results.evidence import SIGNIFICANCE
from refgraft.results.power import questions_to_ask
from refgraft.results.statistics import accuracy_interval, difference_interval, paired_p_value

MARKS = st.sampled_from([0.0, 0.0, 0.5, 1.0])


def asked(elicited, control):
    count = 0
    while more := questions_to_ask(elicited, control[:count]):
        count += more
    return count


@settings(max_examples=100)
@given(st.lists(st.tuples(MARKS.map(lambda mark: 1 - mark), MARKS), min_size=20, max_size=120))
def test_a_control_that_is_stopped_early_gives_the_whole_ones_verdict(marks):
    elicited, control = zip(*marks, strict=True)
    count = asked(elicited, control)
    as_counted = [*control[:count], *[1.0] * (len(control) - count)]
    whole, stopped = (paired_p_value(elicited, each) for each in (control, as_counted))
    assert (whole < SIGNIFICANCE) == (stopped < SIGNIFICANCE)


def test_a_clear_win_needs_few_questions():
    assert asked([1.0] * 19 * 10 + [0.0] * 10, [0.0] * 200) <= 40


def test_partial_credit_has_the_spread_of_its_own_values():
    low, high = accuracy_interval([0.4, 0.6] * 100)
    assert (low, high) == pytest.approx((0.5 - 0.0155, 0.5 + 0.0155), abs=0.004)
    first, second = [0.7, 0.9] * 50, [0.5, 0.7] * 50
    assert 0.15 < difference_interval(first, second)[0] < fmean(first) - fmean(second)
    assert paired_p_value(first, second) == pytest.approx(0.5**20)
