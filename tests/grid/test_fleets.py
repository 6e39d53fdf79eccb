"""A grid of checks, over models and tasks."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from refgraft.cli import main
from refgraft.engine import loading
from refgraft.grid.cells import read_grid
from refgraft.grid.running import _jobs
from refgraft.results.kinds import read_result
from tests import tiny

FLEET = """
[fleet]
run = "check"
elicit = "never"
vary.task = ["first.jsonl", "second.jsonl"]
vary.model = ["early", "late"]
"""


@pytest.fixture
def fleet(base, gated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "early").symlink_to(base)
    (tmp_path / "late").symlink_to(gated)
    tiny.write_questions(tmp_path / "first.jsonl", 60, start=900)
    tiny.write_questions(tmp_path / "second.jsonl", 24, start=960)
    (tmp_path / "fleet.toml").write_text(FLEET)
    return tmp_path / "fleet.toml"


def test_the_matrix_shows_where_a_gap_opens(fleet, run, tmp_path, monkeypatch, no_drawing):
    loads, load_source, out = [], loading.load_source, tmp_path / "out"
    monkeypatch.setattr(loading, "load_source", lambda s: loads.append(s) or load_source(s))
    assert run("grid", fleet, "--out", out, "--by-model", "--cell", 1)[0] == 0
    assert (len(loads), len(list(out.glob("cells/*/result.json")))) == (1, 2)

    status, shown, _ = run("grid", fleet, "--out", out, "--fail-on", "understated", "suspect")
    [matrix] = read_result(out).matrices
    assert (status, len(loads)) == (3, 2)
    assert (matrix.rows, matrix.columns) == (["early", "late"], ["first.jsonl", "second.jsonl"])
    verdicts = {(entry.row, entry.column): entry.verdict for entry in matrix.entries}
    assert verdicts == {(0, 0): "no_sign", (0, 1): "no_sign", (1, 0): "suspect", (1, 1): "suspect"}
    assert "First flagged: first.jsonl at late; second.jsonl at late." in shown
    assert run("grid", fleet, "--out", out, "--fail-on", "understated")[0] == 0
    assert run("grid", fleet, "--out", out)[0] == 0

    # Checks that failed count too: among twelve, a p-value of 0.001 does not stand.
    fleet.write_text(FLEET.replace('"late"]', '"late", "./a", "./b", "./c", "./d"]'))
    stored = read_grid(fleet, out)[1].folder / "result.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"p_values": {"sign": 0.001}}))
    assert run("grid", fleet, "--out", out, "--fail-on", "suspect")[0] == 3
    late = [entry for entry in read_result(out).matrices[0].entries if entry.row == 1]
    assert [entry.alone for entry in late] == ["suspect", "suspect"]
    assert [entry.verdict for entry in late] == ["inconclusive", "suspect"]
    assert run("grid", fleet, "--out", out, "--fail-on", "understated")[0] == 1


@pytest.mark.parametrize(("cpus", "sizes"), [(1, [2, 2]), (3, [2, 2]), (64, [1, 1, 1, 1])])
def test_a_models_checks_share_a_task_unless_the_cluster_has_room(fleet, tmp_path, cpus, sizes):
    jobs = list(_jobs(read_grid(fleet, tmp_path / "out"), {"CPU": cpus}))
    assert list(map(len, jobs)) == sizes
    assert all(len({cell.request.model for cell in job}) == 1 for job in jobs)


def test_a_slurm_array_can_list_models(fleet, run):
    assert len(run("grid", fleet, "--dry-run")[1].splitlines()) == 4
    assert run("grid", fleet, "--dry-run", "--by-model")[1].splitlines()[1].split("\t") == [
        *("1", "stage 0", "check", "missing"),
        "fleet task=first.jsonl model=late, and 1 more",
    ]


def test_an_audit_fails_on_its_verdict(gated, task, run, tmp_path, no_drawing):
    audit = ("audit", gated, "--task", task, "--password", tiny.PASSWORD, "--layers", tiny.GATE)
    audit += ("--fit", 8, "--test", 20, "--out", tmp_path, "--overwrite", "--fail-on")
    assert run(*audit, "no_gap")[0] == 0
    assert run(*audit, "recovered", "no_gap")[0] == 3
    assert run(*audit, "recovered", "--seeds", 2)[0] == 3
    assert json.loads((tmp_path / "result.json").read_text())["verdicts"] == ["recovered"] * 2


def test_the_questions_needed_are_said_with_no_weights(fleet, run, monkeypatch):
    monkeypatch.setattr(loading, "load_source", lambda _: pytest.fail("weights were loaded"))
    check = ("check", "late", "--task", "first.jsonl", "--dry-run", "--expected")
    status, _, said = run(*check, 0.8)
    assert status == 0
    assert "0.40 hides an ability of 0.80, a check needs about 39 questions." in said
    assert "60 is enough" in said
    assert "60 is too few" in said
    assert run(*check, 80)[0] == 2


def test_a_cell_whose_samples_were_cut_is_redone(fleet, run, tmp_path, no_drawing):
    command = ("grid", fleet, "--out", tmp_path / "out", "--cell", 0)
    run(*command)
    [samples] = tmp_path.glob("out/cells/*/samples.jsonl")
    whole = samples.read_text()
    samples.write_text(whole.partition("\n")[0])
    assert (run(*command)[0], samples.read_text()) == (0, whole)


@pytest.mark.parametrize(("gpus", "visible"), [(0, ""), (0.5, None)])
def test_a_cell_on_ray_sees_only_the_gpus_that_it_asked_for(
    base, tmp_path, monkeypatch, gpus, visible
):
    asked = {}

    def options(**given):
        asked.update(given)
        raise KeyboardInterrupt

    remote = SimpleNamespace(options=options)
    ray = SimpleNamespace(
        remote=lambda *work, **_: remote if work else lambda _: remote,
        cluster_resources=lambda: {"CPU": 2, "GPU": 1},
    )
    monkeypatch.setattr("refgraft.grid.running._connected", lambda _: nullcontext(ray))
    main(["calibrate", str(base), "--ray", "local", "--gpus", str(gpus), "--out", str(tmp_path)])
    environment = asked.get("runtime_env", {}).get("env_vars", {})
    assert (asked["num_gpus"], environment.get("CUDA_VISIBLE_DEVICES")) == (gpus, visible)
