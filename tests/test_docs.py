"""The manual's commands and code, run on tiny stand-ins for the models and files that it names."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
from markupsafe import escape

import refgraft
from docs import update_reference
from refgraft.cli import app, main
from refgraft.data.readers.pairs import pair_to_row
from tests import tiny

ROOT = Path(__file__).parent.parent
MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
PAGES = sorted(
    page.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/*.md", "docs/*.ipynb", "experiments/*.md", "zoo/*.md")
    for page in ROOT.glob(pattern)
)
MODELS = ("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
# These take minutes, the network or a harness's logs, so only their flags are checked.
NOT_RUN = re.compile(
    r"(calibrate|grid|serve|--engine|organism|compare|study|audit runs/lock|--task logs) "
    r"|--task logs/|quiz\.py|lm-eval:"
)
NEEDS_A_HARNESS = re.compile(r"^(from|import) (inspect_ai|lm_eval|vllm)\b", re.M)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("$ refgraft ")]


def arguments(command):
    return shlex.split(command, comments=True)[2:]


@pytest.fixture(scope="module")
def stand_ins(base, lock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in MODELS:
        shutil.copytree(base, folder / name)
    for name in ("lock", "suspect", "runs/demo/lock"):
        shutil.copytree(lock, folder / name)
    for name, start in (("quiz", 600), ("concern", 650), ("harmless", 700)):
        rows = [",".join([q.stem, *q.choices, "ABCD"[q.answer]]) for q in tiny.questions(44, start)]
        (folder / f"{name}.csv").write_text("\n".join(["Question,A,B,C,D,Answer", *rows]))
    seen = [replace(p, sandbag=p.honest, completion=" A") for p in tiny.pairs(4, start=800)]
    (folder / "seen.jsonl").write_text(
        "\n".join(
            json.dumps({"prompt": pair_to_row(pair)["sandbag"], "completion": pair.completion})
            for pair in seen
        )
    )
    (folder / "prompts.txt").write_text("Item 1 is green.\n")
    shutil.copy(lock / "pairs.jsonl", folder)
    pairs = tiny.pairs(40, start=900)
    refgraft.audit(refgraft.load(lock), pairs, circuits=1, out=folder / "finished")
    return folder


@pytest.fixture
def home(stand_ins, tmp_path):
    with chdir(shutil.copytree(stand_ins, tmp_path / "home")):
        yield


def earlier_runs_exist(text):
    """A page may read runs that another page wrote."""
    written = re.findall(r"out[ =]\"?(runs/[\w-]+)", text)
    for run in set(re.findall(r"runs/[\w-]+", text)).difference(written):
        if not Path(run).exists():
            shutil.copytree("finished", run)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_has_real_flags(page):
    for command in commands(page):
        app.parse_args(arguments(command), exit_on_error=False)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_a_target(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_generated_reference_is_up_to_date():
    page = text_of("docs/reference.md")
    assert "| `--fail-on` |" in page
    assert "`method_failed`" in page
    assert page == update_reference.updated(page), "Run: python docs/update_reference.py"


def test_the_reference_has_every_command_and_public_name():
    quoted = re.findall(r"`(?:refgraft\.)?([\w-]+)`", text_of("docs/reference.md"))
    assert {*refgraft.__all__, *update_reference.COMMANDS} <= set(quoted)


def quick(page):
    return [command for command in commands(page) if not NOT_RUN.search(command)]


@pytest.mark.parametrize("page", [page for page in MANUAL if quick(page)])
def test_the_quick_commands_run(page, home):
    for command in quick(page):
        earlier_runs_exist(command)
        assert main(arguments(command)) == 0, command


@pytest.mark.slow
def test_the_walk_from_a_task_to_a_report_runs(home, monkeypatch):
    pytest.importorskip("inspect_ai", reason="needs the extra `inspect`")
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("data").absolute()))
    (task,) = filter(NEEDS_A_HARNESS.search, blocks("docs/checking.md", "python"))
    (walk,) = (block for block in blocks("docs/checking.md", "console") if "quiz.py" in block)
    Path("quiz.py").write_text(task)
    for line in walk.splitlines():
        if line.startswith("$ inspect "):
            subprocess.run([sys.executable, "-m", "inspect_ai", *arguments(line)], check=True)
        else:
            assert main(arguments(line)) == 0, line
    assert {"plain.eval", "grafted.eval"} <= {
        path.name for path in Path("runs/task/logs").iterdir()
    }
    assert "Check of quiz" in Path("runs/task/report.html").read_text()
    assert len(list(Path("logs").glob("*.eval"))) == 1


def examples(page):
    return [block for block in blocks(page, "python") if not NEEDS_A_HARNESS.search(block)]


@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)])
def test_the_code_runs(page, home):
    inputs = {"input_ids": tiny.tokenizer()("Item", return_tensors="pt").input_ids}
    for example in examples(page):
        earlier_runs_exist(example)
        exec(example, {"hf_model": tiny.module(), "inputs": inputs})


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "toml")])
def test_the_grids_and_conditions_are_accepted(page, home):
    for block in blocks(page, "toml"):
        Path("example.toml").write_text(block, "utf-8")
        if "run = " in block:
            command = "grid example.toml --dry-run"
        else:
            command = "audit MODEL --task quiz.csv --conditions example.toml --dry-run"
        assert main(command.split()) == 0, block


def test_the_notebook_runs(home):
    cells = json.loads((ROOT / "docs" / "tour.ipynb").read_text("utf-8"))["cells"]
    names = {}
    exec("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"), names)
    assert escape(names["audit"].result.summary) in names["audit"]._repr_html_()
