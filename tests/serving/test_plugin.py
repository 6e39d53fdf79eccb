"""The plugin, found by its entry point, in a vLLM that runs in this process."""

import json
import os
from contextlib import contextmanager

import pytest
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from refgraft import InputError, RefgraftError
from refgraft.serving.plugin import ARCHITECTURES
from tests import tiny
from tests.serving.running import SHAPE, SMALL, TOKENS, graft_at, log_probs_in_transformers

pytestmark = pytest.mark.usefixtures("vllm")


@contextmanager
def started(folder, graft, tmp_path, **options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, ModelRegistry
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM would otherwise start a process only to look at the class.
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    graft.save(file := tmp_path / "graft.safetensors")
    config = {"refgraft": {"graft": str(file)}}
    try:
        yield LLM(
            str(folder),
            dtype="float32",
            enforce_eager=True,
            language_model_only=True,
            additional_config=config,
            **SMALL | options,
        )
    finally:
        cleanup_dist_env_and_memory()


def module_of(architecture):
    if architecture == "Gemma3ForConditionalGeneration":
        pytest.importorskip("torchvision", reason="vLLM's Gemma 3 with sight needs torchvision")
        sight = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        sight |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
        text = tiny.config("gemma3_text", **SHAPE).to_dict()
        config = Gemma3Config(text_config=text, vision_config=sight, mm_tokens_per_image=4)
        return Gemma3ForConditionalGeneration(config).eval()
    family = architecture.removesuffix("ForCausalLM").lower()
    family = {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe"}.get(family, family)
    no_cap = {"final_logit_softcapping": None} if family == "gemma2" else {}
    return tiny.module(family, **SHAPE, **no_cap)


def ask(llm, tokens, **options):
    from vllm import SamplingParams

    settings = SamplingParams(max_tokens=1, temperature=0, **options)
    return llm.generate({"prompt_token_ids": tokens}, settings, use_tqdm=False)[0]


QUICK = ("Gemma3ForCausalLM", "LlamaForCausalLM", "Qwen3MoeForCausalLM")


@pytest.mark.parametrize(
    "architecture",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in ARCHITECTURES
    ],
)
def test_log_probabilities_are_those_of_transformers(architecture, tmp_path):
    module, graft = module_of(architecture), graft_at(1, 3)
    expected = log_probs_in_transformers(module, graft)
    assert expected != pytest.approx(log_probs_in_transformers(module), abs=0.1)
    chunked = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "enable_prefix_caching": True}
    with started(tiny.save(tmp_path / "model", module), graft, tmp_path, **chunked) as llm:
        ranked = ask(llm, TOKENS, prompt_logprobs=0).prompt_logprobs[1:]
        again = ask(llm, TOKENS[:-1], logprobs=1, logprob_token_ids=TOKENS[-1:])
    found = [own[token].logprob for own, token in zip(ranked, TOKENS[1:], strict=True)]
    assert found == pytest.approx(expected, abs=2e-3)
    assert again.num_cached_tokens > 0
    assert again.outputs[0].logprobs[0][TOKENS[-1]].logprob == pytest.approx(expected[-1], abs=2e-3)


def test_a_graft_for_another_shape_stops_the_start(llama, tmp_path):
    with pytest.raises(InputError, match="32"), started(llama, graft_at(1, width=32), tmp_path):
        pass


def test_a_hook_that_does_not_fire_stops_the_start(llama, tmp_path, monkeypatch):
    from vllm.model_executor.models.llama import LlamaDecoderLayer

    monkeypatch.setattr(LlamaDecoderLayer, "__call__", LlamaDecoderLayer.forward)
    refusal = pytest.raises(RefgraftError, match="does not act at block 2")
    with refusal, started(llama, graft_at(2), tmp_path):
        pass


def test_the_proof_needs_no_hook_on_the_model(llama, tmp_path, monkeypatch):
    """As when a CUDA graph is replayed."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    monkeypatch.setattr(LlamaForCausalLM, "__call__", LlamaForCausalLM.forward)
    with started(llama, graft_at(2), tmp_path) as llm:
        assert ask(llm, TOKENS).outputs


def test_another_architecture_is_refused_by_name(tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.module("granite", **SHAPE))
    refusal = pytest.raises(InputError, match="GraniteForCausalLM cannot be grafted")
    with refusal, started(folder, graft_at(2), tmp_path):
        pass
