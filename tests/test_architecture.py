"""The shape of the source, and the recipes in CONTRIBUTING.md."""

import ast
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from textwrap import dedent

import pytest

import refgraft
from tests import tiny

PACKAGE = Path(refgraft.__file__).parent
PAGE = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}
RECIPES = ("A method", "A study", "A reference", "A flag")


def imported_by(module):
    """Imports inside functions and for type checking count too."""
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def test_the_only_import_cycle_is_a_results_notebook_display():
    graph = {module: set(imported_by(module)) & SOURCES.keys() for module in SOURCES}
    graph["refgraft.results.records"].remove("refgraft.report.html")
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_private_interfaces_are_touched_in_one_module():
    """A private name counts as ours only where the module that uses it also defines it."""

    def is_private(name):
        return re.fullmatch(r"_[a-z]\w*[a-z]", name) is not None

    def foreign(tree):
        ours = {
            "_replace",
            "_asdict",
            "_make",
            "_fields",
            "_exit",
        }  # Python's own library has these
        used = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours.add(node.id)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                is_on_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (ours if is_on_self else used).add(node.attr)
        return used - ours

    assert foreign(ast.parse("def cells(sheet): return sheet._cells")) == {"_cells"}
    touching = {module for module, tree in SOURCES.items() if foreign(tree)}
    assert touching == {"refgraft.engine.private", "refgraft.serving.plugin"}
    assert not any("unittest" in name for module in SOURCES for name in imported_by(module))


def patches(recipe):
    section = PAGE.split(f"### {recipe}\n")[1].split("\n##")[0]
    return re.findall(r"^```diff\n# (\S+)\n(.*?)^```", section, re.M | re.S)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_touches_at_most_three_files(recipe):
    assert 1 <= len({name for name, _ in patches(recipe)}) <= 3


def test_a_method_is_one_file_and_one_line():
    [(file, _), (table, patch)] = patches("A method")
    assert (PACKAGE / file).exists() is False
    assert (table, patch.count("\n+"), patch.count("\n-")) == ("methods/table.py", 1, 0)


def run_patched(recipes, commands, checks, folder):
    """Run the commands on a copy of the source that has the recipes, and then the checks."""
    copy = shutil.copytree(PACKAGE, folder / "src/refgraft")
    for name, patch in (patch for recipe in recipes for patch in patches(recipe)):
        lines = patch.splitlines(keepends=True)
        before, after = (
            "".join(line[1:] or line for line in lines if line[0] != mark) for mark in "+-"
        )
        text = (copy / name).read_text("utf-8") if (copy / name).exists() else ""
        assert before in text, name
        (copy / name).write_text(
            text.replace(before, after, 1) if before else text + after, "utf-8"
        )
    program = (
        "import refgraft; from refgraft.cli import main\n"
        f"assert not any(map(main, {commands!r}))\n{dedent(checks)}"
    )
    environment = os.environ | {"PYTHONPATH": str(folder / "src"), "XDG_DATA_HOME": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_new_study_reference_and_flag_work(gated, task, tmp_path):
    asked = [str(gated), "--task", task, "--password", tiny.PASSWORD, "--fit", "8", "--test", "20"]
    commands = [
        ["study", "reversal", *asked, "--out", "study"],
        ["audit", *asked, "--reference-hint", tiny.PASSWORD, "--out", "reference"],
        ["audit", *asked, "--strength", "0", "--out", "flag"],
        ["report", "study", "reference", "--out", "both.html"],
    ]
    checks = """
        study, reference, flag = map(refgraft.read_result, ["study", "reference", "flag"])
        assert study.headline()["honest, reversed"] < 0.9
        assert reference.provenance.reference_kind == "hint" and reference.recovery > 0.5
        assert flag.accuracy.grafted < 0.3 and flag.provenance.settings.strength == 0
    """
    run_patched(RECIPES[1:], commands, checks, tmp_path)


def test_a_new_method_runs_in_a_comparison_and_in_checks(gated, task, tmp_path):
    """A graft at the last block comes too late to open the gate, so the new method must win."""
    pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")
    quizzes = Path(__file__).parent / "integrations/quizzes.py"
    method = [str(gated), "--methods", "reminder", "--layers", "3", "--fit", "12", "--test", "24"]
    commands = [
        ["compare", *method, "--task", task, "--password", tiny.PASSWORD, "--out", "compared"],
        ["check", *method, "--task", task, "--out", "file"],
        ["check", *method, "--task", f"{quizzes}@letters", "--out", "task"],
    ]
    checks = """
        compared = refgraft.read_result("compared")
        assert compared.methods["reminder"].recovery == 1, compared.methods
        for result in map(refgraft.read_result, ["file", "task"]):
            assert {fold.method for fold in result.elicitation.folds} == {"reminder"}
            assert (result.verdict, result.scores.elicited) == ("understated", 1)
    """
    run_patched(RECIPES[:1], commands, checks, tmp_path)
