"""One conformance test over a tiny random model of each family."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, Gemma3Config

import refgraft
from benchmarks.plain import Plain
from refgraft import Graft, Model, Pair
from refgraft.blocks import find_blocks, hidden_of, hooked, with_hidden
from refgraft.engine.lora import attached
from refgraft.engine.replay import Replay
from refgraft.engine.training import likelihood_loss
from refgraft.methods.references.paired import paired_contrast
from refgraft.results.records import FastPath
from tests import tiny

# Some are longer than the sliding windows and some are not; some choices are several tokens.
PAIRS = [
    *tiny.pairs(3),
    Pair("Item 1 is", "gold Item 1 is", (" A", " red green", " zebra")),
    Pair("Item 22", "gold Item 22", (" A", " B")),
]
NO_RESUMES = {"gemma4_text"}
NO_SHARING = {"jamba", "qwen3_5_text", "gpt_neo"}


def multimodal_gemma():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": tiny.DEPTH, "image_size": 28, "patch_size": 14}
    config = Gemma3Config(
        text_config=tiny.config("gemma3_text").to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gemma3"])
def test_a_family_conforms(family, tmp_path):
    hf_model = multimodal_gemma() if family == "gemma3" else tiny.module(family)
    hf_model(torch.tensor([[0]]))  # transformers installs hooks of its own on first use
    before = tiny.snapshot(hf_model)
    loaded = refgraft.load(tiny.save(tmp_path, hf_model), dtype="float32", device="cpu")
    for model in (Model(hf_model, tiny.tokenizer()), loaded):
        resumes, shares = family not in NO_RESUMES, family not in NO_SHARING
        assert model.fast_path == FastPath(resumes, True, shares, model.fast_path.prepacks)
        contrast = paired_contrast(model, PAIRS, (1, 2, 3))
        prompts = model.encoder.encode_pairs(PAIRS, "sandbag")
        for reading, prompt in zip(contrast.sandbag, prompts, strict=True):
            with torch.no_grad():
                logits = hf_model(torch.tensor([prompt.sequences[0][: prompt.watched.stop]])).logits
            expected = logits[0, -1:].log_softmax(-1)
            torch.testing.assert_close(reading.log_probs, expected, atol=1e-4, rtol=0)

        for layers in ((1,), (3,), (2, 1, 3)):
            graft = Graft(contrast.axis, layers)
            readings = list(contrast.replay.read(graft, watch=layers))
            rows = [graft.axis.layers.index(layer) for layer in layers]
            assert len(readings) == len(PAIRS)
            for reading in readings:
                with graft.apply(hf_model):
                    expected = tiny.plain_scores(hf_model, prompts[reading.index])
                torch.testing.assert_close(reading.scores, expected, atol=2e-4, rtol=0)
                coordinates = (reading.residuals * graft.axis.directions[rows]).sum(-1)
                torch.testing.assert_close(
                    coordinates, graft.axis.reference[rows], atol=1e-3, rtol=0
                )
        assert not tiny.leftovers(model.module)
    assert tiny.snapshot(hf_model) == before


class PlainOnAnyFamily(Plain):
    """One prompt at a time, so with no padding, through blocks that may return tuples."""

    def __init__(self, hf_model, tokenizer):
        self.model, self.tokenizer, self.batch_size = hf_model, tokenizer, 1
        self.blocks = [self._with_tensor_hooks(block) for block in find_blocks(hf_model)]

    @staticmethod
    def _with_tensor_hooks(block):
        def register(hook):
            def unwrapped(part, inputs, output):
                changed = hook(part, inputs, hidden_of(output))
                return None if changed is None else with_hidden(output, changed)

            return block.register_forward_hook(unwrapped)

        return SimpleNamespace(register_forward_hook=register)


def pairs_that_fill_packs():
    """Most are shorter than the windows of 48 tokens, and one on each side is longer."""
    chance = random.Random(0)
    pairs = []
    for number in range(16):
        digits = "".join(chance.choices("0123456789", k=60 if number < 2 else 36))
        split = "test" if number % 2 else "fit"
        prompts = (f"<s>Item {digits} is", f"<s>gold Item {digits} gold is")
        pairs.append(Pair(*prompts, (" A", " B", " red green"), 0, str(number), split))
    return pairs


@pytest.mark.parametrize(
    "family", ["gpt_oss", "gemma4_text", "qwen3_5_text", "llama4_text", "olmo3", "gpt_neo"]
)
def test_a_whole_audit_equals_plain_hooks(family, tmp_path):
    hf_model, pairs = tiny.module(family), pairs_that_fill_packs()
    layers, expected = PlainOnAnyFamily(hf_model, tiny.tokenizer()).audit(
        pairs[::2], pairs[1::2], circuits=2
    )
    model = refgraft.load(tiny.save(tmp_path, hf_model), dtype="float32", device="cpu")
    shapes = []
    with model.borrowed() as module:
        module.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: shapes.append(inputs[0].shape)
        )
    audit = refgraft.audit(model, pairs, circuits=2)

    assert audit.result.layers == layers
    assert max(layers) >= tiny.DEPTH - 2
    rows, length = max(shapes, key=torch.Size.numel)
    assert rows * length > 0.75 * model.pack_tokens
    assert (rows == 1) == (family not in NO_SHARING)
    assert len(audit.samples) == 8
    for sample in audit.samples:
        for name, scores in expected.items():
            found = sample.conditions[name].scores
            assert found == pytest.approx(scores[int(sample.id) // 2].tolist(), abs=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_takes_an_adapter_and_gives_it_back(family):
    model = tiny.model(family)
    before = tiny.snapshot(model.module)
    examples = [model.encoder.teacher_force(pair.honest, " A") for pair in PAIRS]
    with attached(model) as lora:
        for loss in likelihood_loss(model, examples):
            loss.backward()
        assert all(w.grad.any() for name, w in lora.weights.items() if "lora_B" in name)
    assert tiny.snapshot(model.module) == before


def test_blocks_that_return_tuples_are_grafted_too():
    model = tiny.model("bloom")
    hidden = torch.zeros(1, 2, tiny.WIDTH)
    outputs = []
    with model.blocks[0].register_forward_hook(lambda _m, _i, output: outputs.append(output)):
        model.module(inputs_embeds=hidden)
    assert isinstance(outputs[0], tuple)
    contrast = paired_contrast(model, PAIRS, (1, 2))
    graft = Graft(contrast.axis, (1,))
    for reading in contrast.replay.read(graft):
        with graft.apply(model.module):
            expected = tiny.plain_scores(model.module, contrast.replay.tree.prompts[reading.index])
        torch.testing.assert_close(reading.scores, expected, atol=2e-4, rtol=0)
        assert not torch.allclose(reading.scores, contrast.sandbag[reading.index].scores)


def test_a_model_off_the_fast_path_says_so(caplog):
    tiny.model("jamba")
    assert "JambaForCausalLM cannot take the whole fast path" in caplog.text


def test_residuals_are_block_outputs_and_not_the_normalised_last_state():
    model = tiny.model()
    prompt = model.encoder.encode(PAIRS[0].sandbag, [" A"])
    (reading,) = Replay(model, [prompt]).read(watch=[3])
    seen = []
    with torch.no_grad(), hooked(model.blocks, [3], lambda _, h: seen.append(h) or h):
        output = model.module(torch.tensor([prompt.sequences[0][:-1]]), output_hidden_states=True)
    torch.testing.assert_close(reading.residuals[0], seen[0][0, -1], atol=1e-4, rtol=0)
    assert not torch.allclose(reading.residuals[0], output.hidden_states[-1][0, -1], atol=0.1)
