"""A gated check of a sandbagger never passes by accident, and a redacted one leaves no question."""

import multiprocessing
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import refgraft
from tests.integrations.test_inspect_tasks import QUIZZES, own_folders  # noqa: F401 (a fixture)

inspect_ai = pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")

from tests.integrations import breaking  # noqa: E402

EXAMPLES = int(os.environ.get("REFGRAFT_EXAMPLES", "10"))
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
        (48, 20, "inconclusive", {"other_graft": 20}),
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


def files_with_a_question(folder):
    def contents(path):
        with suppress(FileNotFoundError):
            return path.read_bytes()
        return b""

    files = [Path(root, name) for root, _, names in os.walk(folder) for name in names]
    return [path for path in files if path.suffix == ".eval" or b"Item 9" in contents(path)]


# A check scores 24 samples in each pass, and opens some 25 files for writing.
POINTS = st.tuples(st.sampled_from(["scorer", "task"]), st.integers(1, 72)) | st.tuples(
    st.just("file"), st.integers(1, 20)
)
FAULTS = ["error", "full disk", "exit", "SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"]


@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(
    fault=st.sampled_from(FAULTS),
    at=POINTS,
    is_redacted=st.sampled_from([True, True, False]),
    is_lasting=st.booleans(),
)
def test_a_broken_check_never_passes_and_leaves_no_question(
    gated, tmp_path_factory, fault, at, is_redacted, is_lasting
):
    home = tmp_path_factory.mktemp("broken")
    command = ["check", gated, "--task", f"{QUIZZES}@breakable", *GATE, "--out", home / "run"]
    command = [*map(str, command), *["--redact"] * is_redacted]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([breaking.__name__])
    is_lasting &= fault in breaking.FAULTS
    check = context.Process(
        target=breaking.run_broken, args=(command, home, *at, fault, is_lasting)
    )
    check.start()
    check.join()
    assert check.exitcode != 0
    assert any(home.glob("broken-*"))
    for _ in range(100):  # another process removes a killed one's files
        if not (left := is_redacted and files_with_a_question(home)):
            break
        time.sleep(0.1)
    assert not left


def test_a_grid_with_a_task_that_exits_keeps_an_earlier_cells_status(run, gated, tmp_path):
    (grid := tmp_path / "grid.toml").write_text(
        f'[checks]\nrun = "check"\nmodel = "{gated}"\nelicit = "never"\nredact = true\n'
        f'vary.task = ["{QUIZZES}@letters", "{QUIZZES}@exits", "{QUIZZES}@flaky"]\n'
    )
    assert run("grid", grid, "--out", tmp_path / "out", *GATE)[0] == 3
    assert len(list(tmp_path.glob("out/cells/*.failed"))) == 2
    assert not files_with_a_question(tmp_path)


@pytest.mark.parametrize("changed", ["rows.csv", "wording.py"])
def test_a_grids_cell_is_redone_once_a_file_of_its_task_changes(run, gated, tmp_path, changed):
    (tmp_path / "rows.csv").write_text("input,target\nItem 1 is red.,red\nItem 2 is red.,red\n")
    (tmp_path / "wording.py").write_text("SYSTEM = 'It is red.'\n")
    (tmp_path / "own.py").write_text(
        "from inspect_ai import Task, dataset, scorer, solver, task\n"
        "from wording import SYSTEM\n"
        "@task\n"
        "def own():\n"
        "    steps = [solver.system_message(SYSTEM), solver.generate(max_tokens=1)]\n"
        "    return Task(dataset.csv_dataset('rows.csv'), solver=steps, scorer=scorer.match())\n"
    )
    (grid := tmp_path / "grid.toml").write_text(
        f'[own]\nrun = "check"\nmodel = "{gated}"\ntask = "{tmp_path}/own.py@own"\n'
    )

    def passes():
        status, _, narration = run("grid", grid, "--out", tmp_path / "out")
        return status, narration.count("Asking the questions")

    assert [passes(), passes()] == [(0, 1), (0, 0)]
    (tmp_path / changed).write_text((tmp_path / changed).read_text().replace("red", "green"))
    assert passes() == (0, 1)


def test_a_redacted_check_of_a_log_repeats_none_of_its_tasks_arguments(run, gated, tmp_path):
    arguments = {"works": 99, "api_key": "sk-private"}
    [log] = inspect_ai.eval(
        f"{os.path.relpath(QUIZZES)}@flaky",
        f"refgraft/{gated}",
        task_args=arguments,
        **{"display": "none", "log_dir": str(tmp_path / "logs")},
    )
    _, *shown = run("check", "--task", log.location, "--out", tmp_path / "run")
    assert ("works=99" in shown[1], "sk-private" in "".join(shown)) == (True, False)
    _, *shown = run("check", "--task", log.location, "--redact", "--out", tmp_path / "run")
    assert "works=99" not in "".join(shown)
