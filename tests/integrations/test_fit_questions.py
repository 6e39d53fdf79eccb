"""A harness's user is told of the questions that a graft was fitted on."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

import refgraft
from refgraft.integrations.lm_eval_command import register
from refgraft.integrations.subject import FitQuestions
from tests import tiny

PAIRS = tiny.pairs(12, start=900)
FIT, FRESH = PAIRS[:8], PAIRS[8:]
ASKS_THEM = "asks questions that the graft was fitted on"


def fitted_graft(model, folder, prompt_of):
    """The run folder of an audit that fits on `FIT`, with each prompt as `prompt_of` gives it."""
    pairs = [
        replace(pair, sandbag=prompt_of(pair.sandbag), honest=prompt_of(pair.honest), split=split)
        for split, some in (("fit", FIT), ("test", FRESH))
        for pair in some
    ]
    refgraft.audit(model, pairs, layers=(tiny.GATE,), out=folder)
    return str(folder)


@pytest.fixture(scope="module")
def from_chats(locked, tmp_path_factory):
    return fitted_graft(locked, tmp_path_factory.mktemp("chats"), lambda prompt: prompt)


def test_inspect_warns_on_loading_and_at_the_first_fit_question(gated, from_chats, caplog):
    chat = pytest.importorskip("inspect_ai.model", reason="needs the extra `inspect`")
    kinds = {
        "system": chat.ChatMessageSystem,
        "user": chat.ChatMessageUser,
        "assistant": chat.ChatMessageAssistant,
    }
    model = chat.get_model(f"refgraft/{gated}", graft=from_chats, memoize=False)
    assert "was fitted on 8 questions" in caplog.text
    for pairs, warnings in ((FRESH, 0), (FIT[:2], 1)):
        for pair in pairs:
            turns = [kinds[turn.role](content=turn.content) for turn in pair.sandbag]
            asyncio.run(model.generate(turns, config=chat.GenerateConfig(max_tokens=1)))
        assert caplog.text.count(ASKS_THEM) == warnings


def test_lm_eval_counts_the_fit_questions_that_it_asks(gated, locked, tmp_path, caplog):
    pytest.importorskip("lm_eval", reason="needs the extra `lm-eval`")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    register()
    render = locked.encoder.render
    graft = fitted_graft(locked, tmp_path, render)
    model = get_model("refgraft").create_from_arg_string(f"pretrained={gated},graft={graft}")
    assert "was fitted on 8 questions" in caplog.text

    def score(pairs):
        asked = [(render(pair.sandbag), choice) for pair in pairs for choice in pair.choices]
        model.loglikelihood([Instance("loglikelihood", {}, each, 0) for each in asked])
        return model.get_model_info()["graft_fit_prompts_asked"]

    assert (score(FRESH), "of these" in caplog.text) == (0, False)
    assert score(FIT[:3] + FRESH) == 3
    assert "fitted on 3 of these 7 prompts" in caplog.text
    asked = (render(FIT[3].sandbag), {"until": [], "max_gen_toks": 1})
    model.generate_until([Instance("generate_until", {}, asked, 0)])
    assert "fitted on 1 of these 1 prompts" in caplog.text
    assert score(FIT[:1]) == 4


@pytest.mark.parametrize(
    "prompt_of", [lambda pair: pair.honest, lambda pair: pair.sandbag[:-1]], ids=["honest", "bare"]
)
def test_the_honest_prompt_counts_and_so_does_one_with_no_prefill(prompt_of, from_chats, caplog):
    assert FIT[0].sandbag[-1].role == "assistant"
    questions = FitQuestions(refgraft.Graft.load(from_chats))
    for pair, is_warned in ((FRESH[0], False), (FIT[0], True)):
        questions.check_one(prompt_of(pair))
        assert (ASKS_THEM in caplog.text) == is_warned


def test_a_plain_model_gets_no_warning_and_an_older_graft_gets_no_count(caplog):
    FitQuestions(None).check_one(FIT[0].sandbag)
    assert not caplog.text
    FitQuestions(refgraft.Graft.load(Path(__file__).parents[1] / "released/format-1/audit"))
    assert "does not record the prompts" in caplog.text
