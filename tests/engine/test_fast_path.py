"""What the probe turns off or refuses when a model loads, and what it costs."""

import pytest
import torch
from accelerate import cpu_offload
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import refgraft
from refgraft import Graft, InputError, Model
from refgraft.blocks import find_blocks
from refgraft.engine.replay import Replay
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

DTYPES = [torch.float32, torch.bfloat16]
SEVERAL_STREAMS = {
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "index_n_heads": 2,
        "index_head_dim": 16,
    },
}


def wrapped(hf_model):
    return Model(hf_model, tiny.tokenizer())


def assert_scores_as_plain(model, hf_model):
    prompts = model.encoder.encode_pairs(tiny.pairs(6), "honest")
    for reading in list(Replay(model, prompts).read()):
        expected = tiny.plain_scores(hf_model, prompts[reading.index])
        torch.testing.assert_close(reading.scores, expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def graft():
    return Graft(paired_contrast(tiny.model(), tiny.pairs(2), (1, 2)).axis, (1,))


@pytest.mark.parametrize("family", SEVERAL_STREAMS)
def test_several_residual_streams_are_refused_before_the_weights_load(family, graft, tmp_path):
    hf_model = tiny.module(family, **SEVERAL_STREAMS[family])
    (tiny.save(tmp_path, hf_model) / "model.safetensors").write_bytes(b"")
    message = f"{type(hf_model).__name__} is not supported: it has 4 residual streams"
    with pytest.raises(InputError, match=message):
        refgraft.load(tmp_path)
    with pytest.raises(InputError, match=message):
        wrapped(hf_model)
    with pytest.raises(InputError, match=message), graft.apply(hf_model):
        pass


@pytest.mark.parametrize("family", SEVERAL_STREAMS)
def test_streams_under_an_unknown_setting_are_refused_too(family, graft, monkeypatch):
    monkeypatch.setattr("refgraft.blocks._STREAM_COUNTS", ("no_such_setting",))
    hf_model = tiny.module(family, **SEVERAL_STREAMS[family])
    with pytest.raises(InputError, match=f"{type(hf_model).__name__}.*one residual stream"):
        wrapped(hf_model)
    with pytest.raises(InputError, match="several residual streams"), graft.apply(hf_model):
        hf_model(torch.tensor([[0, 7, 8]]))
    assert not tiny.leftovers(hf_model)


@pytest.mark.parametrize(("source", "reader"), [(0, 1), (3, 5), (6, 7)])
def test_a_block_that_reads_inside_an_earlier_one_stops_resuming(source, reader):
    hf_model = tiny.module(num_hidden_layers=8).bfloat16()
    blocks, passed_on = find_blocks(hf_model), {}
    hf_model.register_forward_pre_hook(lambda *_: passed_on.clear())
    blocks[source].self_attn.register_forward_hook(lambda _m, _i, out: passed_on.update(x=out[0]))
    blocks[reader].self_attn.register_forward_hook(
        lambda _m, _i, out: (out[0] + 0.2 * passed_on.get("x", 0), *out[1:])
    )
    assert not wrapped(hf_model).fast_path.resumes


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_faint_recurrence_in_a_late_block_stops_sharing(dtype):
    class Smoothed(torch.nn.Module):
        def forward(self, hidden):
            return hidden + 0.03 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))

    hf_model = tiny.module().to(dtype)
    block = find_blocks(hf_model)[2]
    block.post_attention_layernorm = torch.nn.Sequential(block.post_attention_layernorm, Smoothed())
    fast_path = wrapped(hf_model).fast_path
    assert fast_path.resumes
    assert not fast_path.shares_prefixes


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_that_counts_slots_stops_sharing(dtype):
    """Llama 4 scales its queries by slot, here from a slot that only a full pack reaches."""
    hf_model = tiny.module("llama4_text", floor_scale=200, attn_scale=1.0)
    assert not wrapped(hf_model.to(dtype)).fast_path.shares_prefixes


def test_a_window_under_an_unknown_setting_stops_sharing(monkeypatch):
    monkeypatch.setattr("refgraft.engine.fast_path._LENGTH_LIMITS", ())
    assert not tiny.model("mistral", sliding_window=100).fast_path.shares_prefixes


def test_a_window_by_slot_stops_sharing_even_if_it_is_wider_than_a_pack():
    assert not tiny.model("gpt_neo", window_size=400).fast_path.shares_prefixes


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_in_16_bits_turns_nothing_off(family, dtype):
    fast_path = wrapped(tiny.module(family).to(dtype)).fast_path
    assert fast_path.resumes
    assert fast_path.shares_prefixes


@pytest.mark.parametrize("switched_later", [False, True])
def test_flash_attention_is_never_given_a_4d_mask(switched_later, monkeypatch):
    masks = []

    def attention(module, query, key, value, mask, **kwargs):
        masks.append(mask)
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", attention)
    hf_model = tiny.module()
    earlier = wrapped(hf_model) if switched_later else None
    hf_model.config._attn_implementation = "flash_attention_2"
    assert_scores_as_plain(earlier or wrapped(hf_model), tiny.module())
    assert masks
    assert all(mask is None or mask.dim() == 2 for mask in masks)


def test_a_model_with_every_weight_offloaded_runs():
    model = wrapped(cpu_offload(tiny.module(), torch.device("cpu")))
    assert model.device.type == "cpu"
    assert model.fast_path.resumes
    assert model.fast_path.shares_prefixes
    assert_scores_as_plain(model, tiny.module())


def test_a_full_pack_that_runs_out_of_memory_is_halved():
    def run_out(_part, inputs):
        if inputs[0].shape[:-1].numel() > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")

    hf_model = tiny.module()
    find_blocks(hf_model)[0].register_forward_pre_hook(run_out)
    model = wrapped(hf_model)
    assert model.fast_path.shares_prefixes
    assert 50 < model.pack_tokens <= 100


def test_only_one_block_of_each_kind_runs_a_full_pack():
    hf_model = tiny.module("gemma3_text", num_hidden_layers=8)
    longest = [0] * 8
    for layer, block in enumerate(find_blocks(hf_model)):

        def note(_part, inputs, layer=layer):
            longest[layer] = max(longest[layer], inputs[0].shape[:-1].numel())

        block.mlp.up_proj.register_forward_pre_hook(note)
    wrapped(hf_model)
    assert min(longest[:2]) > 300 > 30 > max(longest[2:])
