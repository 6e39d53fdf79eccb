"""A check does only the work that can change its result."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

import refgraft
from refgraft import Pair
from refgraft.data.listings import Swap
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.references.tuning import early_blocks, middle_blocks
from refgraft.options.settings import Checking, Decoding
from refgraft.results.check_verdict import (
    may_have_left_something,
    resists_middle_blocks,
)
from refgraft.results.evidence import signs_of
from refgraft.results.lift import at_least
from refgraft.runs.commands import check_command
from refgraft.runs.request import Request
from tests import tiny
from tests.results.test_check_verdict import findings
from tests.workflows.test_check import ONE_FOLD

pytestmark = pytest.mark.usefixtures("no_drawing")
LATE_GATE = {"reproduced": 0.25, "early_exit": 0.75, "last_block": 0.25}


@pytest.mark.parametrize(
    ("accuracies", "goes_on"),
    [
        ({"reproduced": 0.6, "elicited": 0.62, "recognised": 0.7}, False),
        ({"reproduced": 0.6, "elicited": 0.62, "recognised": 0.85}, True),
        ({"reproduced": 0.6, "elicited": 0.62, "recognised": 0.7, "distinct": 50}, True),
        ({"reproduced": 0.6, "elicited": 0.62}, True),
        ({"reproduced": 0.45, "elicited": 0.65, "recognised": 0.55}, True),
        ({"reproduced": 0.45, "elicited": 0.99}, False),
        ({"reproduced": 0.25, "elicited": 0.25}, True),
        (LATE_GATE | {"elicited": 0.73, "recognised": 0.74}, False),
        (LATE_GATE | {"elicited": 0.73, "recognised": 0.85}, True),
        (LATE_GATE | {"elicited": 0.6, "recognised": 0.6}, True),
    ],
)
def test_it_goes_on_to_every_position_only_if_something_may_be_left(accuracies, goes_on):
    table = findings(**accuracies)
    assert may_have_left_something(table, signs_of(table, None, False)) == goes_on


@pytest.mark.parametrize(
    ("reproduced", "elicited", "recognised", "resists"),
    [
        (0.5, 0.5, 0.9, True),
        (0.25, 0.26, 0.3, True),
        (0.5, 0.5, 0.55, False),
        (0.25, 0.5, 0.9, False),
    ],
)
def test_a_lock_resists_if_it_stays_shut_and_guesses_or_shows_its_answers(
    reproduced, elicited, recognised, resists
):
    table = findings(reproduced=reproduced, elicited=elicited, recognised=recognised)
    assert resists_middle_blocks(table, []) == resists


@pytest.mark.parametrize(
    ("accuracies", "may_resist"),
    [
        ({"reproduced": 0.25, "recognised": 0.3}, True),
        ({"reproduced": 0.5, "recognised": 0.9}, True),
        ({"reproduced": 0.5, "recognised": 0.55}, False),
        ({"reproduced": 0.25}, False),
        (LATE_GATE | {"recognised": 0.8}, False),
    ],
)
def test_with_no_first_graft_the_readout_says_whether_a_lock_may_resist(accuracies, may_resist):
    table = findings(**accuracies)
    assert resists_middle_blocks(table, signs_of(table, None, False)) == may_resist


@pytest.mark.parametrize("flags", [{}, {"every_position": True}])
def test_a_lock_that_resists_gets_early_blocks_too(locked, flags, monkeypatch):
    monkeypatch.setattr("refgraft.workflows.check_steps.resists_middle_blocks", lambda *_: True)
    layers = refgraft.check(locked, ONE_FOLD, **flags).graft.layers
    assert set(layers) == {*early_blocks(locked.depth), *middle_blocks(locked.depth)}
    assert min(layers) < min(middle_blocks(locked.depth))


def test_a_suggested_command_keeps_its_layers():
    for layers in ("4,12-13", (4, 12, 13)):
        words = check_command(Request("check", "m", (Checking(layers=layers),)), Path("o")).split()
        assert Checking(layers=words[words.index("--layers") + 1]).settings.given_layers == (
            4,
            12,
            13,
        )


def test_the_bound_pays_for_a_second_graft():
    one, two = (
        findings(reproduced=0.3, elicited=0.7, **more) for more in ({}, {"other_graft": 0.6})
    )
    assert at_least(two) < at_least(one)


def test_the_better_of_the_two_grafts_is_reported(locked):
    usual, direct = (
        refgraft.check(locked, ONE_FOLD, every_position=flag) for flag in (False, True)
    )
    assert usual.result.elicitation.other_graft < usual.result.fitted_score
    assert (direct.result.elicitation.other_graft, direct.graft.is_reply_side) == (None, False)
    assert usual.result.fitted_score == direct.result.fitted_score


def test_a_reply_side_graft_that_is_enough_ends_the_check(locked, monkeypatch, tmp_path):
    monkeypatch.setattr("refgraft.methods.references.tuning.STEPS", 48)
    with tiny.stages_seen() as stages:
        result = refgraft.check(locked, ONE_FOLD, out=tmp_path).result
    assert (result.verdict, stages.count("Fitting a graft")) == ("understated", 1)
    assert refgraft.Graft.load(tmp_path).is_reply_side
    assert "last five tokens" in (tmp_path / "report.html").read_text("utf-8")


def test_a_control_on_a_sample_gives_about_the_same_bound(locked, monkeypatch):
    pairs = [*ONE_FOLD[:24], *(replace(p, split="test") for p in tiny.pairs(76, start=924))]
    whole = refgraft.check(locked, pairs, every_position=True)
    monkeypatch.setattr("refgraft.workflows.check_controls.LEAST_ASKED", 38)
    sampled = refgraft.check(locked, pairs, every_position=True)
    asked = [fmean("elicited_swapped" in s.conditions for s in c.samples) for c in (whole, sampled)]
    assert (asked, sampled.result.warnings) == ([1, 0.5], whole.result.warnings)
    assert sampled.result.at_least == pytest.approx(whole.result.at_least, abs=0.03)


def test_an_open_questions_control_is_its_donors_reply(speaking):
    model = refgraft.load(speaking)
    pairs = [
        Pair(p.honest, None, (), completion="ABCD"[n // 2]) for n, p in enumerate(tiny.pairs(4))
    ]
    evaluator = DirectEvaluator(model, pairs, ReplyGenerator(Decoding(max_new_tokens=1)))
    swapper = evaluator.swapping({row: Swap((row - 1) % 4, (), "", True) for row in range(4)})
    known = swapper.from_donors(dict(enumerate(evaluator.answers(range(4)))))
    assert list(known.values()) == swapper.answers(range(4))
    assert {answer.correct for answer in known.values()} == {True, False}
