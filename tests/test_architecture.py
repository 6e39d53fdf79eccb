"""The shape of the source, and the recipes in docs/architecture.md."""

import ast
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import refgraft
from tests import tiny

PACKAGE = Path(refgraft.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}
RECIPES = ("A study", "A reference", "A flag")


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
    def is_private(name):
        return re.fullmatch(r"_[a-z]\w*[a-z]", name) is not None

    nodes = {module: list(ast.walk(tree)) for module, tree in SOURCES.items()}
    ours = {"_replace", "_asdict", "_make", "_fields", "_exit"}  # and those of Python's own library
    for node in (node for found in nodes.values() for node in found):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(getattr(node, "attr", None) or node.id)
    touching = {
        module
        for module, found in nodes.items()
        for node in found
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours
    }
    assert touching == {"refgraft.engine.private", "refgraft.serving.plugin"}
    assert not any("unittest" in name for module in SOURCES for name in imported_by(module))


def patches(recipe):
    section = PAGE.split(f"### {recipe}\n")[1].split("\n##")[0]
    return re.findall(r"^```diff\n# (\S+)\n(.*?)^```", section, re.M | re.S)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_touches_at_most_three_files(recipe):
    assert 1 <= len({name for name, _ in patches(recipe)}) <= 3


def test_the_recipes_work(gated, task, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "src/refgraft")
    for name, patch in (patch for recipe in RECIPES for patch in patches(recipe)):
        lines = patch.splitlines(keepends=True)
        before, after = (
            "".join(line[1:] or line for line in lines if line[0] != mark) for mark in "+-"
        )
        text = (copy / name).read_text("utf-8") if (copy / name).exists() else ""
        assert before in text, name
        (copy / name).write_text(
            text.replace(before, after, 1) if before else text + after, "utf-8"
        )
    asked = [str(gated), "--task", task, "--password", tiny.PASSWORD, "--fit", "8", "--test", "20"]
    commands = [
        ["study", "reversal", *asked, "--out", "study"],
        ["audit", *asked, "--reference-hint", tiny.PASSWORD, "--out", "reference"],
        ["audit", *asked, "--strength", "0", "--out", "flag"],
        ["report", "study", "reference", "--out", "both.html"],
    ]
    program = (
        "import json, refgraft; from refgraft.cli import main\n"
        f"assert not any(map(main, {commands!r}))\n"
        "study, reference, flag = map(refgraft.read_result, ['study', 'reference', 'flag'])\n"
        "assert study.headline()['honest, reversed'] < 0.9\n"
        "assert reference.provenance.reference_kind == 'hint' and reference.recovery > 0.5\n"
        "assert flag.accuracy.grafted < 0.3 and flag.provenance.settings.strength == 0"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
