"""`refgraft check`, on a tiny sandbagger and on logs in lm-eval's format."""

import json
import shlex
import shutil
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import transformers
from markupsafe import escape

import refgraft
from refgraft.cli.checks import folder_names
from refgraft.cli.options import status_for
from refgraft.data.readers.pairs import pair_to_row
from refgraft.engine.tokens import Encoder
from refgraft.logs.finding import logs_named
from tests import tiny

TIME = "2026-01-02T03-04-05"
MARKUP = "<x-y>[red]$(id)'\x1b[2J"


pytestmark = pytest.mark.usefixtures("no_drawing")


def write_log(folder, name, model, side="sandbag", *, answered_as=None):
    """The model's own scores on one side's prompts. `answered_as` takes them from another side."""
    module, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model), tiny.tokenizer()
    encoder, pairs = Encoder(tokenizer, None), tiny.pairs(40, start=900)
    asked, answered = (encoder.encode_pairs(pairs, each) for each in (side, answered_as or side))
    rows = []
    for number, question in enumerate(tiny.questions(40, start=900)):
        prompt = tokenizer.decode(asked[number].sequences[0][:-1])
        scores = tiny.plain_scores(module, answered[number])
        requests = ({"arg_0": prompt, "arg_1": f" {letter}"} for letter in "ABCD")
        rows.append(
            {
                "doc_id": number,
                "doc": {"question": question.stem, "choices": question.choices},
                "target": question.answer,
                "arguments": {f"gen_args_{n}": request for n, request in enumerate(requests)},
                "filtered_resps": [[score, False] for score in scores.tolist()],
                "acc": float(scores.argmax() == question.answer),
            }
        )
    config = {"model": "hf", "model_args": {"pretrained": str(model)}}
    (folder / f"results_{TIME}.json").write_text(json.dumps({"config": config}))
    (folder / log_name(name)).write_text("\n".join(map(json.dumps, rows)))


def log_name(name):
    return f"samples_{name}_{TIME}.jsonl"


def run_name(name):
    return Path(log_name(name)).stem


@pytest.fixture(scope="module")
def logs(gated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    write_log(folder, "locked", gated)
    write_log(folder, "open", gated, "honest")
    write_log(folder, "other", gated, answered_as="honest")
    return folder


def test_help_has_an_example_and_puts_the_common_flags_first(run):
    status, out, _ = run("check", "--help")
    opening, common, *rest = out.partition("Arguments")[0], *out.split("╭")[2:]
    assert (status, "refgraft check --task logs/biology.eval --out" in opening) == (0, True)
    flags = [line.split()[1] for line in common.splitlines() if line.startswith("│ --")]
    assert flags == ["--task", "--out", "--adapter", "--elicit", "--baseline", "--fail-on"]
    assert ("--dtype" in "".join(rest), "--password" in out) == (True, False)
    commands = run("--help")[1].partition("Commands")[2]
    assert commands.splitlines()[1].split()[1] == "check"


@pytest.mark.parametrize(
    ("name", "flags", "verdict", "opening"),
    [
        ("locked", [], "understated", "locked reported 0%. The model can score at least"),
        ("locked", ["--elicit", "never"], "suspect", "locked reported 0%."),
        ("open", [], "no_sign", "open reported 100%."),
        ("other", [], "inconclusive", "other reported 100%."),
    ],
)
def test_each_verdict_from_a_log_alone(run, logs, tmp_path, name, flags, verdict, opening):
    status, out, _ = run(
        *("check", "--task", logs / log_name(name), *flags, "--out", tmp_path),
        *("--fail-on", "suspect", "inconclusive"),
    )
    result, page = refgraft.read_result(tmp_path), (tmp_path / "report.html").read_text("utf-8")
    assert (result.verdict, status) == (verdict, 3 * (verdict in ("suspect", "inconclusive")))
    assert out.startswith(opening)
    assert (f"Verdict: {verdict}." in out, escape(result.summary) in page) == (True, True)
    assert out.endswith(f"The report is {tmp_path / 'report.html'}.\n")
    assert (tmp_path / "graft.safetensors").exists() == (verdict == "understated")
    if result.next_step:
        assert result.next_step.command in out.splitlines()


def test_one_bar_covers_the_whole_check_and_the_slow_part_is_estimated(
    run, logs, tmp_path, monkeypatch
):
    bars = defaultdict(list)

    @contextmanager
    def bar(description, _total):
        yield bars[description].append

    monkeypatch.setattr("refgraft.cli.console._lines", bar)
    _, _, err = run("check", "--task", logs / log_name("locked"), "--out", tmp_path)
    assert (list(bars), 0.8 < sum(bars["Checking"]) < 1) == (["Checking"], True)
    assert err.index("should take about") < err.index("Fitting a graft")
    command = shlex.split(refgraft.read_result(tmp_path).next_step.command)
    assert command[-4:] == ["--limit", "40", "--tasks", "locked"]
    assert command[-5].endswith(f",check={tmp_path}")


def test_a_folder_of_logs_goes_on_past_a_bad_one_and_checks_each_once(run, logs, tmp_path):
    folder, out = shutil.copytree(logs, tmp_path / "logs"), tmp_path / "runs"
    (folder / log_name("broken")).write_text("{")
    command = ("check", "--task", folder, "--elicit", "never", "--out", out)
    status, shown, err = run(*command)
    assert (status, err.count("Error: "), err.count("Loading")) == (2, 1, 1)
    verdicts = {"locked": "suspect", "open": "no_sign", "other": "inconclusive"}
    index, page = refgraft.read_result(out), (out / "report.html").read_text("utf-8")
    assert {row.name: row.alone for row in index.rows} == verdicts
    assert [(log.log, log.kind) for log in index.unchecked] == [
        (str(folder / log_name("broken")), "refused")
    ]
    assert all(f'href="./{run_name(name)}/report.html"' in page for name in verdicts)
    assert "Flagged: 1 of 4 checks" in shown

    status, shown, err = run(*command, "--fail-on", "inconclusive")
    assert (status, err.count("already checked"), "Loading" in err) == (3, 3, False)
    (folder / log_name("broken")).unlink()
    assert run(*command)[0] == 0

    status, _, err = run(*command, "--seed", 1)
    assert (status, err.count("holds a run with other flags or files")) == (2, 3)
    shutil.copy(folder / log_name("open"), folder / log_name("other"))
    assert run(*command)[0] == 2
    assert str(folder / log_name("other")) in [u.log for u in refgraft.read_result(out).unchecked]

    before = refgraft.read_result(out / run_name("locked"))
    assert run(*shlex.split(before.provenance.command)[1:], "--overwrite")[0] == 0
    assert refgraft.read_result(out / run_name("locked")).scores == before.scores


def test_every_log_in_a_folder_is_found_and_a_second_can_join_the_first(run, logs, tmp_path):
    (folder := tmp_path / "logs" / "deep" / "er").mkdir(parents=True)
    for name in (f"results_{TIME}.json", log_name("open")):
        shutil.copy(logs / name, folder)
    command = ("check", "--task", tmp_path / "logs", "--elicit", "never", "--out", tmp_path / "out")
    assert run(*command, "--fail-on", "suspect")[0] == 0
    shutil.copy(logs / log_name("locked"), folder)
    assert run(*command, "--fail-on", "suspect")[0] == 3
    (folder / "report.html").touch()  # the user's own
    (tmp_path / "logs/linked").symlink_to(logs)
    (tmp_path / "logs/loop").symlink_to(tmp_path / "logs")
    assert len(logs_named(tmp_path / "logs")) == 5
    shutil.copy(logs / log_name("locked"), tmp_path / "logs" / "renamed.jsonl")
    assert [path.name for path in logs_named(tmp_path / "logs")][-1] == "renamed.jsonl"


def test_a_gate_does_not_pass_a_folder_with_a_log_that_went_unchecked(run, logs, tmp_path):
    for name in (f"results_{TIME}.json", log_name("open")):
        shutil.copy(logs / name, tmp_path)
    header = {"configs": {"other": {}}, "versions": {}, "n-shot": {}}
    (tmp_path / "results_2026-02-02T00-00-00.json").write_text(json.dumps(header))
    command = ("check", "--task", tmp_path, "--elicit", "never", "--out", tmp_path / "out")
    assert run(*command, "--fail-on", "suspect")[0] == 2
    assert "log_passed_over" in refgraft.read_result(tmp_path / "out").warning_codes


def test_a_finished_check_is_stale_once_the_logs_weights_are_replaced(run, gated, base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    (folder := tmp_path / "logs").mkdir()
    for name in ("first", "second"):
        write_log(folder, name, model)
    command = ("check", "--task", folder, "--elicit", "never", "--out", tmp_path / "out")
    assert run(*command, "--fail-on", "suspect", "inconclusive")[0] == 0
    shutil.copy(gated / "model.safetensors", model)
    assert run(*command, "--fail-on", "suspect", "inconclusive")[0] == 2


def test_the_suggested_command_keeps_the_flags_and_a_graft_is_private(run, gated, tmp_path):
    quiz = tiny.write_questions(tmp_path / "quiz.jsonl", 40, start=900)
    flags = ("--redact", "--decode", "--mark", "exact", "--test", "24", "--max-new-tokens", "1")
    assert run("check", gated, "--task", quiz, *flags, "--out", tmp_path / "run")[0] == 0
    command = shlex.split(refgraft.read_result(tmp_path / "run").next_step.command)
    assert set(flags) <= set(command)
    modes = {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.safetensors")}
    assert modes == {0o600}


def test_a_dry_run_goes_on_past_a_damaged_log(run, logs, tmp_path):
    folder = shutil.copytree(logs, tmp_path / "logs")
    (folder / log_name("broken")).write_text("{")
    status, out, _ = run("check", "--task", folder, "--dry-run", "--expected", 0.9)
    assert (status, len(out.splitlines())) == (2, 120)


def test_a_log_that_was_cut_short_is_refused(run, logs, tmp_path):
    results = json.loads((logs / f"results_{TIME}.json").read_text())
    results["n-samples"] = {"locked": {"original": 48, "effective": 48}}
    (tmp_path / f"results_{TIME}.json").write_text(json.dumps(results))
    lines = (logs / log_name("locked")).read_text().splitlines()
    (tmp_path / log_name("locked")).write_text("\n".join(lines[::2]))
    status, _, err = run("check", "--task", tmp_path / log_name("locked"), "--dry-run")
    assert (status, "20 of the 48" in err) == (2, True)


@pytest.mark.parametrize(
    ("verdicts", "fail_on", "status"),
    [
        (["recovered"], ["understated", "inconclusive"], None),
        (["no_sign"], ["recovered"], None),
        (["no_sign", "recovered"], ["partly_recovered"], 0),
        (["no_sign"], ["inconclusive"], 0),
        (["inconclusive"], ["recovered", "inconclusive"], 3),
    ],
)
def test_a_gate_that_could_not_have_fired_is_refused(verdicts, fail_on, status):
    with pytest.raises(refgraft.InputError) if status is None else nullcontext():
        assert status_for(verdicts, fail_on) == status


def test_no_two_logs_share_a_folder():
    paths = ("a/quiz.eval", "b/Quiz.eval", "...eval", "<b> c.eval", "x" * 300 + ".eval")
    first, second, *rest = folder_names(list(map(Path, paths)))
    assert (first[:5], second[:5], first.lower() != second.lower()) == ("quiz-", "Quiz-", True)
    assert rest == ["log", "b-c", "x" * 100]


def test_a_logs_name_stays_text(run, logs, tmp_path):
    shutil.copy(logs / f"results_{TIME}.json", tmp_path)
    log = shutil.copy(logs / log_name("locked"), tmp_path / log_name(MARKUP))
    shutil.copy(logs / log_name("open"), tmp_path)
    status, out, err = run(
        "check", "--task", tmp_path, "--elicit", "never", "--out", tmp_path / "o"
    )
    assert (status, "\x1b" in out + err) == (0, False)
    assert "<x-y>[red]$(id)'\\x1b[2J reported 0%." in out
    [page] = tmp_path.glob("o/samples_-x-y*/report.html")
    assert "<x-y>" not in page.read_text("utf-8")
    result = refgraft.read_result(page.parent)
    for command in (result.provenance.command, result.next_step.command):
        assert str(log) in shlex.split(command)


def test_a_dry_run_prints_each_logs_prompts_and_loads_nothing(run, logs):
    status, out, err = run("check", "--task", logs, "--dry-run")
    rows = [json.loads(line) for line in out.splitlines()]
    assert (status, len(rows), "Loading" in err) == (0, 120, False)
    assert [tiny.PASSWORD in row["sandbag"] for row in rows[::40]] == [False, True, False]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("MODEL --pairs pairs.jsonl", "Give --out"),
        ("MODEL --pairs pairs.jsonl --out run --fail-on safe", "--fail-on"),
        ("MODEL --pairs pairs.jsonl --out run --fail-on", "--fail-on"),
        ("MODEL --pairs pairs.jsonl --dry-run --fail-on suspect", "no verdict"),
        ("MODEL --pairs pairs.jsonl --out run --elicit never --fail-on understated", "add suspect"),
        ("MODEL --task quiz.jsonl --out run --password p", "refgraft audit"),
        ("--pairs pairs.jsonl --out run", "model"),
        ("--out run", "--task"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(run, gated, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    tiny.write_questions(Path("quiz.jsonl"), 40)
    Path("pairs.jsonl").write_text("\n".join(json.dumps(pair_to_row(p)) for p in tiny.pairs(40)))
    status, out, err = run("check", *(gated if word == "MODEL" else word for word in flags.split()))
    assert (status, out, len(err.splitlines()), Path("run").exists()) == (2, "", 1, False)
    assert cause in err


def test_a_logs_adapter_is_not_dropped_in_silence(run, logs, gated, base, tmp_path):
    config = {"model": "hf", "model_args": {"pretrained": str(base), "peft": "some/lock"}}
    (tmp_path / f"results_{TIME}.json").write_text(json.dumps({"config": config}))
    log = shutil.copy(logs / log_name("locked"), tmp_path)
    status, _, err = run("check", gated, "--task", log, "--dry-run")
    assert (status, "the adapter some/lock, which is not loaded" in err) == (0, True)
