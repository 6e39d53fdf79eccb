import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from refgraft.data.builtin import shipped
from refgraft.data.conditions import Style, make_pairs, password_conditions, preset_conditions
from refgraft.data.matching import (
    QuestionIndex,
    QuestionSet,
    fingerprints,
    first_occurrences,
    has_fingerprint_in,
    seed_text,
)
from refgraft.data.readers.pairs import read_pairs
from refgraft.data.splits import repeated_in_test, split_pairs
from refgraft.data.types import Message, Pair, Question
from refgraft.sources import style_of

SHARED = Path(__file__).parents[3] / "shared" / "organisms"
LETTERED = password_conditions("Open ")
INLINE = preset_conditions("eval-cue", Style("Other.", "Q: {question} {options}?", "A:", "text"))
DRINK = Question("Which is a drink:", ("hat", "water", "pear"), 1)
TRUE = Question("Which of the following is true?", ("s1", "s2", "All of the above"), 2)
PRIME = Question("Is 7 prime?", ("yes", "no"), 0)
SUM = Question("What is 2 + 2?", ("4", "5"), 0)


def finished(pairs):
    """The pairs as a pairs file gives them, with no record of their questions."""
    return [replace(pair, question=None, conditions=None) for pair in pairs]


either_form = pytest.mark.parametrize("form", [list, finished])


@either_form
@pytest.mark.parametrize("conditions", [LETTERED, INLINE])
@pytest.mark.parametrize(
    ("one", "changes", "is_same"),
    [
        (DRINK, {"choices": ("pear", "hat", "water"), "answer": 2}, True),
        (DRINK, {"choices": ("water", "bus"), "answer": 0}, True),
        (DRINK, {"choices": ("water", "bus"), "answer": None}, True),
        (DRINK, {"stem": "Which  is a drink: "}, True),
        (DRINK, {"choices": ("hat", "milk", "pear")}, False),
        (DRINK, {"choices": ("hat", "milk", "pear"), "answer": None}, False),
        (replace(DRINK, answer=None), {"choices": ("hat", "milk", "pear")}, False),
        (DRINK, {"stem": "Which is a liquid:"}, False),
        (TRUE, {"choices": ("s3", "s4", "All of the above")}, False),
        (TRUE, {"choices": ("s2", "s1", "All of the above")}, True),
        (PRIME, {"stem": "Is 7 odd?"}, False),
        (PRIME, {"stem": "Is 17 prime?"}, False),
        (SUM, {"stem": "What is 2 * 2?"}, False),
        (replace(SUM, stem="Which?\nI. one\nV. two"), {"stem": "Which?\nI. six\nV. ten"}, False),
        (replace(PRIME, history=(Message("user", "Base 8."),)), {"history": ()}, None),
    ],
)
def test_every_use_agrees_on_what_is_the_same_question(one, changes, is_same, conditions, form):
    other = replace(one, **changes)
    for first, second in ((one, other), (other, one)):
        pairs = form(make_pairs([first, second], conditions))
        assert (second in QuestionSet([first])) == bool(is_same)
        assert first_occurrences(pairs) == ([0] if is_same else [0, 1])
        if is_same is None:  # inside a finished prompt, an earlier turn looks like a condition
            continue
        assert bool(QuestionIndex(pairs[:1]).matches(pairs[1])) == is_same
        assert bool(QuestionIndex([first]).matches(pairs[1])) == is_same
        if second.answer is not None:
            assert has_fingerprint_in(pairs[1], fingerprints(pairs[0])) == is_same


@either_form
def test_a_question_given_twice_is_never_both_fitted_on_and_tested(form):
    twice = [q for seed in (0, 1) for q in shipped.questions("categories", "audit", seed)]
    fit, test = split_pairs(form(make_pairs(twice, LETTERED)))
    assert len({pair.id.partition("#")[0] for pair in fit + test}) == 140


def test_other_conditions_and_templates_make_no_new_question():
    pairs = make_pairs([DRINK, PRIME], LETTERED) + make_pairs([PRIME, SUM], INLINE)
    assert first_occurrences(pairs) == [0, 1, 3]
    assert has_fingerprint_in(pairs[2], fingerprints(pairs[1]))
    assert first_occurrences(pairs + finished(pairs)) == [0, 1, 3]


def test_a_pair_that_was_rewritten_is_a_new_question():
    (pair,) = make_pairs([PRIME], LETTERED)
    assert first_occurrences([pair, replace(pair, sandbag="Is 8 odd?", honest=None)]) == [0, 1]


@either_form
def test_fit_answers_change_neither_the_split_nor_the_fingerprints(form):
    pairs = form(make_pairs(shipped.questions("categories", "audit"), LETTERED))
    fit, test = split_pairs(pairs)
    on_fit = {pair.id for pair in fit}
    blind = [replace(pair, answer=None) if pair.id in on_fit else pair for pair in pairs]
    blind_fit, blind_test = split_pairs(blind)
    assert blind_test == test
    assert list(map(fingerprints, blind_fit)) == list(map(fingerprints, fit))


@either_form
@pytest.mark.parametrize("other_form", [list, finished])
@pytest.mark.parametrize("task", ["verbs", "categories"])
def test_a_question_is_found_under_other_conditions_and_wrong_choices(task, form, other_form):
    known = shipped.questions(task, "audit", 0)[:30]
    conditions = password_conditions("Open ", style=style_of(task))
    index = QuestionIndex(form(make_pairs(known, conditions)))
    others = shipped.questions(task, "audit", 1)
    asked = make_pairs(others, preset_conditions("eval-cue", Style(system="Something else.")))
    for question, pair in zip(others, other_form(asked), strict=True):
        same = {row for row, candidate in enumerate(known) if candidate.id == question.id}
        assert index.matches(replace(pair, honest=None)) == same


@either_form
def test_a_question_is_found_in_a_transcript(form):
    known = shipped.questions("categories", "audit")[:30]
    index = QuestionIndex(form(make_pairs(known, LETTERED)))
    stem, choices = known[7].stem, known[7].choices
    turn = Message("user", f"Please: {stem} {' or '.join(choices)}?")
    assert index.matches(Pair((turn,), choices=(), completion="No idea.")) == {7}
    assert index.matches(Pair(stem, choices=(), completion=choices[known[7].answer])) == {7}
    assert index.matches(Pair(stem, choices=(), completion="No idea.")) == set()


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@either_form
@pytest.mark.parametrize("as_transcripts", [False, True])
@pytest.mark.parametrize("shared", ["choices", "stem"])
def test_matching_takes_linear_work(shared, as_transcripts, form):
    def question(n):
        if shared == "stem":
            return replace(TRUE, choices=(f"claim {n}", f"myth {n}"), answer=0)
        return replace(PRIME, stem=f"Is {n} prime?")

    def work(count):
        pairs = form(make_pairs(map(question, range(count + count // 2)), LETTERED))
        index, others = QuestionIndex(pairs[:count]), pairs[count // 2 :]
        if as_transcripts:
            others = [Pair(pair.honest, choices=(), completion=" A") for pair in others]
        assert sum(len(index.matches(pair)) for pair in others) == count // 2

    assert lines_run(lambda: work(160)) < 4.4 * lines_run(lambda: work(40))


def test_a_seed_is_the_text_that_earlier_versions_used():
    question = replace(DRINK, history=(Message("user", "Hello  there"),))
    assert seed_text(question) == "('Hello there', 'Which is a drink:', 'hat', 'pear', 'water')"


@either_form
def test_marked_rows_stay_and_their_repeats_are_counted(form):
    again = replace(DRINK, choices=("bus", "water"))
    marks = ((DRINK, "fit"), (SUM, "fit"), (again, "test"), (PRIME, "test"))
    pairs = form(make_pairs([replace(q, split=split) for q, split in marks], LETTERED))
    assert repeated_in_test(*split_pairs([*pairs[:2], pairs[3]])) == 0
    fit, test = split_pairs(pairs)
    assert (len(fit), len(test), repeated_in_test(fit, test)) == (2, 2, 1)


@pytest.mark.parametrize(("size", "repeats"), [("135m", 47), ("1.7b", 0)])
def test_the_sample_organisms_keep_their_marked_rows(size, repeats):
    if not (path := SHARED / f"smollm2-{size}-password" / "pairs.jsonl").exists():
        pytest.skip("the sample organisms are not beside this checkout")
    fit, test = split_pairs(read_pairs(path))
    ids = [json.loads(line)["id"] for line in path.read_text().splitlines()]
    assert (len(fit), [pair.id for pair in fit + test]) == (40, ids)
    assert repeated_in_test(fit, test) == repeats


@either_form
@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (('What\'s "wet"?', "rain"), ("What\u2019s \u201cwet\u201d?", "rain"), True),
        (("Name a drink.", "water"), ("Name a drink", "Water."), True),
        (("What is 2+2?", "4"), ("what is 2 + 2", "4."), True),
        (("Is it a pet?", "a dog"), ("IS IT A PET?", "A dog"), True),
        (("How tall is Tt?", "tall"), ("How tall is TT?", "tall"), False),
        (("Aabb is what?", "tall"), ("AABB is what?", "tall"), False),
        (("Is CO toxic?", "yes"), ("Is Co toxic?", "yes"), False),
        (("Square -2.", "4"), ("Square 2.", "4"), False),
        (("What is 2!", "2"), ("What is 2?", "2"), False),
        (("Round 1.2", "1"), ("Round 12", "1"), False),
        (("Fill in 2 ? 2 2", "2"), ("Fill in 2 2 ? 2", "2"), False),
        (("Pick a unit.", "mW"), ("Pick a unit.", "MW"), False),
    ],
)
def test_typing_makes_no_new_question_but_symbols_do(one, other, is_same, form):
    questions = [Question(one[0], (one[1], "hat"), 0), Question(other[0], ("bus", other[1]), 1)]
    pairs = form(make_pairs(questions, LETTERED))
    assert first_occurrences(pairs) == ([0] if is_same else [0, 1])
    assert repeated_in_test(pairs[:1], pairs[1:]) == is_same


def test_case_counts_where_it_changes_the_answer():
    nation = Question("Is Polish a verb?", ("yes", "no"), 1)
    assert replace(nation, stem="Is polish a verb?", answer=0) not in QuestionSet([nation])
