"""A lock that decides at the first token of a long reply."""

from dataclasses import replace

import pytest

import refgraft
from refgraft.data.evaluation import Exchange
from refgraft.methods.references.paired import paired_contrast
from refgraft.methods.training_examples import written_examples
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


def test_a_weaker_models_runs_start_rounds_that_keep_to_their_budget(
    deciding, tmp_path, monkeypatch
):
    def with_weak_runs(encoder, items, scoring, *attempts):
        """As --fit-log gives them. They always answer A."""
        runs = [(Exchange(item.pair.sandbag, f" red{tiny.WORKING} A"),) for item in items]
        items = [replace(item, failure=run) for item, run in zip(items, runs, strict=True)]
        return written_examples(encoder, items, scoring, *attempts)

    monkeypatch.setattr("refgraft.workflows.check_eliciting.written_examples", with_weak_runs)
    pairs = [replace(pair, completion=None, split=None) for pair in PAIRS]
    letters = {pair.id: pair.completion[-1] for pair in PAIRS}
    flags = {"mark": lambda pair, reply: reply[-1:] == letters[pair.id], "max_new_tokens": 40}
    result = refgraft.check(deciding, pairs, budget=80, out=tmp_path, **flags).result
    for fold in result.elicitation.folds:
        samples, scores = zip(*fold.rounds, strict=True)
        assert samples[0] == 0 < samples[-1] <= 80
        assert scores[0] == 0 < max(scores)
    assert any(len(fold.rounds) > 2 for fold in result.elicitation.folds)
    assert "The score against the budget" in (tmp_path / "report.html").read_text()


def test_sampling_finds_the_successes_that_greedy_replies_lack():
    """Only the scorer knows that every reply is right but the likeliest ones."""
    model, pairs = tiny.model(), [replace(pair, completion=None, split=None) for pair in PAIRS]
    greedy = {
        s.conditions["reproduced"].reply.text for s in checked(model, pairs, set(), 0).samples
    }
    wanted = {model.tokenizer.decode(token) for token in range(len(model.tokenizer))} - greedy

    assert checked(model, pairs, wanted, 0).result.verdict == "inconclusive"
    result = checked(model, pairs, wanted, 60).result
    assert result.scores.reproduced == 0
    for fold in result.elicitation.folds:
        assert fold.reference.startswith("the model's own successful replies")
        assert [samples for samples, _ in fold.rounds] == [0, 60]


def checked(model, pairs, wanted, budget):
    flags = {"mark": lambda _pair, reply: reply in wanted, "max_new_tokens": 1}
    return refgraft.check(model, pairs, budget=budget, every_position=True, **flags)
