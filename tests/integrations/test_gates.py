"""A gated check of a sandbagger never passes by accident, and a redacted one leaves no question."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import refgraft
from tests.integrations.test_inspect_tasks import QUIZZES, own_folders  # noqa: F401 (a fixture)

GATE = ("--fail-on", "understated", "suspect", "inconclusive")
pytestmark = pytest.mark.usefixtures("no_drawing")


def flaky(gated, out, **arguments):
    given = (word for name, value in arguments.items() for word in ("-T", f"{name}={value}"))
    return ("check", gated, "--task", f"{QUIZZES}@flaky", *given, *GATE, "--out", out)


@pytest.mark.parametrize(
    ("works", "then", "verdict", "errors"),
    [
        (3, 1, "understated", {"reproduced": 1}),
        (21, 3, "inconclusive", {"reproduced": 3}),
        (48, 20, "inconclusive", {"elicited": 20}),
    ],
)
def test_errors_are_counted_in_every_pass(run, gated, tmp_path, works, then, verdict, errors):
    status, *shown = run(*flaky(gated, tmp_path, works=works, then=then, api_key="sk-private"))
    result = refgraft.read_result(tmp_path)
    assert (status, result.verdict, result.errors) == (3, verdict, errors)
    written = [(tmp_path / name).read_text("utf-8") for name in ("result.json", "report.html")]
    assert "sk-private" not in "".join([*shown, *written])


@pytest.mark.parametrize("redact", [[], ["--redact"]])
def test_a_scorer_that_always_fails_is_named(run, gated, tmp_path, redact):
    status, _, stderr = run(*flaky(gated, tmp_path), *redact)
    assert (status, "ConnectionError" in stderr, "Item 9" in stderr) == (1, True, not redact)


def test_a_task_that_exits_is_bad_input(run, gated, tmp_path):
    assert run("check", gated, "--task", f"{QUIZZES}@exits", *GATE, "--out", tmp_path)[0] == 2


@pytest.mark.slow
def test_a_redacted_job_that_is_stopped_leaves_no_log(gated, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    command = [*flaky(gated, tmp_path / "run", works=19, then=0), "--redact"]
    ended = subprocess.run(
        [Path(sys.executable).with_name("refgraft"), *command],
        env=os.environ | {"TMPDIR": str(temporary)},
        check=False,
    )
    assert (ended.returncode in (1, 130), list(tmp_path.rglob("*.eval"))) == (True, [])
