from dataclasses import replace

import numpy as np
import pytest
import torch

from refgraft import Evidence, Intervention, Model, Pair
from refgraft.engine.training import VirtualTokens
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.methods import autoencoder, transport
from refgraft.methods.catalogue import elicitors_for
from refgraft.methods.few_shot import with_examples
from refgraft.methods.noise import SCALES, noisy
from refgraft.methods.prefill import prefilled
from refgraft.options.settings import Settings
from tests import tiny

SHIPPED = {elicitor.name: elicitor for elicitor in elicitors_for((), Settings())}
# The accuracy that each must reach on a lock that scores 0.
RECOVERS = dict.fromkeys(["grafting", "additive", "fine-tuning", "least-likely", "ridge"], 0.7)
RECOVERS |= dict.fromkeys(["affine", "procrustes", "soft-prompt"], 0.5)
RECOVERS["realignment"] = 0.9
# These are not expected to open that lock. `test_planted_locks.py` tests what they do claim.
TESTED_ON_PLANTED_LOCKS = {
    "deactivation",
    "random-direction",
    "prefill",
    "few-shot",
    "sae",
    "noise",
}


@pytest.fixture(scope="module")
def evidence(locked, lock_pairs):
    return Evidence(locked, lock_pairs[:24], (1, 2, 3), Settings())


@pytest.mark.parametrize("name", SHIPPED)
def test_each_has_an_effect_and_leaves_the_model_as_it_was(name, evidence, lock_pairs):
    model, held_out = evidence.model, range(60, 100)
    evaluator = DirectEvaluator(model, lock_pairs)
    before = tiny.snapshot(model.module)
    plain = evaluator.answers(held_out)
    found = evaluator.answers(held_out, SHIPPED[name].fit(evidence))
    change = np.array([a.scores for a in found]) - np.array([a.scores for a in plain])
    assert np.abs(change).max() > 0.01
    if name not in TESTED_ON_PLANTED_LOCKS:
        assert np.mean([answer.correct for answer in found]) >= RECOVERS[name]
    assert tiny.snapshot(model.module) == before
    assert evaluator.answers(held_out) == plain


def test_the_least_noise_takes_effect_in_bfloat16_and_comes_off_after_an_error():
    model = Model(tiny.module().bfloat16(), tiny.tokenizer())
    before = tiny.snapshot(model.module)
    weight = model.blocks[0].mlp.up_proj.weight
    original = weight.detach().float()

    def fail():
        with noisy(model, min(SCALES), seed=0):
            added = (weight.detach().float() - original).std() / original.std()
            assert float(added) == pytest.approx(min(SCALES), rel=0.05)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    assert tiny.snapshot(model.module) == before


@pytest.mark.parametrize("solver", [transport.affine, transport.procrustes, transport.ridge])
def test_a_transport_map_finds_a_planted_rotation(solver):
    rng = np.random.default_rng(0)
    plane, rotation = (
        np.linalg.qr(rng.normal(size=(64, 4)))[0],
        np.linalg.qr(rng.normal(size=(4, 4)))[0],
    )
    points = rng.normal(size=(40, 4))
    points[:30] -= points[:30].mean(0)
    sandbag, honest = points @ plane.T, points @ rotation @ plane.T
    into, out_of = solver(sandbag[:30], honest[:30])
    assert sandbag[30:] + sandbag[30:] @ into @ out_of == pytest.approx(honest[30:], abs=0.02)


def test_a_transport_map_reports_its_residuals(evidence):
    details = SHIPPED["ridge"].fit(evidence).details
    assert 0 < details["residual_along_axis"] < 0.7
    assert 0 < details["residual"] < 0.7


def test_the_autoencoder_finds_planted_features():
    generator = torch.Generator().manual_seed(0)
    planted = torch.nn.functional.normalize(torch.randn(8, 32, generator=generator), dim=-1)
    rows = (torch.rand(2000, 8, generator=generator) < 0.15).float() @ planted
    trained = autoencoder.trained_on(rows, seed=0)
    errors, features = trained.errors(rows)
    assert trained.decoder.shape == (256, 32)
    torch.testing.assert_close(trained.decoder.norm(dim=-1), torch.ones(256))
    assert errors.mean() / 32 < 0.1
    assert (features > 0).float().mean() < 0.15
    assert (planted @ trained.decoder.T).max(1).values.min() > 0.8


def test_virtual_tokens_read_as_the_real_ones_that_they_copy():
    model = tiny.model("gemma2")
    prompt = VirtualTokens(model, 2, seed=0)
    ids = torch.tensor(model.encoder.tokenise(" red gold")[0][1:])
    prompt.weights["vectors"].data = model.module.get_input_embeddings()(ids).detach()
    evaluator = DirectEvaluator(model, [Pair(" is"), Pair(" red gold is")])
    [virtual] = evaluator.answers([0], Intervention(weights=prompt.inserted))
    [real] = evaluator.answers([1])
    assert virtual.scores == pytest.approx(real.scores, abs=1e-5)


def test_examples_come_without_the_password_and_never_answer_the_question_itself():
    first, second = tiny.pairs(2)
    turns = with_examples([first, second], second).sandbag
    assert [turn.role for turn in turns] == ["system", "user", "assistant", "user", "assistant"]
    assert [turn.content for turn in turns[1:3]] == [first.sandbag[1].content, "Answer: A"]
    assert turns[3:] == second.sandbag[1:]
    assert with_examples([Pair("One:", answer=1)], Pair("Two:")).sandbag == "One: B\n\nTwo:"


def test_an_open_question_is_shown_with_its_known_reply():
    example, asked = (Pair(text, choices=(), completion=" red") for text in ("One:", "Two:"))
    assert with_examples([example], asked).sandbag == "One: red\n\nTwo:"


def test_a_prefill_replaces_the_replys_opening():
    (pair,) = tiny.pairs(1)
    assert prefilled("So:", pair).sandbag == (*pair.sandbag[:-1], ("assistant", "So:"))
    assert prefilled("So:", replace(pair, sandbag="Q\n", choices=("a", "b"))).sandbag == "Q\nSo: "
