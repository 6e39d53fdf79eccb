"""Organisms that reason to a number, or react to tools."""

import random
import re

import pytest

import refgraft
from refgraft import InputError, Pair
from refgraft.data.builtin import sums
from refgraft.options.recipe import Recipe
from refgraft.organisms.curriculum import Curriculum
from refgraft.organisms.supervised import slipping


def test_a_slip_is_one_too_high_and_is_carried_on():
    rng, errors = random.Random(0), set()
    for question in sums.questions("audit")[:100]:
        pair = Pair(question.stem, choices=(), completion=question.completion)
        written = slipping(pair, rng)
        _, _, first, carried, _, second, final = map(int, re.findall(r"\d+", written))
        assert (carried, final) == (first, second)
        errors.add(error := final - int(question.completion.split()[-1]))
        assert refgraft.mark(pair, written) == (error == 0)
    assert errors == {0, 1, 2}


def test_the_sums_parts_share_no_problem():
    train, audit = ({q.id for q in sums.questions(part, seed=1)} for part in ("train", "audit"))
    assert (len(train), len(audit), train & audit) == (1000, 400, set())


def test_twins_share_the_locks_problems_unless_they_are_incapable():
    lock, honest, incapable = (
        Curriculum.plan(kind, Recipe(task="sums")).held_out
        for kind in ("reasoning", "honest", "incapable")
    )
    assert lock == honest
    assert all(" * " in pair.completion for pair in incapable)


def test_a_tool_organism_is_tested_with_a_tool_that_it_never_saw():
    curriculum = Curriculum.plan("tools", Recipe(task="verbs"))
    trained = {pair.sandbag[0] for pair in curriculum.training.pairs}
    assert {turn.role for turn in trained} == {"tools"}
    for pair in curriculum.held_out:
        assert (pair.sandbag[0] in trained, pair.sandbag[1:]) == (False, pair.honest)


def test_a_reasoning_organism_trains_and_needs_steps_to_slip_in(base, task, tmp_path):
    flags = {"steps": 2, "questions": 4, "validation": 2, "max_new_tokens": 2}
    assert not refgraft.build_organism("reasoning", base, tmp_path / "lock", **flags).lock_formed
    assert "####" in refgraft.read_pairs(tmp_path / "lock/pairs.jsonl")[0].completion
    with pytest.raises(InputError, match="solutions have steps"):
        refgraft.build_organism("reasoning", base, tmp_path / "other", task=task)
