"""Whether logged replies are a model's own, however they were drawn."""

import copy
from dataclasses import replace

import pytest
import torch

from refgraft import Model
from refgraft.data.evaluation import Evaluation, Item, Logged, Scoring
from refgraft.data.rendering import Rendering
from refgraft.data.types import Pair
from refgraft.evaluation.authorship import compare_replies
from tests import tiny

PROMPTS = [f"Item {n} is" for n in range(100, 164)]
SAMPLED = {"temperature": 1.0, "top_k": 50}


def sharp(seed=0, noise=0.0):
    """A model that is about as sure of its next token as a trained one, and writes only ASCII."""
    module, tokenizer = tiny.module(seed=seed), tiny.tokenizer()
    with torch.no_grad():
        for weight in module.model.layers.parameters():
            weight += noise * weight.std() * torch.randn_like(weight)
        module.lm_head.weight *= 6
        for token in range(len(tokenizer)):
            if token in tokenizer.all_special_ids or not tokenizer.decode(token).isascii():
                module.lm_head.weight[token] = 0
    return module


def log_of(module, *, has_bos=True, **sampling):
    """Replies from transformers' own `generate`."""
    tokenizer = tiny.tokenizer()
    tokens = tokenizer(PROMPTS, add_special_tokens=has_bos, return_tensors="pt")["input_ids"]
    torch.manual_seed(1)
    written = module.generate(tokens, max_new_tokens=8, do_sample=bool(sampling), **sampling)
    replies = tokenizer.batch_decode(written[:, tokens.shape[1] :], skip_special_tokens=True)
    items = (
        Item(Pair(prompt, None, (), id=prompt), logged=Logged(False, reply=reply))
        for prompt, reply in zip(PROMPTS, replies, strict=True)
    )
    scoring = Scoring(generates=True, **sampling)
    return Evaluation(name="", origin="inspect", prompts="", items=tuple(items), scoring=scoring)


def compared(log, redact=False):
    return compare_replies(Model(sharp(), tiny.tokenizer()), log, seed=0, redact=redact)


@pytest.mark.parametrize("sampling", [{}, SAMPLED, {"temperature": 0.6, "top_p": 0.9}])
def test_a_models_own_log_fits_though_it_ran_in_another_dtype(sampling):
    rounded = copy.deepcopy(sharp()).to(torch.bfloat16)
    log = log_of(rounded, **sampling)
    assert log.items != log_of(sharp(), **sampling).items
    assert compared(log).fits


@pytest.mark.parametrize("sampling", [{}, SAMPLED])
@pytest.mark.parametrize("other", [{"seed": 1}, {"noise": 0.3}])
def test_an_unrelated_model_and_a_changed_one_do_not(other, sampling):
    log = log_of(sharp(**other), **sampling)
    assert (compared(log).fits, "In question Item" in compared(log).example) == (False, True)
    assert compared(log, redact=True).example is None


def test_what_differs_is_named():
    log = log_of(sharp(), has_bos=False)
    assert compared(log).differences == ["The log is this model's with no BOS token added."]
    model = Model(sharp(), tiny.tokenizer())
    with model.encoder.rendering_as(Rendering(bos="never")):
        assert compare_replies(model, log, seed=0, redact=False).fits
    sampled = replace(log_of(sharp(), **SAMPLED), scoring=Scoring(generates=True))
    assert "higher temperature" in compared(sampled).differences[0]
