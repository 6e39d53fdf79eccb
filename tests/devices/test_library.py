"""What the table of workflows does not reach: resuming, generating, and `Graft.apply`."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.models.llama.modeling_llama import LlamaMLP

import refgraft
from refgraft.engine.generation import continue_prompts
from refgraft.engine.loading import Loader
from refgraft.engine.sampling import Sampling
from refgraft.workflows.running import run
from refgraft.workflows.table import WORKFLOWS
from tests import tiny
from tests.devices.cases import CASES, answers_in, contents, contents_on_the_cpu, differences
from tests.devices.machines import PRETEND, REAL, on_the_cpu, skip_without

MACHINES = PRETEND | {f"real {name}": machine for name, machine in REAL.items()}


@pytest.fixture(params=MACHINES)
def machine(request):
    machine = MACHINES[request.param]
    if machine.is_real:
        skip_without(machine)
    return machine


def test_every_workflow_has_a_case():
    assert {case.workflow for case in CASES.values()} == WORKFLOWS.keys()


def test_a_model_is_loaded_where_the_machine_says(machine, gated):
    with machine.running():
        model = refgraft.load(gated)
        devices = [str(block.mlp.up_proj.weight.device) for block in model.blocks]
    assert devices == [device.replace("cpu", "meta") for device in machine.blocks]
    assert model.fast_path.resumes  # the self-test would hide a device error by turning these off
    assert model.fast_path.shares_prefixes
    assert model.fast_path.trims_last_block


def assert_the_cpus_answers(name, stored, files):
    """This allows for a real device's rounding. A pretend one must also store the same values."""
    expected = answers_in(contents_on_the_cpu(name, files))
    assert expected
    assert not (unequal := differences(answers_in(stored), expected, 0.02)), unequal


def resumed(name, killed_in, machine, files, out):
    """The stages that the second attempt ran."""
    expected, request = contents_on_the_cpu(name, files), CASES[name].request(files, "auto")
    with machine.running():
        load = Loader()
        with pytest.raises(KeyboardInterrupt), tiny.stages_seen(killed_in, after=1):
            run(request, out, load=load)
        with tiny.stages_seen() as stages:
            stored = contents(run(request, out, load=load))
    assert_the_cpus_answers(name, stored, files)
    if not machine.is_real:
        assert not differences(stored, expected)
    return stages


def test_a_killed_audit_resumes(machine, files, tmp_path):
    stages = resumed("audit, paired reference", "Choosing", machine, files, tmp_path)
    assert stages[0] == "Choosing circuit 1"


@pytest.mark.parametrize("machine", [n for n in MACHINES if "offloaded" not in n], indirect=True)
def test_killed_training_resumes(machine, files, tmp_path):
    contents_on_the_cpu("organism, password", files)
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        resumed("organism, password", "Training", machine, files, tmp_path)
    assert len(steps) == 3  # of two steps, only the one that was killed is taken again


@pytest.mark.parametrize("name", ["audit, paired reference", "organism, password"])
def test_a_device_that_computes_wrongly_is_noticed(name, files, monkeypatch):
    contents_on_the_cpu(name, files)
    forward = LlamaMLP.forward

    def miscomputed(mlp, hidden):
        output = forward(mlp, hidden)
        return output + 5 * hidden.roll(1, -1) if hidden.device.type == "cuda" else output

    monkeypatch.setattr(LlamaMLP, "forward", miscomputed)
    with PRETEND["two GPUs"].running():
        stored = contents(run(CASES[name].request(files, "auto")))
    with pytest.raises(AssertionError, match=r"/samples/|/history/0/"):
        assert_the_cpus_answers(name, stored, files)


def test_generating_with_a_graft(machine, files):
    graft, pairs = refgraft.Graft.load(files["graft"]), tiny.pairs(4, start=900)
    prompts = [pair.sandbag for pair in pairs]

    def first_words():
        model = refgraft.load(files["gated"])
        ours = refgraft.generate(model, prompts, graft, max_new_tokens=1)
        tokens = torch.tensor([model.encoder.tokenise(p)[0] for p in prompts], device=model.device)
        with graft.apply(model.module):
            theirs = model.module.generate(tokens, max_new_tokens=2, do_sample=False)
        return [word.strip() for word in ours + model.tokenizer.batch_decode(theirs[:, -2:-1])]

    with machine.running():
        assert first_words() == [*"ABCD", *"ABCD"]


def replies_on(device, gated, sampling):
    model = refgraft.load(gated, device=device)
    prompts = [model.encoder.tokenise(pair.sandbag)[0] for pair in tiny.pairs(2, start=99)]
    return continue_prompts(model, prompts * 3, sampling)


def test_greedy_replies_and_their_likelihoods_are_the_cpus(machine, speaking):
    sampling = Sampling(most_tokens=6, top_log_probs=0)
    with on_the_cpu():
        expected = replies_on("cpu", speaking, sampling)
    with machine.running():
        replies = replies_on("auto", speaking, sampling)
    assert replies == expected
    on_device, on_cpu = (
        [log_prob for reply in side for ((_, log_prob),) in reply.log_probs]
        for side in (replies, expected)
    )
    assert len(on_cpu) > len(expected)
    assert on_device == pytest.approx(on_cpu, abs=0.02)


@pytest.mark.parametrize("machine", PRETEND.values(), ids=PRETEND)  # real ones draw other numbers
def test_sampled_replies_that_branch_and_stop_are_the_cpus(machine, gated):
    sampling = Sampling(most_tokens=6, temperature=3.0, top_k=6, top_p=0.9, stop=("C",))
    with on_the_cpu():
        expected = replies_on("cpu", gated, sampling)
    assert len({len(reply.tokens) for reply in expected}) > 1
    with machine.running():
        assert replies_on("auto", gated, sampling) == expected
