from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import dispatch_model
from huggingface_hub import errors
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BertConfig, BitsAndBytesConfig, T5Config

import refgraft
from refgraft import Graft, InputError, Model
from refgraft.engine.files import explained
from refgraft.engine.private import can_prepack
from refgraft.engine.replay import Replay
from refgraft.engine.sources import locate
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

PAIRS = tiny.pairs(4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tiny.module())


def adapter(base, path, seed):
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(path)
    return path


def assert_scores_as(model, hf_model, tolerance=1e-4):
    prompts = model.encoder.encode_pairs(PAIRS, "honest")
    for reading in list(Replay(model, prompts).read()):
        expected = tiny.plain_scores(hf_model, prompts[reading.index])
        torch.testing.assert_close(reading.scores, expected, atol=tolerance, rtol=0)


def assert_grafts_as_plain_hooks_do(model, tolerance=2e-4):
    contrast = paired_contrast(model, PAIRS, (1, 2, 3))
    graft = Graft(contrast.axis, (1, 3))
    for reading in list(contrast.replay.read(graft)):
        with graft.apply(model.module):
            expected = tiny.plain_scores(model.module, contrast.replay.tree.prompts[reading.index])
        torch.testing.assert_close(reading.scores, expected, atol=tolerance, rtol=0)


def test_adapters_stack_and_one_alone_finds_its_base(folder, tmp_path):
    first, second = (adapter(folder, tmp_path / str(seed), seed) for seed in (1, 2))
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), first)
    assert_scores_as(refgraft.load(first, dtype="float32"), expected)
    expected = PeftModel.from_pretrained(expected.merge_and_unload(), second)
    stacked = refgraft.load(folder, [first, second], dtype="float32")
    assert_scores_as(stacked, expected)
    assert len({record.sha256 for record in stacked.record.adapters}) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_weights_score_the_same_and_come_back_bit_for_bit(dtype):
    if not can_prepack(dtype):
        pytest.skip(f"oneDNN cannot prepack {dtype} on this processor")
    model, plain = Model(tiny.module().to(dtype), tiny.tokenizer()), tiny.module().to(dtype)
    weight = model.blocks[0].mlp.up_proj.weight
    model.fast_path = replace(model.fast_path, prepacks=True)
    assert_scores_as(model, plain, tolerance=1e-4 if dtype.itemsize == 4 else 0.1)
    assert weight.numel() == 0
    assert tiny.snapshot(model.module) == tiny.snapshot(plain)


def test_a_model_in_memory_is_handed_back_unchanged(folder, tmp_path):
    hf_model = AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.5)
    own = PeftModel.from_pretrained(hf_model, adapter(folder, tmp_path, 1)).train()
    before = tiny.snapshot(own)
    model = Model(own, tiny.tokenizer())
    first, second = (refgraft.audit(model, tiny.pairs(12), fit=4).samples for _ in range(2))
    assert first == second
    assert tiny.snapshot(own) == before


def test_dropout_is_off_even_where_only_a_part_is_in_training_mode():
    own = tiny.module(attention_dropout=0.5)
    own.model.layers[1].train()
    assert_scores_as(Model(own, tiny.tokenizer()), tiny.module())
    assert own.model.layers[1].self_attn.training


def test_a_model_spread_by_accelerate(tmp_path):
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    places |= {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(tiny.DEPTH)}
    spread = dispatch_model(tiny.module(), places | {"lm_head": "cpu"}, offload_dir=tmp_path)
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta
    model = Model(spread, tiny.tokenizer())
    assert model.fast_path.resumes
    assert_scores_as(model, tiny.module())
    assert_grafts_as_plain_hooks_do(model)


def test_four_bit_weights_with_an_adapter(folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantising = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantising, device_map="cpu"
    )
    saved, lora = tiny.save(tmp_path / "nf4", quantised), adapter(folder, tmp_path / "lora", 1)
    model = refgraft.load(saved, lora, dtype="float32", device="cpu")
    assert model.module.is_quantized
    assert_scores_as(model, PeftModel.from_pretrained(quantised, lora), tolerance=0.05)
    assert_grafts_as_plain_hooks_do(model, tolerance=0.05)


@pytest.mark.parametrize(
    "changes", [{"hidden_size": 32}, {"num_hidden_layers": 2}, {"num_hidden_layers": 6}]
)
def test_an_adapter_made_for_another_model_is_refused(folder, tmp_path, changes):
    other = tiny.save(tmp_path / "other", tiny.module(**changes))
    with pytest.raises(InputError, match=r"was made for .*other, and does not fit"):
        locate(folder, [adapter(other, tmp_path / "lora", 1)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (T5Config(architectures=["T5ForConditionalGeneration"]), "T5For.* is an encoder-decoder"),
        (BertConfig(architectures=["BertForMaskedLM"]), "BertFor.* is not a causal"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        locate(tmp_path)


def test_something_that_is_no_model_is_refused_by_name():
    with pytest.raises(InputError, match="Linear is not a transformers language model"):
        Model(torch.nn.Linear(1, 1), tiny.tokenizer())


def test_pickled_weights_are_never_read(tmp_path):
    tiny.save(tmp_path, tiny.module())
    (tmp_path / "model.safetensors").unlink()
    torch.save(tiny.module().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never read"):
        refgraft.load(tmp_path)


def test_weights_that_are_missing_from_the_files_are_not_made_up(tmp_path):
    tiny.save(tmp_path, tiny.module())
    tiny.config(num_hidden_layers=5).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lack .*layers\.4"):
        refgraft.load(tmp_path)


def test_every_tensor_of_a_checkpoint_is_used(tmp_path):
    weights = tiny.save(tmp_path, tiny.module()) / "model.safetensors"
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    save_file(load_file(weights) | scale, weights)
    with pytest.raises(InputError, match=r"would go unused, as .*weight_scale"):
        refgraft.load(tmp_path)
    tiny.config(quantization_config={"quant_method": "novel"}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="novel"):
        refgraft.load(tmp_path)


def test_a_models_own_code_runs_only_on_request(tmp_path):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="add --trust-remote-code"):
        locate(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_hub_failures_give_the_cause_and_the_fix():
    response = SimpleNamespace(headers={}, request=None)  # the hub's HTTP library varies by release
    causes = {
        "Accept its licence": errors.GatedRepoError("403", response=response),
        "no such revision": errors.RevisionNotFoundError("404", response=response),
        "If it is private": errors.RepositoryNotFoundError("404", response=response),
        "the connection": errors.LocalEntryNotFoundError("offline"),
    }
    for advice, cause in causes.items():
        with pytest.raises(InputError, match=advice), explained("the model"):
            raise OSError("as transformers wraps it") from cause


@pytest.mark.parametrize("tied", [False, True])
def test_the_size_of_the_weights_is_known_before_they_load(tmp_path, tied):
    module = tiny.module(tie_word_embeddings=tied)
    source = locate(tiny.save(tmp_path, module), dtype="bfloat16")
    assert source.weight_bytes == 2 * module.num_parameters()
    assert source.vocabulary == len(tiny.tokenizer())
    module.config.quantization_config = BitsAndBytesConfig(load_in_4bit=True).to_dict()
    module.config.save_pretrained(tmp_path)
    matrices = sum(w.numel() for w in module.model.layers.parameters() if w.ndim == 2)
    assert locate(tmp_path, dtype="bfloat16").weight_bytes == source.weight_bytes - 1.5 * matrices


def test_transformers_bar_is_hidden_only_while_refgraft_loads(tmp_path, capsys):
    tiny.save(tmp_path, tiny.module())
    capsys.readouterr()
    refgraft.load(tmp_path)
    assert "%|" not in capsys.readouterr().err
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "%|" in capsys.readouterr().err
