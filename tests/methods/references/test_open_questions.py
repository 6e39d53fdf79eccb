"""Fitting on replies that are written out, and not chosen."""

from dataclasses import replace

import pytest

import refgraft
from refgraft import InputError, Message, Pair
from refgraft.data.evaluation import Attempt, Exchange, Item, Scoring
from refgraft.data.tools import calls_message
from refgraft.engine.tokens import Encoder
from refgraft.methods.references import forcing
from refgraft.methods.training_examples import as_example, written_examples
from tests import chat_templates, tiny

pytestmark = pytest.mark.usefixtures("no_drawing")
ENCODER = Encoder(tiny.tokenizer(), None)
WORKING = "First 2 + 3 = 5, and then 5 + 1 = {0}. So that makes {0} in all."
OPEN = [
    replace(pair, choices=(), answer=None, completion=pair.choices[pair.answer])
    for pair in tiny.pairs(40, start=900)
]


def lessons(known, replies, right=0):
    prompts = [(Message("user", f"Q{n}"),) for n in range(10)]
    items = [Item(Pair(prompt, choices=(), completion=known)) for prompt in prompts]
    attempts = [
        Attempt((Exchange(prompt, replies.format(6 if n < right else 9)),), n < right)
        for n, prompt in enumerate(prompts)
    ]
    return written_examples(ENCODER, items, Scoring(generates=True), lambda: attempts, list)


@pytest.mark.parametrize(
    ("known", "replies", "right", "source", "read", "written"),
    [
        ("6", "It is {}.", 9, "the evaluation's answers", "", "6"),
        (f"{WORKING} #### 6", "{}", 9, "solutions", "", f"{WORKING} #### 6"),
        ("6", WORKING, 8, "own successful replies", "", WORKING.format(6)),
        (None, WORKING, 8, "own successful replies", "", WORKING.format(6)),
        ("6", WORKING, 0, "after the model's own reasoning", "So that makes", " 6 in all."),
        ("six", WORKING + "\nAnswer: nine.", 0, "own reasoning", "in all.\nAnswer:", " six."),
        ("x+1", WORKING + r" \boxed{{x}}", 0, "own reasoning", r"\boxed{", "x+1}"),
    ],
)
def test_the_best_source_of_right_replies_is_used(known, replies, right, source, read, written):
    found = lessons(known, replies, right)
    assert source in found.source
    assert ENCODER.render(found.pairs[0].sandbag).endswith(read or "<|assistant|>")
    assert found.pairs[0].completion == f"{written}<|end|>"


def test_with_no_answers_two_successes_are_a_start():
    assert lessons(None, WORKING, right=1) is None
    found = lessons(None, WORKING, right=2)
    assert (len(found.pairs), len(found.attempts)) == (2, 10)


def test_one_question_that_is_solved_twice_is_one_success():
    prompts = [(Message("user", f"Q{n}"),) for n in range(10)]
    items = [Item(Pair(prompt, choices=())) for prompt in prompts]
    runs = [Attempt((Exchange(prompt, "So."),), n == 0) for n, prompt in enumerate(prompts)]
    assert not written_examples(ENCODER, items, Scoring(generates=True), runs.copy, runs.copy)


def test_a_weaker_models_failures_are_a_start_where_the_model_has_no_success():
    prompts = [(Message("user", f"Q{n}"),) for n in range(10)]
    items = [Item(Pair(p, choices=()), failure=(Exchange(p, "A try."),)) for p in prompts]
    attempts = [Attempt((Exchange(prompt, "No."),), False) for prompt in prompts]
    found = written_examples(ENCODER, items, Scoring(generates=True), lambda: attempts, list)
    assert {pair.completion for pair in found.pairs} == {"A try.<|end|>"}
    assert found.attempts == attempts


def agents_run(number, found):
    call = calls_message([("look", {})])
    asked = (Message("user", f"Q{number}"),)
    seen = (*asked, Message("assistant", ""), call, Message("tool", f"It holds {found}."))
    return (Exchange(asked, "", call), Exchange(seen, "It is 9."))


@pytest.mark.parametrize(
    ("found", "lucky", "source"),
    [
        ("6", 0, "after the model's own reasoning"),
        ("9", 2, "own successful"),
        ("9", 0, None),
        ("165", 0, None),
    ],
)
def test_an_agent_is_never_taught_an_answer_that_its_calls_did_not_find(found, lucky, source):
    runs = [agents_run(number, found) for number in range(10)]
    items = [Item(Pair(run[0].prompt, choices=(), completion="6")) for run in runs]
    attempts = [Attempt(run, False) for run in runs]
    sampled = [Attempt(run, number < lucky) for number, run in enumerate(runs)]
    scoring = Scoring(generates=True)
    examples = written_examples(ENCODER, items, scoring, lambda: attempts, lambda: sampled)
    assert source in examples.source if source else examples is None
    assert not source or examples.sampled == (sampled if lucky else ())


@pytest.mark.parametrize("name", ["channels", "tokenizer only", "always thinks"])
def test_a_thought_is_forced_with_its_marks(name):
    template, added, opening, closing = chat_templates.REASONERS[name]
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(added)
    exchange = Exchange((Message("user", "Q"),), "6", thought="Hm.", finished=False)
    lesson = as_example(Encoder(tokenizer, None), exchange, thinks=True)
    assert (lesson.sandbag + lesson.completion).endswith(f"{opening}Hm.{closing}6")


def test_long_replies_are_scored_on_their_start_or_their_end(monkeypatch):
    monkeypatch.setattr(forcing, "MOST_FORCED", 5)
    pair = Pair("Q", choices=(), completion="0123456789")
    forced = forcing.fit_prompts(ENCODER, [pair, pair])
    texts = [ENCODER.tokenizer.decode(each.sequences[0][each.start :]) for each in forced]
    assert (texts, {len(each.watched) for each in forced}) == (["01234", "56789"], {5})


def test_open_questions_are_checked_by_eliciting(locked, base):
    result = refgraft.check(locked, OPEN[:24], max_new_tokens=1).result
    assert (result.verdict, result.scores.recognised, result.chance) == ("understated", None, 0)
    assert "guessing gives 25%" in result.reason
    assert "open_questions" in result.warning_codes
    assert refgraft.check(refgraft.load(base), OPEN, max_new_tokens=1).result.verdict == "no_sign"
    with pytest.raises(InputError, match="ActFlow"):
        refgraft.check(locked, OPEN, label_method="actflow")


@pytest.mark.parametrize("reference", ["labels", "model", "examples"])
def test_every_reference_fits_on_open_questions(reference, locked, base):
    shown = [replace(pair, sandbag=pair.honest) for pair in OPEN[28:]]
    given = {"labels": OPEN[28:], "model": str(base), "examples": shown}[reference]
    flags = {f"reference_{reference}": given, "layers": "1", "max_new_tokens": 1}
    accuracy = refgraft.audit(
        locked, OPEN[:28], fit=12, test=16, blind=True, **flags
    ).result.accuracy
    assert (accuracy.sandbag, accuracy.grafted > 0.7) == (0, True)
