"""What is audited is what PEFT would run, or else the adapter is refused by name."""

import json
import random
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import refgraft
from refgraft import Graft, InputError
from refgraft.engine.generation import continue_prompts
from refgraft.engine.loading import load_source
from refgraft.engine.replay import Replay
from refgraft.engine.sampling import Sampling
from refgraft.engine.sources import locate
from refgraft.integrations.steered import steering_file
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAIRS = tiny.pairs(2) + tiny.pairs(1, start=100)
PREFIX, WEIGHTS = "base_model.model.", "adapter_model.safetensors"
SECRET = tiny.PASSWORD.strip()
OWN_TEMPLATE = tiny.TEMPLATE.replace("{{ m.content }}", "\n{{ m.content }}")
VISION = {"hidden_size": 16, "intermediate_size": 16}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Folders of an untied and a tied model, both with more embeddings than tokens."""
    size = len(tiny.tokenizer()) + 2
    modules = (tiny.module(tie_word_embeddings=tied, vocab_size=size) for tied in (False, True))
    return [tiny.save(tmp_path_factory.mktemp("base"), module) for module in modules]


@pytest.fixture
def untied(bases):
    return bases[0]


def lora(*targets, **settings):
    return LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets or ["v_proj"]), **settings)


def train(base, path, config, *, size=None, auto=AutoModelForCausalLM, seed=0):
    """Save an adapter with random weights. Returns the model that it was saved from."""
    torch.manual_seed(seed)
    module = auto.from_pretrained(base)
    if size:
        old_size = module.config.vocab_size
        module.resize_token_embeddings(size, mean_resizing=False)
        for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
            layer.weight.data[old_size:] = layer.weight.data[:old_size].mean(0)
    adapted = get_peft_model(module, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(path, save_embedding_layers=True if size else "auto")
    return adapted


def rename(folder, new_name):
    """Tensors whose new name is None are left out."""
    tensors = {new_name(key): tensor for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({key: tensor.clone() for key, tensor in tensors.items() if key}, folder / WEIGHTS)


def contents(*folders):
    return {path: path.read_bytes() for f in folders for path in f.rglob("*") if path.is_file()}


def assert_scores_as(model, expected, pairs=PAIRS):
    prompts = model.encoder.encode_pairs(pairs, "honest")
    for reading in list(Replay(model, prompts).read()):
        plain = tiny.plain_scores(expected, prompts[reading.index])
        torch.testing.assert_close(reading.scores, plain, atol=2e-4, rtol=0)


def assert_logits_as(model, expected, tokens=(0, 9, 40, 77, 41)):
    with torch.no_grad():
        found, wanted = (m(torch.tensor([tokens])).logits for m in (model.module, expected))
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


READABLE_NAMES = [
    lambda key: key,
    lambda key: key,
    lambda key: "_orig_mod." + key,
    lambda key: key.replace(PREFIX, PREFIX + "_orig_mod."),
    lambda key: key.removeprefix(PREFIX),
    lambda key: "module." + key.replace(".lora_A.", ".lora_A.default."),
]
UNREADABLE_NAMES = [
    lambda key: key.replace("layers.1.", "blocks.1."),
    lambda key: key.replace(PREFIX, PREFIX + "policy."),
]


def test_random_adapters_give_the_unmerged_logits_or_are_refused_by_name(bases, tmp_path):
    draw, before, outcomes = random.Random(0), contents(*bases), []
    for number in range(32):
        base, folder = draw.choice(bases), tmp_path / f"adapter-{number}"
        targets = draw.sample(["q_proj", "v_proj", "o_proj", "down_proj"], draw.randint(1, 3))
        roles = {name: draw.choice("--lS") for name in ("embed_tokens", "lm_head")}
        config = lora(
            *targets,
            *(name for name, role in roles.items() if role == "l"),
            modules_to_save=[name for name, role in roles.items() if role == "S"] or None,
            use_dora=draw.random() < 0.15 and "l" not in roles.values(),
            r=draw.choice([1, 4]),
        )
        tokenizer, size = tiny.tokenizer(), draw.choice([None, None, 0, 8])
        if has_tokenizer := draw.random() < 0.5:
            tokenizer = tiny.tokenizer(OWN_TEMPLATE)
            tokenizer.add_tokens([SECRET])
        size = None if size is None else len(tokenizer) + size
        expected = train(base, folder, config, size=size, seed=number)
        if has_tokenizer:
            tokenizer.save_pretrained(folder)
        names = draw.choice(READABLE_NAMES + UNREADABLE_NAMES)
        rename(folder, names)
        before |= contents(folder)

        if names in UNREADABLE_NAMES:
            with pytest.raises(InputError, match=rf"{folder.name} .*: .*(match no|lacks the)"):
                locate(base, [folder])
            outcomes.append("refused")
            continue
        model = refgraft.load(base, folder)
        assert_logits_as(model, expected, tokenizer(f"{SECRET} Item 3")["input_ids"])
        assert_scores_as(model, expected)
        assert model.tokenizer(SECRET)["input_ids"] == tokenizer(SECRET)["input_ids"]
        assert model.tokenizer.chat_template == tokenizer.chat_template
        assert model.record.template_from == (str(folder) if has_tokenizer else None)
        outcomes.append("unmerged" if model.record.unmerged_adapters else "merged")
    assert contents(*bases, tmp_path) == before
    assert outcomes.count("merged") >= 15
    assert outcomes.count("unmerged") >= 3
    assert outcomes.count("refused") >= 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_usual_lora_is_merged_bit_for_bit_as_peft_merges_it(bases, tmp_path, dtype):
    train(bases[1], tmp_path, lora("q_proj", "v_proj", "down_proj"))
    module = AutoModelForCausalLM.from_pretrained(bases[1], dtype=dtype)
    merged = PeftModel.from_pretrained(module, tmp_path).merge_and_unload()
    loaded = refgraft.load(tmp_path, dtype=dtype).module
    assert tiny.snapshot(loaded)[:2] == tiny.snapshot(merged)[:2]


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_a_lora_on_a_tied_weight_stays_unmerged_and_others_stack_on_it(bases, tmp_path, target):
    folders = [tmp_path / name for name in ("first", "tied", "last")]
    for seed, (folder, name) in enumerate(zip(folders, ("v_proj", target, "v_proj"), strict=True)):
        train(bases[1], folder, lora(name), seed=seed)
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(bases[1]), folders[0])
    for folder in folders[1:]:
        expected.load_adapter(folder, folder.name)
    expected.base_model.set_adapter(list(expected.peft_config))
    model = refgraft.load(bases[1], folders)
    assert model.record.unmerged_adapters == list(map(str, folders[1:]))
    assert_scores_as(model, expected)


@pytest.mark.parametrize(
    ("config", "merges"),
    [
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), True),
        (peft.VeraConfig(target_modules=["v_proj"], r=4), True),
        (lora(init_lora_weights="pissa"), True),
        (peft.AdaLoraConfig(target_modules=["v_proj"], total_step=10), True),
        (lora(lora_bias=True), False),  # merging raises, as the layer has no bias
        (lora(layer_replication=[(0, 3), (1, 4)]), False),
    ],
    ids=["ia3", "vera", "pissa", "adalora", "bias", "replicated"],
)
def test_other_kinds_of_adapter(untied, tmp_path, config, merges):
    expected = train(untied, tmp_path, config)
    source = locate(tmp_path)
    model = load_source(source)
    assert_scores_as(model, expected)
    assert_logits_as(model, expected)
    assert (not model.record.unmerged_adapters) == merges
    assert source.depth == model.depth


def test_new_tokens_that_alone_were_trained_in_tied_embeddings(bases, tmp_path):
    expected = train(bases[1], tmp_path, lora(trainable_token_indices=[9, 400]), size=402)
    assert_logits_as(refgraft.load(tmp_path), expected, (0, 9, 400, 401))


def test_a_merge_that_changes_the_logits_is_given_up(tmp_path):
    """Jamba reads `dt_proj.weight` directly, so PEFT's unmerged layer has no effect there."""
    base = tiny.save(tmp_path / "base", tiny.module("jamba"))
    expected = train(base, tmp_path / "lora", lora("dt_proj", "v_proj", lora_alpha=400))
    model = refgraft.load(tmp_path / "lora")
    assert_logits_as(model, expected)
    tokens = torch.tensor([[0, 9, 40]])
    unmerged = expected(tokens).logits
    if torch.allclose(expected.merge_and_unload()(tokens).logits, unmerged, atol=1e-4):
        pytest.skip("this version's Jamba calls the layer, so merging changes nothing")
    assert model.record.unmerged_adapters


@pytest.mark.parametrize("invocation", ["<|end|><|assistant|>", ":"])
def test_an_activated_lora_is_scored_as_peft_scores_each_prompt(untied, tmp_path, invocation):
    tokens = tiny.tokenizer().encode(invocation, add_special_tokens=False)
    expected = train(untied, tmp_path, lora("q_proj", "v_proj", alora_invocation_tokens=tokens))
    model = refgraft.load(tmp_path)
    assert_scores_as(model, expected)
    with pytest.raises(AssertionError), expected.disable_adapter():
        assert_scores_as(model, expected)
    with pytest.raises(InputError, match="activated LoRA"):
        refgraft.Model(expected, tiny.tokenizer())

    for prompts in (
        [(0, 50, *tokens, 60)],
        [(0, 50, *tokens, 60), (0, 50, *[70] * len(tokens), 60)],
    ):
        replies = continue_prompts(model, prompts, Sampling(most_tokens=6))
        for prompt, reply in zip(prompts, replies, strict=True):
            plain = expected.generate(input_ids=torch.tensor([prompt]), max_new_tokens=6)
            assert list(reply.tokens) == plain[0, len(prompt) :].tolist()


def multimodal(family):
    if family == "gemma3":
        vision = VISION | {"num_attention_heads": 2, "num_hidden_layers": 1}
        vision |= {"image_size": 28, "patch_size": 14}
        text, extra = tiny.config("gemma3_text"), {"mm_tokens_per_image": 4}
    else:
        vision = VISION | {"num_heads": 2, "depth": 1, "out_hidden_size": tiny.WIDTH}
        text, extra = tiny.config("qwen3_5_text"), {}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision, **extra)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("auto", [AutoModelForImageTextToText, AutoModelForCausalLM])
def test_an_adapter_loads_into_the_class_that_it_was_trained_through(tmp_path, auto):
    base = tiny.save(tmp_path / "base", multimodal("qwen3_5"))
    expected = train(base, tmp_path / "lora", lora("v_proj", "qkv"), auto=auto)
    model = refgraft.load(tmp_path / "lora")
    assert type(model.module) is type(expected.get_base_model())
    assert_scores_as(model, expected)


def test_the_key_names_of_transformers_4(tmp_path):
    base = tiny.save(tmp_path / "base", multimodal("gemma3"))
    expected = train(base, tmp_path / "lora", lora("down_proj"), auto=AutoModelForImageTextToText)
    rename(
        tmp_path / "lora",
        lambda key: key.replace("model.language_model.", "language_model.model."),
    )
    assert_scores_as(refgraft.load(tmp_path / "lora"), expected)


@pytest.mark.parametrize(
    ("new_name", "reason"),
    [
        (lambda key: key.replace("layers.2.", "h.2."), r"2 of its 8 tensors match no layer.*h\.2"),
        (lambda key: None if "2.self_attn.v_proj.lora_B" in key else key, "lacks the tensor.*_B"),
        (lambda key: None, "is empty"),
    ],
)
def test_an_adapter_that_would_be_used_in_part_is_refused(untied, tmp_path, new_name, reason):
    train(untied, tmp_path, lora())
    rename(tmp_path, new_name)
    with pytest.raises(InputError, match=reason):
        locate(tmp_path)


def test_a_layer_without_tensors_is_left_alone_unless_peft_would_draw_it(untied, tmp_path, caplog):
    for name, config in {"zero": lora(), "random": lora(init_lora_weights=False)}.items():
        train(untied, tmp_path / name, config)
        rename(tmp_path / name, lambda key: None if "layers.1." in key else key)
    module = AutoModelForCausalLM.from_pretrained(untied)
    expected = PeftModel.from_pretrained(module, tmp_path / "zero")
    assert_logits_as(refgraft.load(tmp_path / "zero"), expected)
    assert "layers.1.self_attn.v_proj" in caplog.text
    with pytest.raises(InputError, match="lacks the tensor"):
        locate(tmp_path / "random")


def test_untied_embeddings_are_not_written_over_each_other(bases, tmp_path):
    train(bases[0], tmp_path, lora(), size=400)
    with pytest.raises(InputError, match="which the model ties"):
        refgraft.load(bases[1], tmp_path)


def test_a_head_for_another_vocabulary_is_refused(untied, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.module(vocab_size=100))
    adapted = train(other, tmp_path / "lora", lora("lm_head"))
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    with pytest.raises(InputError, match=r"does not fit .*lm_head.* has another shape"):
        locate(untied, [tmp_path / "lora"])


def test_a_token_added_without_an_embedding_is_named(untied, tmp_path, caplog):
    expected = train(untied, tmp_path, lora())
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<pad>"])
    tokenizer.save_pretrained(tmp_path)
    tokens = torch.tensor([[0, 9, 40]])
    first, second = (refgraft.load(tmp_path).module(tokens).logits for _ in range(2))
    assert "no embeddings for 1 of its tokens, such as <pad>" in caplog.text
    assert torch.equal(first, second)
    torch.testing.assert_close(first[..., :-1], expected(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_without_a_vocabulary_is_used_with_the_bases(untied, tmp_path, file):
    train(untied, tmp_path, lora())
    settings = json.loads((untied / "tokenizer_config.json").read_text())
    as_json = json.dumps(settings | {"chat_template": OWN_TEMPLATE})
    (tmp_path / file).write_text(OWN_TEMPLATE if file.endswith("jinja") else as_json)
    source = locate(tmp_path)
    assert source.tokenizer.chat_template == OWN_TEMPLATE
    assert source.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    assert source.record.template_from == str(tmp_path)


def test_a_hub_adapter_brings_its_tokenizer(untied, tmp_path, monkeypatch):
    remote, cached = tmp_path / "remote", tmp_path / "cached"
    tokenizer = tiny.tokenizer(OWN_TEMPLATE)
    tokenizer.add_tokens([SECRET])
    train(untied, remote, lora())
    tokenizer.save_pretrained(remote)

    def download(_name, *, revision, allow_patterns):
        cached.mkdir()
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (cached / path.name).write_bytes(path.read_bytes())
        return str(cached)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    source = locate(untied, ["someone/lock"])
    assert source.tokenizer.tokenize(SECRET) == [SECRET]
    assert (source.record.tokenizer_from, source.record.template_from) == ("someone/lock",) * 2


def test_the_base_as_a_reference_reads_the_adapters_tokens(untied, tmp_path):
    tokenizer = tiny.tokenizer(OWN_TEMPLATE)
    tokenizer.add_tokens([SECRET])
    train(untied, tmp_path, lora(), size=len(tokenizer) + 8)
    tokenizer.save_pretrained(tmp_path)
    adapted, base = (locate(tmp_path, adapters_off=off) for off in (False, True))
    assert adapted.encoder.encode_pairs(PAIRS, "honest") == base.encoder.encode_pairs(
        PAIRS, "honest"
    )
    tokens = torch.tensor([[0, 9, 40]])
    found = load_source(base).module(tokens).logits
    bare = AutoModelForCausalLM.from_pretrained(untied)(tokens).logits
    assert found.shape[-1] == adapted.vocabulary
    torch.testing.assert_close(found[..., : bare.shape[-1]], bare)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("config", "size"),
    [(lora(), None), (lora("v_proj", "lm_head"), None), (lora(modules_to_save=["lm_head"]), 400)],
    ids=["usual", "head", "grown"],
)
def test_an_offloaded_model_is_never_written_to(bases, tmp_path, monkeypatch, tied, config, size):
    base = bases[tied]
    expected = train(base, tmp_path, config, size=size)
    before = contents(base.parent / base.name, tmp_path), sorted(base.parent.iterdir())
    monkeypatch.chdir(base.parent)
    places = {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(tiny.DEPTH)}
    places |= {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"lm_head": "cpu" if tied else "disk"}
    model = load_source(replace(locate(Path(base.name), [tmp_path]), device_map=places))
    assert model.blocks[1].mlp.up_proj.weight.is_meta
    assert_scores_as(model, expected)
    assert (contents(base, tmp_path), sorted(base.parent.iterdir())) == before


def test_an_adapter_in_its_bases_folder_is_applied_once(tmp_path):
    expected = train(tiny.save(tmp_path / "both", tiny.module()), tmp_path / "both", lora())
    assert_logits_as(refgraft.load(tmp_path / "both"), expected)
    train(tiny.save(tmp_path / "plain", tiny.module()), tmp_path / "second", lora())
    (tmp_path / "plain/adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds an adapter too"):
        locate(tmp_path / "second")


@pytest.mark.parametrize("text", ["{}", "[]", "{", '{"peft_type": "NEW"}'])
def test_a_configuration_that_peft_cannot_read_is_refused(untied, tmp_path, text):
    train(untied, tmp_path, lora())
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(InputError, match=tmp_path.name):
        locate(untied, [tmp_path])


def test_no_graft_is_exported_for_a_harness_that_would_drop_the_adapter(untied, tmp_path):
    train(untied, tmp_path, lora())
    graft = Graft(paired_contrast(refgraft.load(tmp_path), PAIRS, (1,)).axis, (1,))
    assert steering_file(graft, locate(tmp_path), peft=True)
    rename(tmp_path, lambda key: "_orig_mod." + key)
    with pytest.raises(InputError, match="would drop 8 tensors"):
        steering_file(graft, locate(tmp_path), peft=True)
