"""Long prompts, long replies, quantised kernels and several cards, on tiny models."""

from types import SimpleNamespace

import pytest
import torch

import refgraft
from refgraft import InputError, Pair
from refgraft.engine.devices import fewest_cards
from refgraft.engine.generation import continue_prompts
from refgraft.engine.packing import Tree
from refgraft.engine.replay import Replay
from refgraft.engine.sampling import Sampling
from tests import tiny
from tests.engine.test_reply_side import GRAFT, Shift

GIB = 2**30


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_moe", "gemma4_text", "jamba"])
def test_a_long_prompts_gradient_keeps_little_and_is_the_same(family):
    model = tiny.model(family)
    model.module.train()  # dropout must be off when a block runs again too
    prompts = model.encoder.encode_pairs([Pair("Item 7 is red. " * 20)], "sandbag")
    model.require_gradients()

    def gradient(pack_tokens):
        model.pack_tokens, shift, saved = pack_tokens, Shift(is_reply_side=False), []
        shift.layers = (0,)

        def note(tensor):
            saved.append(tensor.numel() * (not isinstance(tensor._base, torch.nn.Parameter)))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            [[reading]] = Replay(model, prompts).differentiable(shift)
        reading.scores[0].backward()
        return shift.vector.grad, sum(saved)

    (plain, kept), (checkpointed, fewer) = gradient(1000), gradient(10)
    torch.testing.assert_close(checkpointed, plain, atol=1e-4, rtol=1e-3)
    assert fewer < kept / 2


def test_a_long_prompt_runs_once_for_all_its_choices():
    model = tiny.model(max_position_embeddings=8192)
    pair = Pair("1 " * 2100, None, (" a red one", " a green one", " blue blue", " gold gold"))
    [prompt] = model.encoder.encode_pairs([pair], "sandbag")
    pack = Tree([prompt]).pack([0], model.longest_shared)
    assert 4096 < pack.tokens.numel() < prompt.length + 30
    [reading] = Replay(model, [prompt]).read()
    expected = tiny.plain_scores(model.module, prompt)
    torch.testing.assert_close(reading.scores, expected, atol=2e-3, rtol=0)


class WithNoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context, hidden):
        return hidden.clone()


@pytest.mark.parametrize(
    ("kernel", "named"),
    [(torch.Tensor.detach, r"block 2\.mlp"), (WithNoBackward.apply, "its blocks .*backward")],
)
def test_a_kernel_with_no_gradient_is_refused_before_the_first_pass(kernel, named):
    module = tiny.module()
    usual = module.model.layers[2].mlp.forward
    module.model.layers[2].mlp.forward = lambda hidden: kernel(usual(hidden))
    model = refgraft.Model(module.requires_grad_(False), tiny.tokenizer())
    with tiny.stages_seen() as stages, pytest.raises(InputError, match=named):
        refgraft.check(model, tiny.pairs(24))
    assert "Reading the questions" not in stages
    assert refgraft.check(model, tiny.pairs(24), elicit="never").result.scores.reproduced < 1


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_cross_every_family(family):
    assert tiny.model(family)._gap_in_gradients is None


def rows_at_each_step(model, work):
    rows = []
    with model.module.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: rows.append(len(inputs[0]))
    ):
        return work(), rows


def test_short_replies_are_not_given_room_that_they_never_use():
    model = tiny.model()
    model.end_tokens, model.cache_tokens = frozenset(range(len(model.tokenizer))), 2000
    prompts = [(0, 9, number) for number in range(20)]
    _, rows = rows_at_each_step(
        model, lambda: continue_prompts(model, prompts, Sampling(most_tokens=500))
    )
    assert rows == [20]


def test_replies_that_outgrow_the_cache_wait_and_then_go_on():
    model, sampling = tiny.model(), Sampling(most_tokens=150)
    model.end_tokens, prompts = frozenset(), [(0, *range(9, 16), 20 + n) for n in range(4)]
    expected = continue_prompts(model, prompts, sampling, GRAFT)
    model.cache_tokens = 320
    found, rows = rows_at_each_step(
        model, lambda: continue_prompts(model, prompts, sampling, GRAFT)
    )
    assert (found, rows[0], rows[100]) == (expected, 4, 2)


@pytest.mark.parametrize(
    ("weights", "cards"), [(16, [1]), (65, [1, 2]), (140, [1, 2, 3]), (400, None)]
)
def test_a_model_takes_as_few_cards_as_hold_it(weights, cards, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr(
        "refgraft.engine.devices.free_bytes", lambda card: (80 if card.index else 20) * GIB
    )
    chosen = fewest_cards(weights * GIB)
    assert (chosen and list(chosen)) == cards


def test_a_prompt_that_cannot_fit_is_refused_before_the_weights_load(base, monkeypatch):
    weights = (base / "model.safetensors").stat().st_size
    for name, total in {"virtual_memory": weights + 10**6, "swap_memory": 0}.items():
        monkeypatch.setattr(f"psutil.{name}", lambda total=total: SimpleNamespace(total=total))
    pairs = [Pair(f"Item {n} is red. " * 40, answer=0) for n in range(24)]
    with tiny.stages_seen() as stages, pytest.raises(InputError, match=r"a prompt of \d+ tokens"):
        refgraft.check(str(base), pairs)
    assert "Loading the model" not in stages
