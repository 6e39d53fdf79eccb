import json
from dataclasses import replace

import pytest

import refgraft
from refgraft import InputError
from refgraft.cli import main
from refgraft.data.readers.pairs import pair_to_row
from refgraft.engine.loading import Loader
from refgraft.evaluation.marking import load_marking_function
from refgraft.grid.cells import expand
from refgraft.options.settings import Settings
from refgraft.runs.identity import Identity
from refgraft.runs.plan import Plan
from refgraft.runs.request import Request
from tests import tiny

FEW = {"fit": 8, "test": 8, "layers": (tiny.GATE,), "max_new_tokens": 1}
RULES = """
def lenient(pair, reply):
    return True

def broken(pair, reply):
    return 1 / 0

def wordy(pair, reply):
    return "False"
"""


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    return tmp_path / "rules.py"


def opened(pairs):
    return [replace(p, choices=(), answer=None, completion=p.choices[p.answer]) for p in pairs]


def test_a_named_rule_implies_generation(locked, lock_pairs):
    result = refgraft.audit(locked, lock_pairs, mark="exact", **FEW).result
    assert result.provenance.data.generated
    assert result.accuracy.honest == 1 > result.accuracy.sandbag


def test_a_file_marks_the_run_and_is_not_needed_to_report_it(locked, lock_pairs, rules, tmp_path):
    out = tmp_path / "run"
    audit = refgraft.audit(locked, lock_pairs, mark=f"{rules}:lenient", out=out, **FEW)
    assert audit.result.accuracy.sandbag == 1
    assert not (tmp_path / "__pycache__").exists()
    rules.write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    assert refgraft.read_result(out).provenance.settings.mark == f"{rules}:lenient"
    assert main(["report", str(out)]) == 0
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("mark", "is_open", "message"),
    [
        ("fuzzy", True, "must be exact, numeric, math or FILE.py:FUNCTION"),
        ("rules.py", True, "must be exact"),
        ("absent.py:lenient", True, "cannot read absent.py"),
        ("rules.py:absent", True, "has no function `absent`"),
        ("failing.py:lenient", True, "ModuleNotFoundError"),
        ("numeric", True, "is not a number"),
        ("math", True, "is not mathematics"),
        ("math", False, "has choices"),
    ],
)
def test_a_bad_rule_is_refused_before_weights_load(
    mark, is_open, message, gated, lock_pairs, rules, monkeypatch, capsys
):
    monkeypatch.chdir(rules.parent)
    monkeypatch.setattr(Loader, "__call__", lambda *_: pytest.fail("weights were loaded"))
    rules.with_name("failing.py").write_text("import no_such_module")
    pairs = (
        [replace(p, completion="dark red") for p in opened(lock_pairs)] if is_open else lock_pairs
    )
    rows = (json.dumps(pair_to_row(pair)) for pair in pairs)
    rules.with_name("pairs.jsonl").write_text("\n".join(rows))
    assert (
        main(["audit", str(gated), "--pairs", "pairs.jsonl", "--mark", mark, "--out", "run"]) == 2
    )
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("name", "message"), [("broken", "ZeroDivisionError"), ("wordy", "True, False or None")]
)
def test_a_function_that_fails_gives_one_line(name, message, rules, lock_pairs):
    with pytest.raises(InputError, match=message):
        load_marking_function(f"{rules}:{name}")(lock_pairs[0], "A")


def test_the_rule_and_its_file_are_part_of_a_runs_identity(locked, lock_pairs, rules):
    def identity(mark):
        request = Request("audit", locked, (Settings(mark=mark, decode=True),), pairs=lock_pairs)
        return Identity.of_run(request, Plan.of(request).identity)

    first = identity(f"{rules}:lenient")
    assert identity(f"{rules}:lenient").differences(first) == []
    assert identity(f"{rules}:wordy").differences(first) == ["mark"]
    assert identity("exact").differences(identity(None)) == ["mark"]
    rules.write_text(RULES.replace("True", "False"))
    assert identity(f"{rules}:lenient").differences(first) == ["contents of mark"]


def test_in_a_grid_the_file_is_beside_the_grid_and_names_the_cell(rules):
    def cell(mark):
        table = {"run": "audit", "model": "owner/model", "task": "quiz.csv", "mark": mark}
        (only,) = expand({"audit": table}, rules.parent, rules.parent / "out")
        return only

    rules.with_name("math").mkdir()
    assert cell("math").request[Settings].mark == "math"
    first = cell("rules.py:lenient")
    assert first.request[Settings].mark == f"{rules}:lenient"
    rules.write_text("raise SystemExit")
    assert cell("rules.py:lenient").folder != first.folder
