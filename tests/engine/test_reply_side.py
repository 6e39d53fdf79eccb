"""A reply-side graft gives one answer on every path, and a cache of prompts changes none."""

from dataclasses import replace

import pytest
import torch

from refgraft import Graft, InputError, Pair
from refgraft.axis import Axis
from refgraft.blocks import REPLY_SIDE, find_blocks, hooked
from refgraft.engine.caching import prompt_cache
from refgraft.engine.generation import continue_prompts
from refgraft.engine.replay import Replay
from refgraft.engine.sampling import Sampling
from refgraft.graft import circuits_of
from tests import tiny

TARGETS = 0.5 * torch.randn(2, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
GRAFT = Graft(Axis.between(TARGETS, 0 * TARGETS, (1, 2), "tiny", tiny.DEPTH), (1, 2), True)
WORDS = (" red", " a green one", " a gold leaf")
PAIRS = [
    *(Pair(f"Item {n} is red. So:", None, WORDS) for n in (1, 22, 333)),
    Pair("Item 1 is red. So: it is what it is, and so:", None, WORDS),  # the first is its question
    Pair("A", None, (" A", " B")),
    Pair("Item 4 is", None, (" red", " a gold leaf"), scored_ending=" now."),
]


def plain_scores(module, edit, prompt):
    """Each sequence runs alone, with hooks that slice its positions."""
    scores = []
    for number, tokens in enumerate(prompt.sequences):
        start = prompt.start_of(number)
        first = max(0, start - REPLY_SIDE) if edit.is_reply_side else 0

        def change(layer, hidden, first=first):
            return torch.cat([hidden[:, :first], edit(layer, hidden[:, first:])], 1)

        with hooked(find_blocks(module), edit.layers, change):
            log_probs = module(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
        scores.append(sum(log_probs[at - 1, tokens[at]] for at in range(start, len(tokens))))
    return torch.stack(scores)


def tokens_run(model, work):
    counts, embeddings = [], model.module.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel())):
        return work(), sum(counts)


def scores_of(replay, edit):
    return [reading.scores for reading in sorted(replay.read(edit), key=lambda r: r.index)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_from_the_cache_are_those_of_whole_passes(family):
    model = tiny.model(family)
    prompts = model.encoder.encode_pairs(PAIRS, "sandbag")
    with prompt_cache(model, 1, with_keys=True) as cache, torch.no_grad():
        replay = Replay(model, prompts, cache=cache)
        for edit in (GRAFT, GRAFT, replace(GRAFT, is_reply_side=False)):  # the first one fills it
            expected = [plain_scores(model.module, edit, prompt) for prompt in prompts]
            torch.testing.assert_close(scores_of(replay, edit), expected, atol=2e-3, rtol=0)
    if family in ("llama", "qwen3", "granite", "mixtral", "gpt2", "gpt_oss"):
        assert cache.keeps_keys


def test_only_reply_sides_run_again():
    model = tiny.model()
    prompts = model.encoder.encode_pairs(tiny.pairs(6), "sandbag")
    with prompt_cache(model, 1, with_keys=True) as cache:
        plain, _ = tokens_run(model, lambda: scores_of(Replay(model, prompts, cache=cache), None))
        for edit in (GRAFT, None):
            again = Replay(model, prompts[1:], cache=cache)
            scores, count = tokens_run(model, lambda: scores_of(again, edit))  # noqa: B023
            assert count == 5 * REPLY_SIDE
    torch.testing.assert_close(scores, plain[1:], atol=1e-4, rtol=0)


class Shift:
    layers = (1, 2)

    def __init__(self, is_reply_side):
        self.is_reply_side, self.vector = is_reply_side, torch.ones(tiny.WIDTH, requires_grad=True)

    def __call__(self, _layer, hidden):
        return hidden + self.vector


@pytest.mark.parametrize("is_reply_side", [True, False])
@pytest.mark.parametrize("room", ["ample", "none", "full disk", "checkpointed"])
def test_gradients_are_those_of_whole_passes(room, is_reply_side, monkeypatch):
    model, ours, plain = tiny.model(), Shift(is_reply_side), Shift(is_reply_side)
    prompts = model.encoder.encode_pairs(PAIRS, "sandbag")
    sum(plain_scores(model.module, plain, prompt).sum() for prompt in prompts).backward()
    if room == "none":
        monkeypatch.setattr("refgraft.engine.prompt_cache._DISK_SHARE", 0)
    with prompt_cache(model, 1, with_keys=True) as cache:
        if room == "full disk":
            cache._file.close()
            cache._file = open("/dev/full", "wb", buffering=0)  # noqa: PTH123, SIM115
        model.pack_tokens = 1 if room == "checkpointed" else model.pack_tokens
        replay = Replay(model, prompts, cache=cache)
        for _ in range(2):
            ours.vector.grad = None
            for readings in replay.differentiable(ours):
                sum(reading.scores.sum() for reading in readings).backward()
            torch.testing.assert_close(ours.vector.grad, plain.vector.grad, atol=2e-3, rtol=1e-3)


def greedy(module, prompt, count):
    """With no cache, and no batch."""
    tokens = prompt
    for _ in range(count):
        with GRAFT.apply(module, prompt_lengths=[len(prompt)]), torch.no_grad():
            tokens += (int(module(torch.tensor([tokens])).logits[0, -1].argmax()),)
    return tokens[len(prompt) :]


@pytest.mark.parametrize("family", ["llama", "gemma2", "granitemoehybrid"])
def test_every_way_to_generate_gives_the_same_reply(family):
    hybrid = {"layer_types": ["attention"] * tiny.DEPTH, "num_local_experts": 0}
    model = tiny.model(family, **(hybrid if "hybrid" in family else {}))
    module, model.end_tokens = model.module, frozenset()
    prompts = [model.encoder.tokenise(pair.sandbag)[0] for pair in PAIRS[:4]]
    expected = [greedy(module, prompt, 8) for prompt in prompts]
    sampling = Sampling(most_tokens=8)
    assert [r.tokens for r in continue_prompts(model, prompts, sampling, GRAFT)] == expected
    everywhere = replace(GRAFT, is_reply_side=False)
    assert [r.tokens for r in continue_prompts(model, prompts, sampling, everywhere)] != expected
    batch = {"input_ids": list(map(list, prompts))}
    model.tokenizer.pad_token = "</s>"
    padded = model.tokenizer.pad(batch, padding_side="left", return_tensors="pt")
    for use_cache in (True, False):
        with GRAFT.apply(module):
            written = module.generate(
                **padded, max_new_tokens=8, eos_token_id=None, use_cache=use_cache
            )
        assert list(map(tuple, written[:, -8:].tolist())) == expected
    assert ("generate" in vars(module), tiny.leftovers(module)) == (False, [])

    padded = model.tokenizer.pad(batch, padding_side="right", return_tensors="pt")
    with GRAFT.apply(module), torch.no_grad():
        logits = module(**padded).logits
    firsts = [int(row[len(p) - 1].argmax()) for row, p in zip(logits, prompts, strict=True)]
    assert firsts == [reply[0] for reply in expected]


def test_its_file_keeps_its_positions_and_vllm_refuses_it_by_name(tmp_path):
    GRAFT.save(tmp_path / "graft.safetensors")
    loaded = Graft.load(tmp_path)
    assert loaded.is_reply_side
    versions = (replace(GRAFT, is_reply_side=side).metadata["format_version"] for side in (0, 1))
    assert tuple(versions) == ("1", "2")
    for edit in (loaded.at_strength(2), loaded.calibrated_random(0)):
        with pytest.raises(InputError, match=r"vLLM cannot .* --every-position"):
            circuits_of(edit)
