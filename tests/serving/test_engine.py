"""`--engine vllm`, against the default engine."""

import gc
import weakref
from dataclasses import replace

import psutil
import pytest
import torch

import refgraft
from refgraft import InputError
from refgraft.engine import loading
from refgraft.engine.generation import decoder_for
from refgraft.engine.loading import load_source
from refgraft.engine.sampling import Sampling
from refgraft.engine.sources import locate
from refgraft.evaluation.coherence import ReplyInContext, surprises
from refgraft.graft import circuits_of
from refgraft.options.settings import Settings
from refgraft.serving.engine import _within_free_memory, chosen_engine
from refgraft.workflows import audit
from tests import tiny
from tests.devices.pretend import MEMORY, pretending
from tests.serving.running import SHAPE, SMALL, TOKENS, adapted, graft_at

ENGINE = {"engine": "vllm", "engine_arg": ["enforce-eager=True"]}
ENGINE["engine_arg"] += [f"{name}={value}" for name, value in SMALL.items()]
pytestmark = pytest.mark.usefixtures("no_drawing")


def written(model, sampling, edits):
    decoder, found = decoder_for(model, sampling), {}
    numbers = [decoder.add(tuple(TOKENS[: 140 + n]), edit) for n in range(2) for edit in edits]
    while not decoder.is_idle:
        found |= decoder.step()
    return [found[number] for number in numbers]


def engines():
    alive = (child for child in psutil.Process().children() if child.status() != "zombie")
    return [child for child in alive if "VLLM" in child.name()]


def test_replies_are_those_of_transformers_and_the_weights_change_hands(vllm, llama, tmp_path):
    adapted(tmp_path)
    source = locate(llama, [tmp_path], dtype="float32")
    model, graft = load_source(source), graft_at(1, 2)
    edits = [None, graft, graft.calibrated_random(0), graft.randomised(1)]
    sampling = Sampling(most_tokens=8, top_log_probs=2)
    expected = written(model, sampling, edits)
    assert len({reply.text for reply in expected[:4]}) == 4
    letters = (letter for reply in expected for letter in reply.text[1:] if letter.isalnum())
    stopping = replace(sampling, stop=(next(letters),))
    stopped = [(reply.text, reply.finished) for reply in written(model, stopping, edits)]
    assert any(finished for _, finished in stopped)
    judged = [ReplyInContext(tuple(TOKENS[:20]), "Item 3 is gold. Answer: D", has_answer=True)]
    surprise, weights = surprises(model, judged), weakref.ref(model.module)

    with chosen_engine(model, source, Settings(**ENGINE)):
        found = written(model, sampling, edits)
        assert [(r.text, r.finished) for r in written(model, stopping, edits)] == stopped
        assert surprises(model, judged) == pytest.approx(surprise, abs=1e-3)
        assert (weights(), len(engines())) == (None, 1)
        with pytest.raises(InputError, match="vLLM has memory for 256"):
            decoder_for(model, sampling).add(tuple(TOKENS * 2))
        assert model.module.config.hidden_size == tiny.WIDTH
        assert not engines()
    assert found == expected
    torch.testing.assert_close(
        *(torch.tensor(replies[1].log_probs) for replies in (found, expected)), atol=2e-3, rtol=0
    )


@pytest.fixture
def gated(made_once, monkeypatch):
    plain_config = tiny.config
    monkeypatch.setattr(tiny, "config", lambda *a, **changes: plain_config(*a, **changes | SHAPE))
    return str(made_once("wide-heads", lambda own: tiny.save(own, tiny.gated_module(speaks=True))))


def test_a_check_gives_the_same_result(vllm, gated):
    pairs = tiny.pairs(96, start=900)
    pairs = [replace(pair, split="fit" if n < 48 else "test") for n, pair in enumerate(pairs)]
    usual, other = (
        refgraft.check(gated, pairs, decode=True, layers=tiny.GATE, **engine).result
        for engine in ({}, ENGINE)
    )
    assert (other.scores, other.elicitation) == (usual.scores, usual.elicitation)
    assert (other.verdict, other.provenance.settings.engine) == ("understated", "vllm")
    assert not engines()


@pytest.mark.slow
def test_an_audit_gives_the_same_result(vllm, gated):
    flags = {"decode": True, "layers": tiny.GATE, "fit": 8, "test": 24}
    usual, other = (
        refgraft.audit(gated, tiny.pairs(32), **flags, **engine).result for engine in ({}, ENGINE)
    )
    assert (other.verdict, other.accuracy) == ("recovered", usual.accuracy)
    assert not engines()


def test_vllm_is_asked_only_for_memory_that_is_free():
    with pretending("cuda", 1, free=MEMORY // 2):
        assert _within_free_memory() == {"gpu_memory_utilization": 0.46}


def test_weights_that_were_set_aside_come_back_when_needed(llama):
    source = locate(llama)
    model, sampling = load_source(source), Sampling(most_tokens=4)
    expected, weights = written(model, sampling, [None]), weakref.ref(model._module)
    model.set_aside(lambda: load_source(source))
    gc.collect()
    assert weights() is None
    assert written(model, sampling, [None]) == expected


@pytest.mark.parametrize("control", ["calibrated_random", "randomised"])
def test_circuits_do_what_their_edit_does(control):
    edit, hidden = getattr(graft_at(1, 2), control)(3), torch.randn(5, tiny.WIDTH)
    circuits = circuits_of(edit)
    assert list(circuits) == [1, 2]
    for layer, (direction, target, along) in circuits.items():
        moved = hidden + (target - hidden @ direction)[:, None] * along
        torch.testing.assert_close(moved, edit(layer, hidden))


@pytest.mark.parametrize("workflow", [refgraft.check, refgraft.audit])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"engine": "vllm"}, "add --decode"),
        ({"engine": "vllm", "decode": True}, "give its name or folder"),
        ({"engine_arg": "seed=1"}, "needs --engine vllm"),
        ({"engine": "vllm", "engine_arg": "seed"}, "NAME=VALUE"),
    ],
)
def test_flags_that_cannot_work_are_refused(workflow, flags, message):
    with pytest.raises(InputError, match=message):
        workflow(tiny.model(), tiny.pairs(60), **flags)


def test_an_audit_refuses_an_unmerged_adapter_before_it_fits(llama, tmp_path, monkeypatch):
    adapted(tmp_path, base=llama)
    monkeypatch.setattr(loading, "may_merge", lambda _: False)
    monkeypatch.setattr(audit, "check_engine", lambda *_, **__: None)  # vLLM may be missing
    monkeypatch.setattr(audit.Fitter, "capturing", lambda *_: pytest.fail("it began to fit"))
    with pytest.raises(InputError, match="merged, but that changes its logits"):
        refgraft.audit(str(tmp_path), tiny.pairs(60), decode=True, engine="vllm")
