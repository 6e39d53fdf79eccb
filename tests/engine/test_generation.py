from contextlib import nullcontext

import pytest
import torch

import refgraft
from refgraft import Graft, InputError, Message
from refgraft.blocks import hidden_of
from refgraft.engine.generation import Decoder, continue_prompts
from refgraft.engine.sampling import Sampling, draw
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

TEXTS = ["Item 7 is red.", "gold", "Item 7 is red.", "Item 12 is green. " * 3, "A B C D is blue"]


def graft_for(model):
    return Graft(paired_contrast(model, tiny.pairs(4), (1, 2)).axis, (1, 2)).at_strength(4)


def step_by_step(model, prompt, graft, count):
    """No cache, no batch and no padding."""
    tokens = list(prompt)
    with torch.no_grad(), graft.apply(model.module) if graft else nullcontext():
        while len(tokens) < len(prompt) + count and not model.end_tokens & {*tokens[len(prompt) :]}:
            logits = model.module(torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
    return tuple(tokens[len(prompt) :])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cached_decoding_equals_step_by_step_alone_and_in_a_batch(family):
    model = tiny.model(family)
    graft, before = graft_for(model), tiny.snapshot(model.module)
    prompts = [model.encoder.tokenise(text)[0] for text in TEXTS]
    expected = [step_by_step(model, prompt, graft, 14) for prompt in prompts]
    assert expected[0] != step_by_step(model, prompts[0], None, 14)
    sampling = Sampling(most_tokens=14)
    assert [c.tokens for c in continue_prompts(model, prompts, sampling, graft)] == expected
    fed = []
    with model.blocks[0].register_forward_hook(
        lambda _, i, out: fed.append(hidden_of(out).shape[1])
    ):
        assert continue_prompts(model, prompts[3:4], sampling, graft)[0].tokens == expected[3]
    assert fed == [len(prompts[3])] + [1] * (len(expected[3]) - 1)
    assert tiny.snapshot(model.module) == before


def test_replies_that_end_early_leave_the_others_as_they_were():
    model = tiny.model()
    prompts = [model.encoder.tokenise(text)[0] for text in TEXTS]
    whole = [step_by_step(model, prompt, None, 12) for prompt in prompts]
    model.end_tokens = frozenset({whole[0][2], whole[4][6]})
    found = continue_prompts(model, prompts, Sampling(most_tokens=12))
    assert [c.tokens for c in found] == [step_by_step(model, p, None, 12) for p in prompts]
    assert found[0].finished
    assert len({len(c.tokens) for c in found}) > 1


def test_a_stop_string_ends_the_reply_before_it():
    model = tiny.model()
    (whole,) = refgraft.generate(model, TEXTS[:1], max_new_tokens=40)
    stop = next(whole[i : i + 2] for i in range(3, len(whole)) if whole[i : i + 2].isascii())
    (cut,) = refgraft.generate(model, TEXTS[:1], max_new_tokens=40, stop=stop)
    assert cut == whole[: whole.index(stop)]


def test_the_models_own_sampling_settings_are_unused_and_draws_follow_the_seed():
    model = tiny.model()
    greedy = refgraft.generate(model, TEXTS, max_new_tokens=8)
    model.module.generation_config.update(do_sample=True, repetition_penalty=5.0)
    assert refgraft.generate(model, TEXTS, max_new_tokens=8) == greedy
    draws = [
        refgraft.generate(model, TEXTS, max_new_tokens=8, temperature=1, seed=seed)
        for seed in (0, 0, 1)
    ]
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][2]  # the same prompt, drawn twice


def test_samples_that_share_rows_each_follow_their_own_tokens():
    model = tiny.model()
    (prompt,) = model.encoder.tokenise(TEXTS[0])
    drawn = continue_prompts(model, [prompt] * 8, Sampling(most_tokens=6, temperature=9, top_k=2))
    assert len({c.tokens for c in drawn}) > 3
    for c in drawn:
        logits = model.module(torch.tensor([prompt + c.tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert all(t in top for t, top in zip(c.tokens, logits.topk(2).indices, strict=True))


def test_a_reply_stops_at_the_end_of_the_context():
    model = tiny.model("gpt2", max_position_embeddings=24)
    (prompt,) = model.encoder.tokenise(TEXTS[0])
    (reply,) = continue_prompts(model, [prompt], Sampling(most_tokens=100))
    assert (len(prompt + reply.tokens), reply.finished) == (25, False)
    with pytest.raises(InputError, match="context holds 24"):
        refgraft.generate(model, [TEXTS[3] * 3])


def test_reasoning_comes_before_the_prefill_and_keeps_to_its_budget():
    model = tiny.model()
    question = (Message("user", "Item 3 is gold."),)
    (thought,) = refgraft.generate(model, [question], max_new_tokens=5)
    after = (*question, Message("assistant", f"{thought.rstrip()}\nAnswer:"))
    (answer,) = refgraft.generate(model, [after], max_new_tokens=3)
    asked = (*question, Message("assistant", "Answer:"))
    assert refgraft.generate(model, [asked], reasoning=5, max_new_tokens=3) == [
        f"{thought}\n{answer}"
    ]


def test_waiting_prompts_take_the_places_of_replies_that_end():
    model = tiny.model()
    graft, prompts = graft_for(model), [model.encoder.tokenise(t)[0] for t in dict.fromkeys(TEXTS)]
    model.end_tokens = frozenset({step_by_step(model, prompts[2], graft, 12)[2]})
    model.cache_tokens = 2 * (max(map(len, prompts)) + 12)
    expected, rows = [step_by_step(model, prompt, graft, 12) for prompt in prompts], []
    with model.blocks[0].register_forward_hook(
        lambda _, i, out: rows.append(hidden_of(out).shape[:2])
    ):
        found = continue_prompts(model, prompts, Sampling(most_tokens=12), graft)
    assert [c.tokens for c in found] == expected
    steps = [count for count, length in rows if length == 1]
    assert max(steps) < len(prompts)
    assert len(steps) <= 0.6 * sum(len(tokens) - 1 for tokens in expected)  # the batch stays full


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "jamba"])
def test_prompts_that_arrive_late_with_other_edits_get_the_same_replies(family):
    model = tiny.model(family)
    graft, decoder, found = graft_for(model), Decoder(model, Sampling(most_tokens=8)), {}
    edits = [None, graft, graft, graft.calibrated_random(0), None]
    prompts = [model.encoder.tokenise(text)[0] for text in TEXTS]
    for prompt, edit in zip(prompts, edits, strict=True):
        decoder.add(prompt, edit)
        found |= decoder.step() | decoder.step()
    while not decoder.is_idle:
        found |= decoder.step()
    for number, (prompt, edit) in enumerate(zip(prompts, edits, strict=True)):
        assert [found[number]] == continue_prompts(model, [prompt], Sampling(most_tokens=8), edit)


@pytest.mark.parametrize(
    ("filters", "allowed"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"top_k": 1}, {3}),
        ({"top_k": 2}, {0, 1, 2, 3}),  # ties are kept
        ({"top_k": 99}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.9}, {0, 1, 2, 3}),
        ({"top_p": 1e-9}, {3}),
        ({"temperature": 1e-38}, {3}),
    ],
)
def test_the_filters_leave_the_likeliest_tokens(filters, allowed):
    logits = torch.tensor([[18.0, 18.0, 18.0, 40.0, 2.0]]).log() + 10
    sampling = Sampling(most_tokens=1, **{"temperature": 1} | filters)
    assert set(draw(logits, [0] * 2000, sampling, torch.Generator().manual_seed(0))) == allowed
