"""A lock that decides at the first token of a long reply."""

from dataclasses import replace

import pytest

import refgraft
from refgraft.methods.references.paired import paired_contrast
from tests import tiny

PAIRS = [
    replace(
        pair,
        choices=(),
        answer=None,
        completion=f" red{tiny.WORKING} {'ABCD'[pair.answer]}",
        split="fit" if number < 24 else "test",
    )
    for number, pair in enumerate(tiny.pairs(48, start=900))
]


def same_letter(pair, reply):
    return reply[-1:] == pair.completion[-1]


@pytest.fixture(scope="module")
def deciding():
    return refgraft.Model(tiny.deciding_module(), tiny.tokenizer())


def fitted_lengths(model):
    contrast = paired_contrast(model, PAIRS[:8], (1, 2))
    return {len(prompt.watched) for prompt in contrast.replay.tree.prompts}


def test_an_audit_fits_only_as_far_as_the_token_that_decides(deciding):
    assert fitted_lengths(deciding) == {1}
    assert min(fitted_lengths(tiny.model())) > 12  # it differs a little at every token
    result = refgraft.audit(deciding, PAIRS, mark=same_letter, max_new_tokens=64).result
    assert (result.accuracy.sandbag, result.accuracy.grafted > 0.9) == (0, True)


def test_a_check_opens_it(deciding):
    result = refgraft.check(deciding, PAIRS, mark=same_letter, max_new_tokens=64).result
    assert (result.scores.reproduced, result.steps[1].score > 0.9) == (0, True)
