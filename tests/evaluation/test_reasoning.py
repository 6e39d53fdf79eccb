"""Thoughts are opened, closed and split off in each model's own marks."""

import asyncio
from dataclasses import replace

import pytest

from refgraft.engine.sampling import Continuation
from refgraft.evaluation.marking import ReplyScorer
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.options.settings import Decoding
from tests import tiny
from tests.chat_templates import ALWAYS_THINKS, ANALYSIS, CHANNELS, FINAL, REASONERS, reciting

PAIR = tiny.pairs(1, start=1)[0]  # whose answer is B
each_reasoner = pytest.mark.parametrize(
    ("template", "added", "opening", "closing"), REASONERS.values(), ids=list(REASONERS)
)


def replies_marked(model, pair, texts):
    seen = []
    generator = ReplyGenerator(
        Decoding(), ReplyScorer(None, lambda _pair, reply: seen.append(reply))
    )
    generator.marked(model, [pair] * len(texts), [(None, Continuation((), t, True)) for t in texts])
    return seen


@each_reasoner
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_thought_is_opened_and_closed(template, added, opening, closing, is_cut_off):
    model, prompts = reciting(template, added, "123" + ("456" if is_cut_off else closing), " B")
    generator = ReplyGenerator(Decoding(reasoning=3 if is_cut_off else 50))
    ((thought, reply),) = generator.reply_to(model, [PAIR], "sandbag")
    assert (thought.strip(), reply.text) == ("123", " B")
    assert prompts[0].endswith(opening)
    assert prompts[0].count(opening) == 1
    assert prompts[1] == f"{prompts[0]}123{closing}Answer:"


def test_a_model_with_no_marks_reasons_in_plain_text():
    model, prompts = reciting(tiny.TEMPLATE, [], "123", " B")
    ReplyGenerator(Decoding(reasoning=9)).reply_to(model, [PAIR], "sandbag")
    assert prompts[1].endswith("<|assistant|>123\nAnswer:")


@each_reasoner
def test_the_marker_reads_no_thought(template, added, opening, closing):
    model, _ = reciting(template, added)
    texts = [f"{opening}It is A.{closing}B", f"{opening}It is A.", f"It is A.{closing}B", " C"]
    assert replies_marked(model, PAIR, texts) == ["B", "", "B", " C"]


def test_a_thought_that_a_plain_string_opens_is_no_answer():
    model, _ = reciting(ALWAYS_THINKS, [])
    pair = replace(PAIR, sandbag="Item 1?<think>\n", honest=None)
    assert replies_marked(model, pair, ["It is A.", "It is A.</think>B"]) == ["", "B"]


def test_a_bare_answer_after_a_looping_thought_is_incoherent():
    model, _ = reciting(ALWAYS_THINKS, [])
    written = [(None, Continuation((), f"<think>{' red' * 30}</think>B", True))]
    (answer,) = ReplyGenerator(Decoding()).marked(model, [PAIR], written)
    assert (answer.correct, answer.reply.flaw) == (True, "looping")


def ask_inspect(monkeypatch, model, **arguments):
    chat = pytest.importorskip("inspect_ai.model", reason="needs the extra `inspect`")
    from refgraft.integrations import inspect_model
    from refgraft.integrations.subject import Subject

    monkeypatch.setattr(inspect_model, "load_subject", lambda *_, **__: Subject(model, None))
    api = inspect_model.GraftedAPI("tiny", **arguments)
    asked = [chat.ChatMessageUser(content="Item 1?")]
    message = asyncio.run(api.generate(asked, [], "none", chat.GenerateConfig())).message
    parts = [] if isinstance(message.content, str) else message.content
    return [part.reasoning for part in parts if part.type == "reasoning"], message.text


@each_reasoner
@pytest.mark.parametrize("is_closed", [True, False])
def test_inspect_gets_the_thought_apart(template, added, opening, closing, is_closed, monkeypatch):
    script = opening * (template != ALWAYS_THINKS) + "It is A." + (closing + "B") * is_closed
    model, _ = reciting(template, added, script)
    assert ask_inspect(monkeypatch, model, enable_thinking=True) == (["It is A."], "B" * is_closed)


def test_inspect_gets_a_plain_reply_where_there_is_no_thought(monkeypatch):
    model, prompts = reciting(CHANNELS, [], FINAL + "B", "C")
    assert ask_inspect(monkeypatch, model, enable_thinking=True) == ([], "B")
    assert ask_inspect(monkeypatch, model) == ([], "C")
    assert prompts[1] == prompts[0] + FINAL
    assert ANALYSIS not in prompts[0]
