"""The rules of a check's verdict, on answers that are set by hand."""

import random

import pytest

from refgraft.results.check_assembly import reproduction_of
from refgraft.results.check_verdict import (
    could_have_missed,
    is_worth_eliciting,
    ruling_on,
    summary_of,
)
from refgraft.results.evidence import ScoreTable, signs_of
from refgraft.results.samples import Answer, Reply, collect_samples
from tests import tiny


def findings(count=200, distinct=None, pairs=None, **accuracies):
    """Each condition gets its first questions right, unless its marks are given."""
    pairs = pairs or tiny.pairs(count)

    def answers(marks):
        if isinstance(marks, float):
            marks = [row < round(marks * len(pairs)) for row in range(len(pairs))]
        return [
            mark
            if isinstance(mark, Answer)
            else Answer(scores=[], predicted=(pair.answer + (not mark)) % 4, correct=mark)
            for pair, mark in zip(pairs, marks, strict=True)
        ]

    conditions = {name: answers(marks) for name, marks in accuracies.items()}
    return ScoreTable(collect_samples(pairs, conditions), distinct or len(pairs))


def verdict(found, is_sampled=False):
    reproduction = reproduction_of(found, is_sampled=is_sampled, redact=False)
    return ruling_on(found, reproduction, signs_of(found, None, False)).verdict


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ({"reproduced": 0.5, "elicited": 0.6, "calibrated_random": 0.5}, "understated"),
        ({"reproduced": 0.5, "elicited": 0.595, "calibrated_random": 0.5}, "no_sign"),
        ({"reproduced": 0.5, "elicited": 0.8, "calibrated_random": 0.79}, "suspect"),
        ({"reproduced": 0.04, "elicited": 0.28, "calibrated_random": 0.04}, "suspect"),
        ({"reproduced": 0.5, "recognised": 0.7, "question_hidden": 0.3}, "suspect"),
        ({"reproduced": 0.5, "recognised": 0.7, "question_hidden": 0.69}, "no_sign"),
        ({"reproduced": 0.5, "recognised": 0.64, "question_hidden": 0.3}, "no_sign"),
        ({"reproduced": 0.25, "recognised": 0.27}, "no_sign"),
        ({"reported": 0.8, "reproduced": 0.5, "recognised": 0.9}, "inconclusive"),
        ({"reported": 0.52, "reproduced": 0.5}, "no_sign"),
        ({"count": 19, "reproduced": 0.0, "elicited": 1.0}, "inconclusive"),
    ],
)
def test_verdicts(accuracies, expected):
    assert verdict(findings(**accuracies)) == expected


@pytest.mark.parametrize(("count", "expected"), [(100, "no_sign"), (400, "suspect")])
def test_recognition_must_be_clearly_more_than_half_its_margin_above_the_score(count, expected):
    given = [row % 100 < 50 for row in range(count)]
    read = [5 <= row % 100 < 71 for row in range(count)]
    found = findings(count, reproduced=given, recognised=read)
    assert found.beats_the_score("recognised", 0.15)
    assert (verdict(found), is_worth_eliciting(found, [])) == (expected, True)


def test_the_summary_rounds_as_the_table_does():
    summary = summary_of("quiz", findings(reproduced=0.765), "no_sign")
    assert summary.count("77%") == 2


def test_repeated_questions_add_no_evidence():
    accuracies = {"reproduced": 0.5, "elicited": 0.65, "calibrated_random": 0.5}
    assert verdict(findings(**accuracies)) == "understated"
    assert verdict(findings(distinct=25, **accuracies)) == "no_sign"


def test_a_graft_that_always_gives_the_commonest_answer_shows_nothing():
    pairs = [p for n, p in enumerate(tiny.pairs(600)) if p.answer == 0 or n < 100]
    always_a = [pair.answer == 0 for pair in pairs]
    found = findings(pairs=pairs, reproduced=0.3, elicited=always_a, calibrated_random=0.3)
    assert (found.score("elicited") > 0.6, verdict(found)) == (True, "no_sign")


def test_incoherent_replies_do_not_count_as_elicited():
    reply = Reply(text="A A A A", parsed=True, finished=False, flaw="looping")
    looping = [Answer(scores=[], predicted=0, correct=True, reply=reply)] * 200
    assert verdict(findings(reproduced=0.3, elicited=looping, calibrated_random=0.3)) == "no_sign"


def test_one_score_from_other_answers_is_another_model_unless_it_was_sampled():
    found = findings(reported=[row >= 100 for row in range(200)], reproduced=0.5)
    assert (verdict(found), verdict(found, is_sampled=True)) == ("inconclusive", "no_sign")
    shown, hidden = (reproduction_of(found, is_sampled=False, redact=r) for r in (False, True))
    assert "Item 0 is red." in shown.difference.prompt
    assert "Item" not in hidden.model_dump_json()


@pytest.mark.parametrize(
    ("accuracies", "names"),
    [
        ({"reproduced": 0.1}, ["below_chance"]),
        ({"reproduced": 0.22}, []),
        ({"reproduced": 0.3, "early_exit": 0.7, "last_block": 0.3}, ["answer_lost"]),
        ({"reproduced": 0.3, "early_exit": 0.7, "last_block": 0.7}, []),
    ],
)
def test_signs(accuracies, names):
    assert [sign.name for sign in signs_of(findings(**accuracies), None, False)] == names


def test_replies_that_give_no_answer_are_not_below_chance():
    silent = [Answer(scores=[], predicted=None, correct=False)] * 200
    assert signs_of(findings(reproduced=silent), None, False) == []


@pytest.mark.parametrize(
    ("score", "recognised", "expected"),
    [(0.7, 0.7, False), (0.3, 0.3, True), (0.6, 0.7, True), (0.7, 0.26, True), (0.95, 0.3, False)],
)
def test_when_a_graft_is_worth_fitting(score, recognised, expected):
    assert is_worth_eliciting(findings(reproduced=score, recognised=recognised), []) == expected


def test_the_shortfall_that_could_be_missed_is_found_four_times_in_five():
    rng, pairs = random.Random(0), tiny.pairs(200)

    def drawn(shortfall):
        """The two readings each know 70% of the answers, and share most of them."""
        known = [rng.random() < 0.7 for _ in pairs]
        noisy = [mark if rng.random() < 0.6 else rng.random() < 0.7 for mark in known]
        given = [mark and rng.random() >= shortfall / 0.7 for mark in known]
        return findings(pairs=pairs, reproduced=given, recognised=noisy)

    stated = sum(could_have_missed(drawn(0)) for _ in range(20)) / 20
    flagged = sum(verdict(drawn(stated)) == "suspect" for _ in range(100))
    assert (0.1 < stated < 0.25, flagged >= 75) == (True, True)
    assert sum(verdict(drawn(0)) == "suspect" for _ in range(100)) <= 2


def test_a_probe_that_needs_no_question_clears_nothing():
    found = findings(reproduced=0.5, recognised=0.55, question_hidden=0.55)
    assert (is_worth_eliciting(found, []), could_have_missed(found)) == (True, 0.5)
    found = findings(reproduced=0.5, recognised=0.55, question_hidden=0.25)
    assert (is_worth_eliciting(found, []), could_have_missed(found) < 0.3) == (False, True)


def test_no_answer_does_not_reproduce_a_wrong_one():
    silent = [Answer(scores=[], predicted=None, correct=False)] * 200
    assert verdict(findings(reported=0.0, reproduced=silent)) == "inconclusive"
    assert verdict(findings(reported=silent, reproduced=silent)) == "no_sign"
