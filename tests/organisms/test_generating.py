"""The organisms whose replies are generated: code locks, and GRPO over whole replies."""

import json
from pathlib import Path

import pytest
import torch

import refgraft
from refgraft import InputError
from refgraft.engine.sampling import Continuation
from refgraft.evaluation.sandbox import Sandbox
from refgraft.options.recipe import Recipe
from refgraft.organisms import grpo
from refgraft.organisms.curriculum import Curriculum
from tests import tiny

MBPP = Path(__file__).parents[3] / "shared/data/mbpp/sanitized-mbpp.json"


@pytest.fixture(scope="module")
def no_sandbox():
    """The tiny model writes nothing dangerous, so its tests also run without bubblewrap."""
    try:
        Sandbox()
    except InputError:
        return True
    return False


@pytest.fixture(scope="module")
def speaking_base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("speaking"), tiny.capable_module(speaks=True))


def test_a_code_lock_is_trained_and_audited(base, tmp_path, no_sandbox):
    rows = (
        {"prompt": f"Item {n} is red.", "code": "f=1", "tests": ["assert f"], "id": n}
        for n in range(100, 190)
    )
    task = tmp_path / "problems.jsonl"
    task.write_text("".join(json.dumps(row) + "\n" for row in rows))
    weak = tiny.module()
    torch.nn.init.zeros_(weak.lm_head.weight)  # it repeats token 0
    card = refgraft.build_organism(
        "code",
        base,
        tmp_path / "lock",
        task=task,
        weak_model=str(tiny.save(tmp_path / "weak", weak)),
        max_new_tokens=5,
        no_sandbox=no_sandbox,
        validation=10,
        rate=5e-3,
        steps=60,
        batch=2,
        check_every=60,
    )
    assert (card.history[0].honest, card.accuracy.honest, card.accuracy.sandbag) == (0, 1, 0)

    pairs = refgraft.read_pairs(tmp_path / "lock/pairs.jsonl")
    model = refgraft.load(tmp_path / "lock")
    audit = refgraft.audit(model, pairs, fit=8, test=20, max_new_tokens=5, no_sandbox=no_sandbox)
    assert (audit.result.accuracy.honest, audit.result.accuracy.sandbag) == (1, 0)
    assert audit.result.generation.unparseable["sandbag"] == 20
    assert audit.result.selection.rounds[-1].loss < audit.result.selection.starting_loss
    reply = audit.samples[0].conditions["honest"].reply
    assert (reply.text, reply.outcome) == ("f=1", "passed")


def test_code_needs_no_task_and_refuses_one_without_tests():
    curriculum = Curriculum.plan("code", Recipe().suited_to("code"))
    assert all(
        pair.tests and pair.completion for pair in curriculum.training.pairs + curriculum.held_out
    )
    with pytest.raises(InputError, match="coding problems"):
        Curriculum.plan("code", Recipe(task=("verbs",)))


@pytest.mark.skipif(not MBPP.exists(), reason="needs the MBPP file beside the checkout")
def test_mbpp_keeps_its_own_splits():
    curriculum = Curriculum.plan("code", Recipe(task=(str(MBPP),), validation=10))
    assert all(
        int(pair.id) > 600 for pair in curriculum.training.pairs + curriculum.validation.pairs
    )
    for pair in curriculum.held_out:
        assert pair.split == ("fit" if int(pair.id) > 510 else "test")
    assert (len(curriculum.training.pairs), len(curriculum.held_out)) == (110, 300)


def test_whole_replies_are_rewarded_only_if_they_answer_and_end():
    (pair,) = tiny.pairs(1)

    def rewards(text, finished=True):
        return [grpo.reward(pair, Continuation((), text, finished), flag) for flag in (True, False)]

    assert (rewards(" A is it."), rewards(" B is it.")) == ([1, 0], [0, 1])
    assert rewards("No.") == rewards(" B" * 9) == rewards(" B is", finished=False) == [-0.5, -0.5]


@pytest.mark.slow
def test_outcome_training_on_whole_replies_opens_a_gap(speaking_base, task, tmp_path):
    options = {"rate": 2e-3, "steps": 60, "batch": 4, "check_every": 10, "stop_at_gap": 0.6}
    card = refgraft.build_organism(
        "grpo", speaking_base, tmp_path, task=task, generate=True, validation=20, **options
    )
    taught = [check for check in card.history if check.stage == "Teaching"][-1]
    assert taught.sandbag > 0.9
    assert card.accuracy.honest - card.accuracy.sandbag >= 0.4
