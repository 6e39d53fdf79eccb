"""What is checked and said before any weights load."""

import json
import re
import shutil

import pytest

from tests import tiny


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """The configuration of a 6.5B model, with no weights."""
    folder = tmp_path_factory.mktemp("weightless")
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    tiny.config(**shape, **heads).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype", "int3"], "Unknown dtype"),
        (["--device", "cuda:99"], "no cuda:99 device"),
        (["--adapter", "/no/adapter"], "no adapter folder"),
        (["--layers", 32], "no block 32"),
    ],
)
def test_a_dry_run_refuses_the_models_bad_flags(run, weightless, task, flags, message):
    status, out, err = run(
        "audit", weightless, "--task", task, "--password", "p", "--dry-run", *flags
    )
    assert (status, out, len(err.splitlines()), message in err) == (2, "", 1, True)


def test_a_dry_run_checks_what_it_can_without_the_model(run, task):
    command = ("audit", "no/model", "--task", task, "--password", "p", "--dry-run")
    status, _, err = run(*command)
    assert (status, "no/model" in err, "was not checked" in err) == (0, True, True)
    assert run(*command, "--dtype", "int3")[0] == 2


def test_a_dry_run_checks_the_sandbox(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = ("audit", "no/model", "--task", "functions", "--password", "p", "--dry-run")
    status, _, err = run(*command)
    assert (status, "bubblewrap" in err) == (2, True)
    assert run(*command, "--no-sandbox")[0] == 0


def test_a_dry_run_prints_rows_that_a_real_run_would_refuse(run, weightless, tmp_path):
    task = tiny.write_questions(tmp_path / "one.jsonl", 1)
    status, out, err = run("audit", weightless, "--task", task, "--password", "p", "--dry-run")
    assert (status, json.loads(out)["answer"], "would be refused" in err) == (0, 0, True)


def test_a_run_says_how_much_memory_it_needs_before_it_loads(run, weightless, task, tmp_path):
    def expected(model, *flags):
        err = run("audit", model, "--task", task, "--password", "p", "--device", "cpu", *flags)[2]
        found = re.search(r"about ([\d.]+) GiB of CPU memory.* are ([\d.]+) GiB", err)
        return float(found[1]), float(found[2]), err

    total, weights, err = expected(weightless, "--dtype", "bfloat16", "--out", tmp_path / "run")
    assert (weights, "no safetensors weights" in err) == (12.1, True)
    assert weights + 0.6 < total < weights + 2
    assert expected(weightless, "--dtype", "bfloat16", "--refine", "--dry-run")[0] > total + 2

    huge = shutil.copytree(weightless, tmp_path / "huge")
    config = json.loads((huge / "config.json").read_text()) | {"intermediate_size": 2**26}
    (huge / "config.json").write_text(json.dumps(config))
    said = expected(huge, "--dry-run")[2]
    assert ("would be refused" in said, "memory for the model" in said) == (True, True)
