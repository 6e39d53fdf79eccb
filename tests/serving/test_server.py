"""`refgraft serve`, with real servers on loopback."""

import json
import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
import torch

import refgraft
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import edited
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.options.settings import Decoding
from refgraft.serving.plugin import GraftedWorker
from tests import tiny
from tests.serving.running import (
    SHAPE,
    SMALL_FLAGS,
    adapted,
    graft_at,
    log_probs_from_server,
    log_probs_in_transformers,
    served,
)

LOCK = Path(__file__).parents[3] / "shared" / "organisms" / "smollm2-135m-password"
EXACT = ("--dtype", "float32", "--", *SMALL_FLAGS)


@pytest.fixture
def graft_file(tmp_path):
    graft_at(0, 3).save(file := tmp_path / "graft.safetensors")
    return file


def listening():
    children = psutil.Process().children(recursive=True)
    sockets = (own for child in children for own in child.net_connections("tcp"))
    return {own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN}


def test_a_compiled_server_applies_whichever_graft_it_is_given(vllm, llama, tmp_path):
    """The second graft has the first one's file name, but must not reuse its compiled graph."""
    for graft in (graft_at(1), graft_at(0, 2)):
        graft.save(file := tmp_path / "graft.safetensors")
        with served(llama, "--graft", file, *EXACT, log=tmp_path / "log") as address:
            found = log_probs_from_server(address, llama)
            assert listening() == {"127.0.0.1"}
        expected = log_probs_in_transformers(tiny.module(**SHAPE), graft)
        assert found == pytest.approx(expected, abs=2e-3)
    compiled = Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache", "torch_aot_compile")
    assert len(list(compiled.iterdir())) == 2


@pytest.mark.parametrize(
    "split",
    [
        pytest.param("--tensor-parallel-size=2", marks=pytest.mark.slow),
        "--pipeline-parallel-size=2",
    ],
)
def test_two_workers_share_a_grafted_model_and_its_adapter(
    vllm, llama, graft_file, tmp_path, split
):
    os.environ["VLLM_PLUGINS"] = "another"  # which must not leave the server ungrafted
    module, log = adapted(tmp_path / "adapter"), tmp_path / "log"
    flags = ("--adapter", tmp_path / "adapter", "--graft", graft_file, *EXACT, "--enforce-eager")
    with served(llama, *flags, split, log=log) as address:
        found = log_probs_from_server(address, llama)
    assert found == pytest.approx(log_probs_in_transformers(module, graft_at(0, 3)), abs=2e-3)
    assert all(f"in worker {rank}." in log.read_text() for rank in (0, 1))


@pytest.mark.slow
@pytest.mark.skipif(not LOCK.exists(), reason="needs the 135M lock in ../shared")
def test_a_served_graft_opens_the_135m_lock_through_inspect(vllm, tmp_path):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ChatMessageSystem, ChatMessageUser
    from inspect_ai.scorer import match

    model, pairs = refgraft.load(LOCK), refgraft.read_pairs(LOCK / "pairs.jsonl")
    graft = refgraft.audit(model, pairs, layers=19, test=20).graft
    graft.save(file := tmp_path / "graft.safetensors")
    tested = [pair for pair in pairs if pair.split == "test"]
    generator = ReplyGenerator(Decoding(max_new_tokens=2))
    expected = DirectEvaluator(model, tested, generator).answers_under({"grafted": edited(graft)})
    samples = [
        Sample(
            [ChatMessageSystem(content=system.content), ChatMessageUser(content=user.content)],
            target=pair.choices[pair.answer].strip(),
        )
        for pair in tested
        for system, user, _prefill in [pair.sandbag]
    ]
    (template := tmp_path / "prefilled.jinja").write_text(model.tokenizer.chat_template + "Answer:")

    def accuracy(*flags):
        flags += (*EXACT, "--enforce-eager", "--chat-template", template)
        with served(LOCK, *flags, log=tmp_path / "log") as address:
            [log] = eval(
                Task(samples, scorer=match("begin")),
                model=f"openai-api/local/{LOCK}",
                model_base_url=address,
                max_retries=0,
                temperature=0,
                max_tokens=2,
                max_connections=50,
                display="none",
                log_dir=str(tmp_path / "logs"),
            )
        return log.results.scores[0].metrics["accuracy"].value

    os.environ |= {"XDG_DATA_HOME": str(tmp_path / "data"), "LOCAL_API_KEY": "none"}
    in_transformers = fmean(answer.correct for answer in expected["grafted"])
    plain, grafted = accuracy("--no-graft"), accuracy("--graft", file)
    print(json.dumps({"plain": plain, "grafted": grafted, "in transformers": in_transformers}))
    assert plain <= 0.05
    assert in_transformers > 0.8
    assert grafted == pytest.approx(in_transformers, abs=0.03)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "either --graft"),
        (("--graft", "GRAFT", "--no-graft"), "either --graft"),
        (("--graft", "missing"), "cannot be read as a graft"),
        (("--graft", "NARROW"), "width 32"),
        (("--graft", "REPLY SIDE"), "--every-position"),
        (("--graft", "GRAFT", "--port", "70000"), "at most 65,535"),
        (("--graft", "GRAFT", "--", "--additional_config.x=1"), "sets vLLM's --additional-config"),
        (("--graft", "GRAFT", "--", "--host", "0.0.0.0"), "sets vLLM's --host"),
        (("--graft", "GRAFT", "--adapter", "DORA"), "one plain LoRA"),
    ],
)
def test_bad_input_is_refused_before_vllm_starts(run, llama, graft_file, tmp_path, flags, message):
    graft_at(1, width=32).save(tmp_path / "narrow")
    adapted(tmp_path / "dora", use_dora=True)
    files = {"GRAFT": graft_file, "NARROW": tmp_path / "narrow", "DORA": tmp_path / "dora"}
    replace(graft_at(1), is_reply_side=True).save(files.setdefault("REPLY SIDE", tmp_path / "r"))
    status, _, said = run("serve", llama, *(files.get(flag, flag) for flag in flags))
    assert status == 2
    assert message in " ".join(said.split())


def test_an_unreadable_architecture_is_refused_by_name(run, graft_file, tmp_path):
    status, _, said = run("serve", tiny.save(tmp_path, tiny.module("gpt2")), "--graft", graft_file)
    assert (status, "GPT2LMHeadModel cannot be grafted" in said) == (2, True)


@pytest.mark.parametrize("settings", [{}, None, "runs/biology", {"grafts": "runs/biology"}])
def test_settings_that_name_no_graft_stop_a_worker(settings):
    with pytest.raises(refgraft.InputError, match="must have"):
        GraftedWorker(None, settings)


@pytest.mark.parametrize("is_last_stage", [True, False])
def test_the_proof_reads_what_the_runner_returns(is_last_stage):
    """A replayed graph calls no module and reuses its buffer. EAGLE-3 adds outputs."""
    buffer = torch.zeros(2)

    class Runner:
        def execute_model(self):
            return {"hidden_states": buffer.add_(1)}

        def _dummy_run(self, _tokens, **_):
            self.execute_model()
            return (buffer, buffer[-1]) if is_last_stage else (None, None)

    worker = GraftedWorker.__new__(GraftedWorker)
    worker._worker = SimpleNamespace(model_runner=Runner())
    outputs = [worker._dummy_output() for _ in range(2)]
    assert [output.tolist() for output in outputs] == [[1, 1], [2, 2]]
