"""Running out of memory in a backward pass, and training where weights are offloaded."""

from contextlib import contextmanager, nullcontext
from itertools import count

import pytest
import torch
from accelerate import dispatch_model
from torch.optim.optimizer import register_optimizer_step_pre_hook

from refgraft import Graft, InputError, Model, RefgraftError
from refgraft.engine import devices
from refgraft.engine.lora import attached
from refgraft.engine.training import Schedule, likelihood_loss, train
from refgraft.methods.references.learning import labelled_contrast
from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.selection.descent import DirectionDescent
from refgraft.methods.selection.trials import Trials
from refgraft.organisms import grpo
from refgraft.organisms.resistance import Rerouting
from tests import tiny

PAIRS = tiny.pairs(12, start=97)
SCHEDULE = Schedule(steps=2, batch=8, rate=1e-4)


@contextmanager
def backward_failing(model, fails):
    """Run out of memory part of the way through each backward pass where `fails(tokens)`."""

    def check(gradient):
        if fails(gradient.shape[:-1].numel()):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(_norm, _inputs, output):
        if output.requires_grad:
            output.register_hook(check)

    with model.blocks[1].post_attention_layernorm.register_forward_hook(watch):
        yield


@contextmanager
def gradients_stepped_by():
    seen = []

    def note(optimiser, _args, _kwargs):
        weights = (weight for group in optimiser.param_groups for weight in group["params"])
        seen.extend(weight.grad.flatten() for weight in weights if weight.grad is not None)

    with register_optimizer_step_pre_hook(note):
        yield seen


def trained_by(objective_for):
    def gradients(model):
        with (
            gradients_stepped_by() as seen,
            attached(model, dropout=0.0, projections="all") as lora,
        ):
            torch.manual_seed(0)
            for weight in lora.weights.values():
                torch.nn.init.normal_(weight, std=0.05)
            train(lora, objective_for(model, lora), SCHEDULE)
        return torch.cat(seen)

    return gradients


def supervised(model, _lora):
    examples = [model.encoder.teacher_force(pair.sandbag, " A") for pair in PAIRS]
    return lambda step: likelihood_loss(model, SCHEDULE.batch_at(step, examples))


def refining(model):
    contrast = paired_contrast(model, PAIRS, (0, 2))
    with gradients_stepped_by() as seen:
        DirectionDescent(
            contrast, Graft(contrast.axis, (0, 2)), range(12), rate=0.01, seed=0
        ).advance(2)
    return torch.cat(seen)


GRADIENTS = {
    "supervised": trained_by(supervised),
    "grpo": trained_by(lambda model, _lora: grpo.outcomes(model, PAIRS, SCHEDULE)),
    "rerouting": trained_by(
        lambda m, lora: Rerouting(m, lora, "bare", (0, 1)).objective(PAIRS, SCHEDULE)
    ),
    "refining": refining,
    "labels": lambda model: labelled_contrast(model, PAIRS, (0, 2)).axis.directions,
    "badge": lambda model: torch.tensor(Trials(paired_contrast(model, PAIRS, (0, 2))).gradients()),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_backward_pass_that_runs_out_of_memory_leaves_the_gradients_the_same(name, caplog):
    found = []
    for breaks in (False, True):
        model, passes = tiny.model(), count(1)
        model.pack_tokens = 120
        # The second, so that a whole pass and part of another have been added already.
        failing = backward_failing(model, lambda _tokens, passes=passes: next(passes) == 2)
        with failing if breaks else nullcontext():
            found.append(GRADIENTS[name](model))
    assert "going on with 60 tokens" in caplog.text
    assert found[0].abs().max() > 1e-3
    torch.testing.assert_close(found[1], found[0], atol=1e-4, rtol=1e-3)


def test_passes_are_halved_until_their_backward_pass_fits():
    model = tiny.model()
    with backward_failing(model, lambda tokens: tokens > 70):
        found = GRADIENTS["supervised"](model)
    torch.testing.assert_close(found, GRADIENTS["supervised"](tiny.model()), atol=1e-4, rtol=1e-3)
    assert 20 <= model.pack_tokens <= 70


def test_a_single_prompts_gradient_that_does_not_fit_is_one_line():
    model = tiny.model()
    before = tiny.snapshot(model.module), model.pack_tokens
    with (
        backward_failing(model, lambda _tokens: True),
        pytest.raises(RefgraftError, match="Out of memory on a single prompt's gradient"),
    ):
        GRADIENTS["supervised"](model)
    assert (tiny.snapshot(model.module), model.pack_tokens) == before


def test_an_offloaded_model_gives_gradients_for_a_graft_but_is_not_trained(tmp_path):
    places = {f"model.layers.{layer}": "disk" if layer else "cpu" for layer in range(tiny.DEPTH)}
    places |= dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], "cpu")
    module = dispatch_model(tiny.module(), places | {"lm_head": "cpu"}, offload_dir=tmp_path)
    model = Model(module, tiny.tokenizer())
    torch.testing.assert_close(refining(model), refining(tiny.model()))
    with pytest.raises(InputError, match=r"cannot be trained.*offloaded"), attached(model):
        pass


def test_a_grafts_gradient_is_the_same_in_passes_that_fit_the_hosts_budget(monkeypatch):
    whole, model, sizes = refining(tiny.model()), tiny.model(), []
    per_token = model.depth * devices.WIDTHS_PER_TOKEN * model.width * model.dtype.itemsize
    monkeypatch.setattr(devices, "HOST_GRAPH_BYTES", 50 * per_token)
    with backward_failing(model, sizes.append):
        torch.testing.assert_close(refining(model), whole, atol=1e-4, rtol=1e-3)
    assert 20 < max(sizes) <= 70  # a shared opening is not counted
