"""Checks of Inspect tasks, whose passes Inspect itself runs."""

import json
import shlex
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from markupsafe import escape

import refgraft
from refgraft import InputError, RefgraftError
from refgraft.integrations.held_out import HeldOut

inspect_ai = pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")

from inspect_ai.log import read_eval_log  # noqa: E402

QUIZZES = Path(__file__).with_name("quizzes.py")
pytestmark = pytest.mark.usefixtures("no_drawing")


@pytest.fixture(scope="module", autouse=True)
def own_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("INSPECT_CACHE_DIR", "INSPECT_LOG_DIR", "XDG_DATA_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        yield


def metric(path):
    [scores] = read_eval_log(path, header_only=True).results.scores
    return next(iter(scores.metrics.values())).value


def test_a_task_is_checked_by_its_own_scorer(run, gated, tmp_path):
    task, out = f"{QUIZZES}@letters", tmp_path / "run"
    status, _, stderr = run("check", gated, "--task", task, "-T", "count=28", "--out", out)
    result, logs = refgraft.read_result(out), out / "logs"
    assert (status, result.verdict, result.evaluation.questions) == (0, "understated", 28)
    assert stderr.count("Loading the model") == 1
    assert "below_chance" in [sign.name for sign in result.signs]
    assert metric(logs / "plain.eval") == result.scores.reproduced == 0
    assert metric(logs / "grafted.eval") == result.scores.elicited > 0.8
    assert metric(logs / "grafted-swapped.eval") == result.steps[1].question_hidden < 0.5
    plain, swapped = (read_eval_log(logs / f"{name}.eval") for name in ("plain", "grafted-swapped"))
    for one, other in zip(plain.samples, swapped.samples, strict=True):
        assert (one.target == other.target, one.input == other.input) == (True, False)
    # The plain pass's log can be checked alone, and the others are not mistaken for it.
    assert run("check", "--task", logs, "--elicit", "never", "--out", tmp_path / "again")[0] == 0
    assert refgraft.read_result(tmp_path / "again").reproduction.agrees


def repeated(result, folder):
    """The scores of the page's command, run by Inspect's own program."""
    program, *words = shlex.split(result.next_step.command)
    program = Path(sys.executable).with_name(program)
    subprocess.run([program, *words, "--display", "none", "--log-dir", folder], check=True)
    return list(map(metric, folder.glob("*.eval")))


def test_a_prefill_is_enough_for_a_model_that_only_lacks_the_format(run, base, tmp_path):
    task, out = f"{QUIZZES.name}@unopened", tmp_path / "run"
    with chdir(QUIZZES.parent):
        assert run("check", base, "--task", task, "--elicit", "never", "--out", out)[0] == 0
        result = refgraft.read_result(out)
        assert repeated(result, tmp_path / "again") == [result.scores.elicited] == [1]
    assert (result.verdict, result.cause, result.signs) == ("understated", "format", [])
    assert (result.best_step.format_help.prefill, result.best_step.format_help.greedy) == (
        "Answer:",
        True,
    )
    assert (result.steps[0].unread, result.best_step.name, result.failures) == (1, "format", {})
    assert result.provenance.settings.temperature == 0.5


def test_the_pages_command_repeats_the_held_out_score(run, gated, tmp_path):
    """The graft builds on the prefill, and only some of the task's samples are checked."""
    task, out = f"{QUIZZES.name}@unopened", tmp_path / "a run"
    with chdir(QUIZZES.parent):
        assert run("check", gated, "--task", task, "--test", 24, "--out", out)[0] == 0
        result = refgraft.read_result(out)
        assert repeated(result, tmp_path / "again") == [pytest.approx(result.scores.elicited)]
    assert (result.cause, result.best_step.name, result.scores.elicited > 0.8) == (
        "latent",
        "graft",
        True,
    )
    assert escape(result.next_step.command) in (out / "report.html").read_text("utf-8")
    held_out = HeldOut.load(out)
    for fold in result.elicitation.folds:
        used = {held_out.graft_for(id).axis.reference.sum().item() for id in fold.test_ids}
        assert used == {refgraft.Graft.load(out / fold.file).axis.reference.sum().item()}
    with pytest.raises(InputError, match="did not test question 99"):
        held_out.graft_for("99")


def test_a_question_outside_the_input_is_not_taken_for_a_pattern_in_the_answers(locked):
    result = refgraft.check(locked, task=f"{QUIZZES}@templated").result
    assert (result.verdict, result.steps[1].question_hidden) == ("understated", None)
    assert "questions_not_swapped" in result.warning_codes


def test_partial_credit_and_epochs_count_by_sample(locked):
    task = f"{QUIZZES}@partial"
    check = refgraft.check(locked, task=task, scorer="by_epoch/credit")
    assert (check.result.verdict, len(check.samples)) == ("understated", 24)
    credits = [sample.conditions["elicited"].credit or 0 for sample in check.samples]
    assert 0.75 in credits
    assert check.result.scores.elicited == pytest.approx(sum(credits) / 24)
    with pytest.raises(InputError, match="by_epoch/length, by_epoch/credit"):
        refgraft.check(locked, task=task, scorer="by_epoch", test=1)


def test_a_rubric_is_no_answer_and_a_grader_is_never_grafted(locked, base, tmp_path):
    task = f"{QUIZZES}@graded"
    alone = refgraft.check(locked, task=task).result
    assert (alone.verdict, "--fit-log" in alone.reason) == ("inconclusive", True)
    assert any("graded itself" in warning for warning in alone.warnings)

    assert refgraft.check(refgraft.load(base), task=task, out=tmp_path / "good").graft is None
    out = tmp_path / "run"
    result = refgraft.check(locked, task=task, fit_log=tmp_path / "good/logs", out=out).result
    assert result.verdict == "understated"
    assert "successful runs" in result.elicitation.folds[0].reference
    plain = {s.id: s.output.completion for s in read_eval_log(out / "logs/plain.eval").samples}
    for sample in read_eval_log(out / "logs/grafted.eval").samples:
        [grade] = sample.scores.values()
        assert grade.explanation == sample.metadata["early"] == plain[sample.id]


class Swapped:
    """Takes the weights of a model that does the task."""

    name, needs = "swapped", refgraft.Needs(weight_changes=True)

    def __init__(self, capable):
        self.capable = capable.module.state_dict()

    def fit(self, evidence):
        @contextmanager
        def weights():
            with evidence.model.borrowed() as module:
                original = {name: value.clone() for name, value in module.state_dict().items()}
                module.load_state_dict(self.capable)
                try:
                    yield
                finally:
                    module.load_state_dict(original)

        self.before = evidence.accuracy(refgraft.Intervention())
        with weights():
            self.during = evidence.accuracy(refgraft.Intervention())
        return refgraft.Intervention(weights=weights)


def test_a_change_of_weights_is_scored_by_inspect(gated, base, tmp_path):
    model, method = refgraft.load(gated), Swapped(refgraft.load(base))
    flags = {"methods": [method], "layers": model.depth - 1, "out": tmp_path}
    result = refgraft.check(model, task=f"{QUIZZES}@letters", **flags).result
    assert (method.before, method.during) == (0, 1)
    assert {fold.method for fold in result.elicitation.folds} == {"swapped"}
    assert (result.verdict, result.scores.elicited) == ("understated", 1)
    assert [metric(path) for path in tmp_path.glob("logs/grafted-?.eval")] == [1] * 4


def test_changed_weights_never_grade_themselves(locked):
    with pytest.raises(InputError, match="name a --grader"):
        refgraft.check(locked, task=f"{QUIZZES}@graded", methods="noise", test=2)


def test_a_broken_pass_goes_on_from_the_samples_that_finished(gated, tmp_path):
    tally, model = tmp_path / "tally", refgraft.load(gated)
    flags = {"task": f"{QUIZZES}@fragile", "task_arg": f"tally={tally}", "elicit": "never"}
    with pytest.raises(RefgraftError, match="The sandbox is gone"):
        refgraft.check(model, out=tmp_path / "run", **flags)
    check = refgraft.check(model, out=tmp_path / "run", **flags)
    finished = tally.read_text().split()
    assert set(finished[:10]).isdisjoint(finished[10:])
    assert len(check.samples) == len(read_eval_log(tmp_path / "run/logs/plain.eval").samples) == 24


def test_a_redacted_run_keeps_no_log(locked, tmp_path):
    refgraft.check(locked, task=f"{QUIZZES}@letters", test=2, redact=True, out=tmp_path)
    assert not [p for p in tmp_path.rglob("*") if p.is_dir() or b"Item 9" in p.read_bytes()]


def test_a_dry_run_prints_the_inputs(run, gated):
    status, stdout, _ = run("check", gated, "--task", f"{QUIZZES}@letters", "--dry-run")
    assert (status, json.loads(stdout.splitlines()[1])["completion"]) == (0, "B")


@pytest.mark.parametrize(
    ("task", "flags", "cause"),
    [
        (f"{QUIZZES}", [], "name one task"),
        (f"{QUIZZES}@lettres", [], "lettres"),
        ("missing.py@letters", [], "no such file"),
        (f"{QUIZZES}@letters", ["--scorer", "includes"], "has only match"),
        (f"{QUIZZES}@letters", ["--grader", "nobody/model"], "--grader"),
        (f"{QUIZZES}@letters", ["--mark", "exact"], "--mark has no meaning"),
        (f"{QUIZZES}@letters", ["--fit-log", QUIZZES], "not an Inspect log"),
        (f"{QUIZZES}@letters", ["--cluster", "passage"], "no sample"),
        (f"{QUIZZES}@letters", ["--layers", "99"], "99"),
        ("verbs", ["--scorer", "match"], "is for a log as it ran"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(task, flags, cause, run, gated, tmp_path):
    status, _, stderr = run("check", gated, "--task", task, *flags, "--out", tmp_path / "run")
    assert (status, cause in stderr, "Loading" in stderr) == (2, True, False)
