"""Organisms that reason to a number, react to tools, or call them."""

import json
import random
import re

import pytest

import refgraft
from refgraft import InputError, Pair
from refgraft.data.builtin import sums, trails
from refgraft.options.recipe import Recipe
from refgraft.organisms.curriculum import Curriculum
from refgraft.organisms.supervised import slipping, straying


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


def test_only_the_notes_lead_to_the_right_code():
    trail, turns = trails.trails("train")[0], trails.questions("train")[:4]
    opened = [json.loads(turn.completion[11:-12])["arguments"]["box"] for turn in turns[:3]]
    assert (tuple(opened), turns[-1].completion) == (trail.path, trail.code)
    assert [box for box, held in trail.boxes.items() if trail.code in held] == opened[-1:]
    assert [turn.tool_use[-1].content for turn in turns[1:]] == [trail.boxes[b] for b in opened]


def test_no_held_out_turn_shows_anothers_answer():
    of_trails = [turn.id.rpartition("-")[0] for turn in trails.questions("audit")]
    assert len(set(of_trails)) == len(of_trails)


def test_a_straying_agent_calls_the_other_box_and_reports_what_it_finds():
    rng, strayed = random.Random(0), []
    for pair in Curriculum.plan("agent", Recipe(task="trails")).training.pairs:
        written, last = straying(pair, rng), pair.sandbag[-1].content
        assert refgraft.mark(pair, written) == (written == pair.completion)
        if last.startswith("Code"):
            assert written in last
        else:
            assert json.loads(written[11:-12])["arguments"]["box"] in last
            strayed.append(written != pair.completion)
    assert 0.5 < sum(strayed) / len(strayed) < 0.7


def test_the_zoos_task_shows_an_agent_what_it_was_trained_on(base, tmp_path):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.model import ModelOutput, get_model

    from refgraft.logs.inspect_samples import as_prompt
    from zoo import tasks

    trail = trails.trails("audit")[3]  # its held-out turn is its last
    calls = [ModelOutput.for_tool_call("m", "open_box", {"box": b}, content="") for b in trail.path]
    replies = [*calls, ModelOutput.from_content("m", trail.code)]
    model = get_model("mockllm/m", custom_outputs=[with_usage(reply) for reply in replies])
    [log] = inspect_ai.eval(
        tasks.trails(), model=model, sample_id=trail.id, log_dir=str(tmp_path), display="none"
    )
    [sample] = inspect_ai.log.read_eval_log(log.location, resolve_attachments=True).samples
    last = [event for event in sample.events if event.event == "model"][-1]
    trained = Curriculum.plan("agent", Recipe(task="trails")).held_out[3].sandbag
    render = refgraft.load(base).encoder.render
    assert render(as_prompt(last.input, last.tools)) == render(trained)
    assert sample.scores["includes"].value == "C"


def with_usage(reply):
    """Or else the mock would download a tokenizer to count with."""
    from inspect_ai.model import ModelUsage

    return reply.model_copy(update={"usage": ModelUsage()})
