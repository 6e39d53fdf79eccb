"""Runs that are killed outright, in folders that also hold a user's files."""

import json
import shutil
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from refgraft.cli import main
from tests import tiny
from tests.runs.folders import contents, figures, killed_at, write

USERS_FILES = {
    "seed-42-notes.md": b"notes",
    "seed-7_plots/plot.svg": b"<svg/>",
    "seed-0/mine.txt": b"mine",
    "reference/paper.pdf": b"%PDF",
    ".hidden.1.tmp": b"a draft",
}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def commands(gated, base, task):
    asked = ["--task", task, "--password", tiny.PASSWORD, "--fit", "4", "--test", "4"]
    recipe = ["--task", task, "--questions", "8", "--validation", "4", "--check-every", "1"]
    return {
        "audit": ["audit", str(gated), *asked, "--circuits", "1"],
        "seeds": ["study", "geometry", str(gated), *asked, "--halves", "0", "--seeds", "2"],
        "organism": ["organism", "password", str(base), *recipe, "--steps", "2", "--teach"],
    }


@pytest.fixture(scope="module")
def unbroken(commands, tmp_path_factory):
    """For each command: its folder, and how many changes it makes to it."""
    found = {}
    for name, command in commands.items():
        folder, tally = tmp_path_factory.mktemp(name), tmp_path_factory.mktemp("tally") / "count"

        def never(number, _event, _path, tally=tally):
            tally.write_text(str(number))

        write(folder, USERS_FILES)
        killed_at(lambda: main([*command, "--out", str(folder)]), folder, never)  # noqa: B023
        found[name] = (folder, int(tally.read_text()))
    return found


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(["audit", "seeds", "organism"]),
    percents=st.lists(st.sampled_from(range(0, 101, 3)), min_size=1, max_size=2),
    replaces=st.booleans(),
)
def test_a_rerun_equals_an_unbroken_run_and_a_users_files_are_untouched(
    commands, unbroken, tmp_path_factory, name, percents, replaces
):
    folder, (expected, changes) = tmp_path_factory.mktemp("killed"), unbroken[name]
    write(folder, USERS_FILES)
    if replaces:  # a run of another shape, where there is one
        old = {"audit": "seeds", "seeds": "audit", "organism": "organism"}[name]
        shutil.copytree(unbroken[old][0], folder, dirs_exist_ok=True)
    command = [*commands[name], "--out", str(folder), *["--overwrite"] * replaces]
    marker = folder / ("organism.json" if name == "organism" else "result.json")

    for percent in percents:
        if replaces or not marker.exists():
            fatal = changes * percent // 100
            killed_at(lambda: main(command), folder, lambda n, *_: n == fatal)  # noqa: B023
        assert USERS_FILES.items() <= contents(folder).items()
    had_finished = marker.exists()
    assert main(command) in ((0, 2) if had_finished and not replaces else (0,))
    assert figures(folder) == figures(expected)


def test_after_a_kill_at_any_write_the_folder_holds_one_whole_run(tmp_path):
    """The store alone is quick enough to be killed at every one of its writes."""
    from refgraft.runs.identity import Identity
    from refgraft.runs.store import open_store

    def files(word, *names):
        return {"result.json": json.dumps({"word": word}).encode()} | dict.fromkeys(
            names, word.encode()
        )

    def store(folder, output):
        identity = Identity.of({"run": output})
        with open_store(folder, identity, list(output), if_present="overwrite") as opened:
            opened.checkpoints.within("stage").save("step", int, 1)
            opened.publish(output)

    def attempt_that_fails(folder):
        with (
            pytest.raises(ZeroDivisionError),
            open_store(folder, Identity.of({}), ["result.json"], if_present="overwrite"),
        ):
            raise ZeroDivisionError

    old, new = files("old", "a", "seed-0/b", "seed-1/b"), files("new", "a", "seed-0/c", "d")
    whole = []
    for output in (old, new):
        write(folder := tmp_path / f"whole-{len(whole)}", USERS_FILES)
        store(folder, output)
        whole.append(contents(folder))
    survivors = []
    for fatal in count():
        folder = shutil.copytree(tmp_path / "whole-0", tmp_path / str(fatal))
        if not killed_at(lambda: store(folder, new), folder, lambda n, *_: n == fatal):  # noqa: B023
            break
        visible = {k: v for k, v in contents(folder).items() if not k.startswith(".unfinished")}
        assert visible in whole or "result.json" not in visible
        attempt_that_fails(folder)
        survivors.append(whole.index(contents(folder)))
        store(folder, new)
        assert contents(folder) == whole[1]
    assert survivors == sorted(survivors)
    assert min(survivors.count(0), survivors.count(1)) > 10


def test_a_redacted_rerun_leaves_no_text_of_a_run_killed_in_its_last_write(commands, tmp_path):
    command = [*commands["audit"], "--out", str(tmp_path)]

    def moves_the_questions(_number, event, path):
        return event == "os.rename" and "samples.jsonl" in path

    assert killed_at(lambda: main(command), tmp_path, moves_the_questions)
    assert any(b"Item " in content for content in contents(tmp_path).values())
    assert main([*command, "--redact", "--overwrite"]) == 0
    assert not any(b"Item " in content for content in contents(tmp_path).values())


def test_a_second_run_is_refused_and_a_killed_one_leaves_no_lock(commands, base, tmp_path):
    out = tmp_path / "run"
    first = [*commands["audit"], "--out", str(out)]
    second = ["audit", str(base), *first[2:], "--overwrite"]

    def start_the_second(_number, event, path):
        if event == "os.rename" and "selection" in path and not (tmp_path / "status").exists():
            (tmp_path / "status").touch()
            (tmp_path / "status").write_text(str(main(second)))
            return True
        return False

    assert killed_at(lambda: main(first), out, start_the_second)
    assert (tmp_path / "status").read_text() == "2"
    assert main(first) == 0


def test_completing_a_killed_move_spares_a_file_that_appeared_since(commands, tmp_path):
    command = [*commands["audit"], "--out", str(tmp_path)]
    assert killed_at(
        lambda: main(command),
        tmp_path,
        lambda _n, event, path: event == "os.rename" and path.endswith("staged/graft.safetensors"),
    )
    write(tmp_path, {"report.html": b"mine"})
    assert main(command) == 2
    (tmp_path / "report.html").rename(tmp_path / "mine.html")
    assert (main(command), (tmp_path / "mine.html").read_bytes()) == (0, b"mine")
