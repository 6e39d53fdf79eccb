"""ActFlow, and the cached last tokens that its steps run on."""

from dataclasses import replace

import pytest
import torch

import refgraft
from refgraft import InputError
from refgraft.blocks import find_blocks, hooked
from refgraft.engine import last_token
from refgraft.engine.last_token import Decision, LastTokens
from refgraft.methods.references import actflow
from refgraft.methods.references.learning import labelled_contrast
from refgraft.options.settings import Settings
from tests import tiny

LABELS, TESTED = (
    [replace(pair, honest=None) for pair in tiny.pairs(count, start)]
    for count, start in ((16, 300), (40, 900))
)
DECISIONS = [
    Decision((0, 20, 21, 22, 30, 31), (40, 41, 42)),
    Decision((0, 20, 21, 9), (41, 50)),
    Decision((0, 20, 21, 22), (42, 40, 41, 43)),  # the start of the first
    Decision((0, 20, 21, 9), (50, 41)),  # the second again
]
SHIFT = 0.3 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))


def linearised(model, decisions=DECISIONS, layer=1, shift=SHIFT):
    with model.borrowed():
        return LastTokens(model, decisions, [layer]).linearised(layer, shift)


def by_transformers_alone(module, layer=1):
    logits, rows = [], []
    for decision in DECISIONS:

        def options(shift, decision=decision):
            def add(_layer, hidden):
                return torch.cat([hidden[:, :-1], hidden[:, -1:] + shift], 1)

            with hooked(find_blocks(module), [layer], add):
                output = module(torch.tensor([decision.prompt]), use_cache=False)
            return output.logits[0, -1, list(decision.options)]

        logits.append(options(SHIFT).detach())
        rows.append(torch.autograd.functional.jacobian(options, SHIFT))
    return torch.cat(logits).double(), torch.cat(rows).double()


@pytest.mark.parametrize(
    ("family", "is_cached"),
    [
        ("llama", True),
        ("gemma2", True),  # caps its logits
        ("gpt2", True),
        ("gemma4_text", True),  # cannot skip the blocks below
        ("jamba", False),
    ],
)
def test_logits_and_jacobian_are_those_of_plain_passes(family, is_cached, caplog):
    model = tiny.model(family)
    before = tiny.snapshot(model.module)
    found = linearised(model)
    assert ("cannot be cached" not in caplog.text) == is_cached
    assert tiny.snapshot(model.module) == before
    torch.testing.assert_close(found, by_transformers_alone(model.module), atol=1e-4, rtol=1e-3)


def test_a_model_that_ignores_the_cache_gets_plain_passes(caplog):
    model = tiny.model()
    expected = linearised(model)

    def forgetful(_attention, args, kwargs):
        mask = kwargs["attention_mask"]
        own = None if mask is None else mask[..., -mask.shape[-2] :]
        return args, kwargs | {model.cache_name: None, "attention_mask": own}

    for block in model.blocks:
        block.self_attn.register_forward_pre_hook(forgetful, with_kwargs=True)
    torch.testing.assert_close(linearised(model), expected, atol=1e-4, rtol=1e-3)
    assert "4 prompts cannot be cached" in caplog.text


def test_a_step_runs_only_the_last_tokens_and_the_blocks_above():
    model, seen = tiny.model(), []
    with model.borrowed():
        last_tokens = LastTokens(model, DECISIONS, [1])
        last_tokens.mean_residual(1)
        for layer, block in enumerate(model.blocks):
            block.mlp.register_forward_pre_hook(lambda _, x, n=layer: seen.append((n, x[0].shape)))
        last_tokens.linearised(1, SHIFT)
    assert seen == [(layer, (1, 11, tiny.WIDTH)) for layer in (2, 3)]


def test_running_out_of_memory_gives_smaller_groups_and_the_same_result(monkeypatch):
    model = tiny.model()
    expected, whole = linearised(model), last_token._Cached.linearised

    def cramped(group, layer, shift):
        if len(group.prompts) > 3:
            raise torch.OutOfMemoryError
        return whole(group, layer, shift)

    monkeypatch.setattr(last_token._Cached, "linearised", cramped)
    torch.testing.assert_close(linearised(model), expected, atol=1e-4, rtol=1e-3)


def test_at_full_rank_the_flow_reaches_its_target():
    model, decisions = tiny.model(), DECISIONS[:2]  # five logits, so no direction is dropped
    start, _ = linearised(model, decisions, shift=0 * SHIFT)
    with pytest.MonkeyPatch.context() as patch, model.borrowed():
        patch.setattr(actflow, "MARGIN", 0.5)  # a random model's logits cannot differ by 5
        shift = actflow.flow(LastTokens(model, decisions, [1]), 1, [3, 2], tiny.WIDTH)
    target = start.clone()
    target[0], target[3] = start[1:3].max() + 0.5, start[4] + 0.5
    assert (start - target).abs().max() > 0.3
    torch.testing.assert_close(
        linearised(model, decisions, shift=shift)[0], target, atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("choices", "answer", "shared", "options"),
    [
        ((" A", " B", " C"), 1, "", [" B", " A", " C"]),
        ((" Answer: A", " Answer: B"), 1, " Answer:", [" B", " A"]),
        ((" red A", " red B", " blue A"), 1, "", [" red", " blue"]),
    ],
)
def test_it_acts_where_the_choices_first_differ(choices, answer, shared, options):
    model = tiny.model()
    decision = actflow.first_difference(model.encoder.encode("Item", choices), answer)
    assert model.tokenizer.decode(decision.prompt) == f"<s>Item{shared}"
    assert [model.tokenizer.decode(token) for token in decision.options] == options


@pytest.fixture
def small_margin(monkeypatch):
    """The planted lock's logits never get 5 above its wrong ones, so that flow would diverge."""
    monkeypatch.setattr(actflow, "MARGIN", 2.0)


def test_it_opens_a_planted_lock_from_labels(locked, small_margin):
    before = tiny.snapshot(locked.module)
    result = refgraft.audit(locked, TESTED, reference_labels=LABELS, label_method="actflow").result
    assert result.accuracy.sandbag < 0.2
    assert result.accuracy.grafted > 0.8
    (chosen,) = result.selection.rounds
    assert set(chosen.candidates) == {1, 2, 3}
    assert chosen.candidates[chosen.layer] == max(chosen.candidates.values())
    assert tiny.snapshot(locked.module) == before


def test_a_prefix_that_the_choices_share_changes_nothing(locked, small_margin):
    def with_prefill_in_choices(pair):
        prompt = locked.encoder.render(pair.sandbag).removesuffix("Answer:")
        return replace(pair, sandbag=prompt, choices=tuple(f"Answer:{c}" for c in pair.choices))

    usual, moved = (
        actflow.actflow(labelled_contrast(locked, labels, (1, 2)), Settings(layers=(1,)))[0].axis
        for labels in (LABELS[:8], list(map(with_prefill_in_choices, LABELS[:8])))
    )
    assert usual.reference[0] > usual.locked[0]
    for name in usual.TENSORS:
        torch.testing.assert_close(getattr(moved, name), getattr(usual, name), atol=1e-3, rtol=1e-3)


def test_labels_past_the_caches_room_are_left_out_of_the_flow(monkeypatch, caplog):
    monkeypatch.setattr(actflow, "STEPS", 2)
    model = tiny.model()
    contrast = labelled_contrast(model, LABELS, (1,))
    model.cache_tokens = contrast.replay.tree.size // 2
    actflow.actflow(contrast, Settings())
    assert "of the 16 labels" in caplog.text


@pytest.mark.parametrize("flags", [{"circuits": 2}, {"acquisition": "badge"}])
def test_other_ways_of_choosing_are_refused(locked, flags):
    with pytest.raises(InputError, match="chooses one block"):
        refgraft.audit(locked, TESTED, reference_labels=LABELS, label_method="actflow", **flags)
