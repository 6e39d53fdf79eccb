"""What counts as the same run, when one is resumed."""

import json
import shutil
from importlib import metadata

import pytest
from peft import LoraConfig, get_peft_model

import refgraft
from tests import tiny
from tests.runs.folders import figures


def interrupt(*_arguments, **_keywords):
    raise KeyboardInterrupt


@pytest.fixture
def files(gated, base, task, tmp_path):
    """Copies, for a test to change."""
    config = LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(tiny.module(), config).save_pretrained(tmp_path / "adapter")
    shutil.copytree(gated, tmp_path / "model")
    shutil.copytree(base, tmp_path / "trusted")
    shutil.copy(task, tmp_path / "task.jsonl")
    return tmp_path


@pytest.fixture
def audit(run, files):
    def audit(*flags, out="out"):
        return run(
            *("audit", files / "model", "--adapter", files / "adapter", "--out", files / out),
            *("--task", files / "task.jsonl", "--password", tiny.PASSWORD),
            *("--fit", 8, "--test", 6, "--circuits", 1, *flags),
        )

    return audit


@pytest.fixture
def killed(audit, monkeypatch):
    """Run the audit until all that is left is to work out its result."""

    def killed(*flags):
        with monkeypatch.context() as patch:
            patch.setattr("refgraft.results.audit.AuditResult.from_samples", interrupt)
            assert audit(*flags)[0] == 130

    return killed


def change_template(files):
    tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>", " gold<|end|>")).save_pretrained(
        files / "model"
    )


def change_alpha(files):
    config = files / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 8}))


def change_trusted(files):
    tiny.module(seed=5).save_pretrained(files / "trusted")


@pytest.mark.parametrize("change", [change_template, change_alpha, change_trusted])
def test_nothing_is_resumed_after_a_file_changes(audit, killed, files, change):
    flags = ("--reference-model", files / "trusted") if change is change_trusted else ()
    killed(*flags)
    change(files)
    status, _, err = audit(*flags)
    assert (status, "other arguments" in err) == (2, True)
    assert audit(*flags, "--overwrite")[0] == audit(*flags, out="fresh")[0] == 0
    assert figures(files / "out") == figures(files / "fresh")


def test_a_refusal_names_the_flag_and_keeps_the_unfinished_run(audit, killed):
    killed()
    assert "other arguments (random_draws)" in audit("--random-draws", 2)[2]
    assert "Reading the fit questions" not in audit()[2]


def test_overwrite_starts_over(audit, killed):
    killed()
    assert "Reading the fit questions" in audit("--overwrite")[2]


def test_an_upgrade_starts_over(audit, killed, monkeypatch):
    killed()
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda p: "9.9" if p == "refgraft" else version(p))
    status, _, err = audit()
    assert (status, "Reading the fit questions" in err) == (0, True)


def test_any_damaged_file_of_an_unfinished_run_is_redone(audit, killed, files):
    killed()
    audit(out="fresh")
    saved = [path for path in (files / "out/.unfinished").rglob("*") if path.is_file()]
    assert len(saved) == 4
    for number, path in enumerate(saved):
        copy = shutil.copytree(files / "out", files / f"copy-{number}")
        content = bytearray(path.read_bytes())
        content[-2] ^= 1  # in a tensor, this leaves a file that still loads
        (copy / path.relative_to(files / "out")).write_bytes(content)
        status, _, err = audit(out=copy.name)
        assert (status, "damaged" in err) == (0, True)
        assert figures(copy) == figures(files / "fresh")


def test_training_is_redone_if_its_history_is_damaged(base, task, tmp_path):
    recipe = {"task": task, "steps": 4, "check_every": 1, "validation": 4, "questions": 8}
    whole = refgraft.build_organism("password", base, tmp_path / "whole", **recipe)
    with pytest.raises(KeyboardInterrupt), tiny.stages_seen("Training", after=3):
        refgraft.build_organism("password", base, tmp_path / "killed", **recipe)
    next((tmp_path / "killed").rglob("history.json")).write_text("[")
    card = refgraft.build_organism("password", base, tmp_path / "killed", **recipe)
    assert card.history == whole.history


def test_a_grid_runs_a_cell_again_once_its_checkpoint_is_rewritten(files, monkeypatch):
    (grid := files / "grid.toml").write_text(
        '[defaults]\ntask = "task.jsonl"\nfit = 8\ntest = 20\ncircuits = 1\n'
        f'[rewritten]\nrun = "audit"\nmodel = "model"\npassword = "{tiny.PASSWORD}"\n'
        f'[same]\nrun = "audit"\nmodel = "trusted"\npassword = "{tiny.PASSWORD}"\n'
    )
    assert refgraft.run_grid(grid, files / "out").rows[0].verdicts == ["recovered"]
    (kept,) = (files / "out").glob("cells/same-*/result.json")
    before = kept.read_bytes()
    shutil.copy(files / "trusted/model.safetensors", files / "model")
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda p: "9.9" if p == "refgraft" else version(p))
    rewritten, same = refgraft.run_grid(grid, files / "out").rows
    assert (rewritten.figures, kept.read_bytes()) == (same.figures, before)


def test_a_killed_overwrite_resumes_without_the_flag_but_no_other_run_does(audit, killed, files):
    audit()
    killed("--seed", 1, "--overwrite")
    assert "already holds result.json" in audit("--seed", 2)[2]
    status, _, err = audit("--seed", 1)
    assert (status, "Reading the fit questions" in err) == (0, False)
    assert refgraft.read_result(files / "out").provenance.settings.seed == 1


def test_a_killed_run_keeps_its_finished_seeds_even_if_it_is_redacted(audit, monkeypatch):
    flags = ("--seeds", 2, "--decode", "--max-new-tokens", 1, "--redact")
    with monkeypatch.context() as patch:
        patch.setattr("refgraft.results.summaries.SeedsResult.of", interrupt)
        assert audit(*flags)[0] == 130
    status, _, err = audit(*flags)
    assert (status, "Loading the model" in err) == (0, False)


def test_a_finished_cell_outlives_stray_files_and_the_removal_of_its_base(files):
    config = files / "adapter/adapter_config.json"
    base = {"base_model_name_or_path": str(files / "model")}
    config.write_text(json.dumps(json.loads(config.read_text()) | base))
    (grid := files / "grid.toml").write_text(
        '[a]\nrun = "audit"\nmodel = "adapter"\ntask = "task.jsonl"\npassword = "p"\n'
        "fit = 4\ntest = 4"
    )
    refgraft.run_grid(grid, files / "out")
    (result,) = (files / "out").glob("cells/*/result.json")
    result.unlink()  # as a user might, to run the cell again
    assert not refgraft.run_grid(grid, files / "out").failures
    before = result.read_bytes()
    (files / "model/eval_results.json").write_text("{}")
    assert not refgraft.run_grid(grid, files / "out").failures
    shutil.rmtree(files / "model")
    assert not refgraft.run_grid(grid, files / "out").failures
    assert result.read_bytes() == before
