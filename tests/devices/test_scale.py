"""What would be slow or too large with a big model: copies to and from the host, and budgets."""

import pickle
from contextlib import contextmanager

import pytest
import torch

import refgraft
from benchmarks import check_cost
from refgraft import Evidence, Model
from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.generation import continue_prompts
from refgraft.engine.sampling import Sampling
from refgraft.methods.catalogue import elicitors_for
from refgraft.methods.noise import noisy
from refgraft.methods.references import paired
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Settings
from tests import tiny
from tests.devices.pretend import pretending

PAIRS, BAND = tiny.pairs(6, start=900), (1, 2, 3)
UP, DOWN = ("cpu", "cuda"), ("cuda", "cpu")


class InMemory(Checkpoints):
    def __init__(self):
        self.saved = {}

    def read(self, name):
        return self.saved.get(name)

    def write(self, name, content):
        self.saved[name] = content()


@contextmanager
def on_a_gpu(**memory):
    with pretending("cuda", 1, **memory) as rules:
        yield Model(tiny.module().to("cuda"), tiny.tokenizer()), rules.copied


def fitted_edit(name, model):
    evidence = Evidence(model, PAIRS, BAND, Settings(circuits=1))
    if name == "calibrated-random":
        return evidence.graft().calibrated_random(0)
    return elicitors_for([name], evidence.settings)[-1].fit(evidence).edit


def applied(edit):
    hidden = torch.ones(1, 1, tiny.WIDTH, device="cuda")
    return torch.cat([edit(layer, hidden) for layer in edit.layers])


@pytest.mark.parametrize(
    "name", ["grafting", "calibrated-random", "additive", "ridge", "realignment", "sae"]
)
def test_an_edit_is_uploaded_once_and_not_at_every_token(name):
    with on_a_gpu() as (model, copied):
        edit = fitted_edit(name, model)
        first = applied(edit)
        copied.clear()
        assert applied(edit).equal(first)
        assert copied[UP] <= 4  # a strength may go up as one number


def test_realignment_keeps_only_the_maps_that_have_room():
    one_map = (tiny.WIDTH + 1) * tiny.WIDTH * 4
    with on_a_gpu(free=3 * one_map) as (model, copied):
        edit = fitted_edit("realignment", model)
        copied.clear()
        applied(edit)
        assert copied[UP] == (len(edit.layers) - 1) * one_map


def test_a_graft_that_ran_in_inference_mode_still_takes_gradients_and_pickles_without_copies():
    with on_a_gpu() as (model, _):
        graft = refgraft.Graft(paired.paired_contrast(model, PAIRS, BAND).axis, (1,))
        before = len(pickle.dumps(graft))
        with torch.inference_mode():
            applied(graft)
        hidden = torch.ones(tiny.WIDTH, device="cuda", requires_grad=True)
        graft(1, hidden).sum().backward()
        assert hidden.grad.any()
        assert len(pickle.dumps(graft)) < before + graft.axis.directions.nbytes


def test_noise_is_drawn_on_the_device():
    with on_a_gpu() as (model, copied):
        before = tiny.snapshot(model.module.cpu())
        model.module.to("cuda")
        copied.clear()
        with noisy(model, 0.1, seed=0):
            assert copied[UP] == 0
        assert tiny.snapshot(model.module.cpu()) == before


def test_sampling_brings_tokens_to_the_host_and_not_distributions():
    with on_a_gpu() as (model, copied):
        copied.clear()
        continue_prompts(model, [(0, 7, 8)], Sampling(most_tokens=4, temperature=1.0))
        assert copied[DOWN] < len(model.tokenizer)


def test_memory_that_torch_has_cached_counts_as_free():
    def budgets(**memory):
        with on_a_gpu(**memory) as (model, _):
            return model.residual_budgets, model.cache_tokens

    assert budgets(free=2**20, cached=2**30 - 2**20) == budgets(free=2**30) != budgets(free=2**20)


@pytest.mark.parametrize(("free", "home"), [(2**30, "cuda"), (2**10, "cpu")])
def test_kept_residuals_stay_on_the_device_if_they_fit_even_after_resuming(free, home):
    checkpoints = InMemory()
    with on_a_gpu(free=free) as (model, _):
        for _attempt in ("first", "resumed"):
            contrast = paired.paired_contrast(model, PAIRS, BAND, checkpoints)
            assert {store.device.type for store in contrast.replay.kept.values()} == {home}
            assert select(Trials(contrast), Settings(circuits=2)).layers
    assert checkpoints.saved


def test_a_pass_too_large_to_save_is_not_saved(monkeypatch):
    monkeypatch.setattr(paired, "LARGEST_CHECKPOINT", 1000)
    checkpoints = InMemory()
    paired.paired_contrast(tiny.model(), PAIRS, BAND, checkpoints)
    assert not checkpoints.saved


def test_many_fit_questions_keep_one_residual_each_and_no_distribution(monkeypatch):
    model = tiny.model()
    whole = paired.paired_contrast(model, PAIRS, BAND)
    monkeypatch.setattr(paired, "MOST_KEPT_PROBABILITIES", len(PAIRS) * len(model.tokenizer))
    bounded = paired.paired_contrast(model, PAIRS, BAND)
    assert not any(reading.log_probs.numel() for reading in bounded.honest + bounded.sandbag)
    assert bounded.honest_replay.kept[tiny.DEPTH - 1].shape == (len(PAIRS), tiny.WIDTH)
    for acquisition, questions in (("greedy-kl", range(6)), ("badge", [4, 1, 2])):
        settings = Settings(circuits=2, acquisition=acquisition)
        one, other = (select(Trials(c.only(questions)), settings) for c in (whole, bounded))
        assert one.layers == other.layers
        assert other.loss_left == pytest.approx(one.loss_left, rel=1e-3)


@pytest.mark.parametrize("free", [2**30, 2**16])
def test_the_benchmark_of_a_gpu_is_rehearsed(free, capsys):
    """With little free memory, prompts are cached on the host, and gradients are checkpointed."""
    with pretending("cuda", 1, free=free), pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.reset_peak_memory_stats", lambda: None)
        patch.setattr("torch.cuda.max_memory_allocated", lambda: 2**20)
        patch.setattr("torch.accelerator.is_available", lambda: False)
        patch.setattr("refgraft.methods.references.tuning.STEPS", 1)
        check_cost.shaped("tiny", questions=20, long_questions=0, rows=("Both",))
    assert "| 20 | 100 | Both grafts |" in capsys.readouterr().out
