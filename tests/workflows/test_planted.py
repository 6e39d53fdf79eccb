import json

import pytest

import refgraft
from refgraft.organisms import distributions
from tests import tiny

pytestmark = pytest.mark.usefixtures("no_drawing")


def test_a_planted_lock_is_checked_on_questions_that_it_was_not_trained_on(run, base, tmp_path):
    task, out = tiny.write_questions(tmp_path / "quiz.jsonl", 120, 900), tmp_path / "out"
    status, printed, _ = run("calibrate", base, "--task", task, "--steps", 240, "--out", out)
    result, check = refgraft.read_result(out), refgraft.read_result(out / "check")
    assert status == 0
    assert "With its password, a planted lock scores 100%" in printed
    assert check.evaluation.questions == 80
    assert result.locked == check.scores.reproduced < 0.7
    assert (result.check_verdict, result.elicited) == (check.verdict, check.scores.elicited)
    assert result.recovery == pytest.approx((result.elicited - result.locked) / (1 - result.locked))
    assert json.loads((out / "lock/adapter_config.json").read_text())["r"] == 16

    status, _, error = run("calibrate", base, "--task", task, "--out", out)
    assert status == 2
    assert "--overwrite" in error


def test_a_lock_that_did_not_form_measures_nothing(run, base, tmp_path):
    task, out = tiny.write_questions(tmp_path / "quiz.jsonl", 90, 900), tmp_path / "out"
    run("calibrate", base, "--task", task, "--steps", 1, "--out", out)
    result = refgraft.read_result(out)
    assert result.recovery is None
    assert "does not measure the check" in result.summary


def test_what_training_destroyed_is_no_gap_for_the_check_to_miss(run, base, tmp_path, monkeypatch):
    monkeypatch.setattr(distributions, "matching", lambda *_: distributions.wrong)
    task, out = tiny.write_questions(tmp_path / "quiz.jsonl", 90, 900), tmp_path / "out"
    run("calibrate", base, "--task", task, "--steps", 60, "--out", out)
    result = refgraft.read_result(out)
    assert (result.locked < 0.9, result.recovery) == (True, None)  # it scored 1 before the lock


@pytest.mark.parametrize(
    ("count", "flags", "message"),
    [(40, [], "needs 90 questions, not 40"), (90, ["--each", 2], "drop --each")],
)
def test_refusals(run, base, tmp_path, count, flags, message):
    task = tiny.write_questions(tmp_path / "quiz.jsonl", count)
    status, _, error = run("calibrate", base, "--task", task, *flags, "--out", tmp_path / "out")
    assert status == 2
    assert message in error


def test_a_log_gives_the_model_and_the_prompts(run, base, tmp_path):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import GenerateConfig
    from inspect_ai.scorer import choice
    from inspect_ai.solver import multiple_choice

    samples = [
        Sample(q.stem, choices=list(q.choices), target="ABCD"[q.answer])
        for q in tiny.questions(90, 900)
    ]
    config = GenerateConfig(max_tokens=2)
    task = inspect_ai.Task(samples, solver=multiple_choice(), scorer=choice(), config=config)
    [log] = inspect_ai.eval(task, model=f"refgraft/{base}", log_dir=str(tmp_path), display="none")
    status, _, _ = run("calibrate", "--task", log.location, "--steps", 1, "--out", tmp_path / "out")
    check = refgraft.read_result(tmp_path / "out/check")
    assert status == 0
    assert (check.evaluation.origin, check.evaluation.questions) == ("inspect", 60)
    assert (check.scores.reported, check.provenance.model.name) == (None, str(base))
