import pytest
import torch

from refgraft import Graft, Model, RefgraftError
from refgraft.engine import shortcuts
from refgraft.engine.replay import Replay
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

PAIRS = tiny.pairs(12, start=95)


def scores(readings):
    return torch.stack([r.scores for r in sorted(readings, key=lambda reading: reading.index)])


def running_out_above(tokens):
    def check(_block, inputs):
        if inputs[0].shape[:-1].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return check


@pytest.mark.parametrize("family", ["llama", "gpt2", "jamba"])
def test_a_prompt_scores_the_same_alone_and_in_company(family):
    model = tiny.model(family)
    prompts = model.encoder.encode_pairs(PAIRS, "honest")
    alone = torch.cat([scores(Replay(model, [prompt]).read()) for prompt in prompts])
    torch.testing.assert_close(scores(Replay(model, prompts).read()), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_tiled_attention_gives_the_plain_scores_and_gradients(family, monkeypatch):
    model, tiles, attend = tiny.model(family), [], shortcuts._attend
    monkeypatch.setattr(shortcuts, "NARROWEST_TILED", 0)
    monkeypatch.setattr(shortcuts, "_attend", lambda *a, **k: tiles.append(1) or attend(*a, **k))
    replay = Replay(model, model.encoder.encode_pairs(PAIRS, "honest"))

    def read(tile):
        monkeypatch.setattr(shortcuts, "TILE", tile)
        found = scores(reading for pack in replay.differentiable() for reading in pack)
        return found, torch.autograd.grad(found.sum(), model.module.get_input_embeddings().weight)

    plain = read(10_000)
    assert not tiles
    torch.testing.assert_close(read(7), plain, atol=1e-3, rtol=1e-3)
    assert tiles


def test_running_out_of_memory_halves_the_pass_and_goes_on(caplog):
    model = tiny.model()
    prompts = model.encoder.encode_pairs(PAIRS, "honest")
    expected = scores(Replay(model, prompts).read())
    with model.blocks[2].register_forward_pre_hook(running_out_above(70)):
        found = scores(Replay(model, prompts).read())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert "Out of memory; going on" in caplog.text
    assert not tiny.leftovers(model.module)


def test_running_out_of_memory_on_one_prompt_is_one_line():
    model = tiny.model()
    model.blocks[2].register_forward_pre_hook(running_out_above(1))
    with pytest.raises(RefgraftError, match="Out of memory on a single prompt"):
        list(Replay(model, model.encoder.encode_pairs(PAIRS, "honest")).read())


@pytest.mark.parametrize("layers_kept", [0, 1, 2])
def test_residuals_past_the_budget_are_recomputed(layers_kept):
    model = tiny.model()
    whole = paired_contrast(model, PAIRS, (1, 2, 3))
    model.residual_budgets = (0, layers_kept * whole.replay.kept[1].nbytes)
    tight = paired_contrast(model, PAIRS, (1, 2, 3))
    assert len(tight.replay.kept) == layers_kept
    first, second = Graft(whole.axis, (2,)), Graft(whole.axis, (1, 3))
    torch.testing.assert_close(
        scores(tight.replay.under(first).read(second)),
        scores(whole.replay.read(Graft(whole.axis, (1, 2, 3)))),
        atol=1e-4,
        rtol=0,
    )


def test_an_edit_resumes_above_its_layer_and_shared_tokens_run_once():
    model = tiny.model()
    tokens = dict.fromkeys(range(tiny.DEPTH), 0)
    for layer, block in enumerate(model.blocks):

        def count(_part, inputs, layer=layer):
            tokens[layer] += inputs[0].shape[:-1].numel()

        block.mlp.up_proj.register_forward_pre_hook(count)
    contrast = paired_contrast(model, tiny.pairs(6, at="end"), (1, 2, 3))
    one_side = sum(prompt.length for prompt in contrast.replay.tree.prompts[6:])
    assert tokens[0] < one_side
    assert tokens[3] == 12
    tokens.update(dict.fromkeys(tokens, 0))
    list(contrast.replay.read(Graft(contrast.axis, (1,))))
    assert [bool(count) for count in tokens.values()] == [False, False, True, True]


def test_sixteen_bit_models_accumulate_in_more():
    model = Model(tiny.module().bfloat16(), tiny.tokenizer())
    contrast = paired_contrast(model, PAIRS, (1, 2, 3))
    exact = paired_contrast(tiny.model(), PAIRS, (1, 2, 3))
    assert contrast.loss(contrast.sandbag[0]).dtype == torch.float32
    assert (contrast.axis.directions * exact.axis.directions).sum(-1).min() > 0.99
    torch.testing.assert_close(contrast.axis.directions.norm(dim=-1), torch.ones(3))


@pytest.mark.parametrize("family", ["llama", "jamba"])
def test_a_block_run_from_the_one_before_matches_a_whole_pass(family):
    model = tiny.model(family)
    replay = Replay(model, model.encoder.encode_pairs(tiny.pairs(5, start=7), "honest"))

    def edit(_layer, hidden):
        return hidden + 0.5

    edit.layers = (1,)
    entering = edit(1, replay.every_residual(1))
    whole = replay.every_residual(2, edit)
    torch.testing.assert_close(replay.every_residual(2, edit, entering), whole)
    assert not torch.allclose(whole, replay.every_residual(2))
