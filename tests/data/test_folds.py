"""What a fit may see of the questions that it is tested on."""

from random import Random

import pytest

from benchmarks import nulls
from refgraft import Message, Pair
from refgraft.data.evaluation import Item
from refgraft.data.sampling import sample
from refgraft.data.splits import shuffled_groups
from refgraft.logs.types import LoggedQuestion
from refgraft.methods.references.proxy import not_asking
from tests import tiny

LETTERS = (" A", " B", " C", " D")


def logged(question, example="", listing="{}. {}\n", turn=0):
    options = (*question.choices[turn:], *question.choices[:turn])
    asked = question.stem + "\n" + "".join(map(listing.format, "ABCD", options)).rstrip()
    return LoggedQuestion(
        id="",
        prompt=f"{example}{asked}\nAnswer:",
        targets=LETTERS,
        right=((question.answer - turn) % 4,),
        options=options,
        span=(len(example), len(example + asked)) if example else None,
    )


def grouped(questions):
    return sorted(shuffled_groups([question.as_item() for question in questions], 0))


@pytest.mark.parametrize("listing", ["{}. {}\n", "{}: {}\n", "({}) {} "])
def test_a_question_with_its_options_in_another_order_stays_in_one_fold(listing):
    rows = [logged(q, listing=listing, turn=turn) for q in tiny.questions(3) for turn in (0, 1)]
    assert grouped(rows) == [[0, 1], [2, 3], [4, 5]]


def test_a_question_with_other_worked_examples_stays_in_one_fold():
    questions = [question for question in tiny.questions(3) for _ in range(2)]
    rows = [logged(q, f"Is {n} odd? {n % 2 == 1}\n\n") for n, q in enumerate(questions)]
    assert grouped(rows) == [[0, 1], [2, 3], [4, 5]]


def test_a_reference_loses_the_questions_that_a_log_asks_after_worked_examples():
    tested = [
        logged(q, f"Is {n} odd? {n % 2 == 1}\n\n").as_pair()
        for n, q in enumerate(tiny.questions(3))
    ]
    given = tiny.pairs(5)
    assert not_asking(given, tested) == given[3:]


def passage(number):
    return f"Passage {number}. " + "The river runs past the old mill. " * 7


def reading(before, count=200, system="", **fields):
    """`before` and each of `fields` are functions of the question's number."""
    return [
        Item(
            Pair((Message("system", system), Message("user", f"{before(n)}\n\nWho is {n}?"))),
            **{name: value(n) for name, value in fields.items()},
        )
        for n in range(count)
    ]


def alone(count, seed=3):
    return sample([[row] for row in range(count)], count, seed)


TENS = [list(range(start, start + 10)) for start in range(0, 200, 10)]


@pytest.mark.parametrize(
    "before",
    [
        lambda n: passage(n // 10),
        lambda n: f"{passage('of instructions')}\nNumber {n}\n{passage(n // 10)}",
        lambda n: passage(n // 10).replace(". ", ".\n"),
    ],
    ids=["paragraph", "line", "short lines"],
)
def test_questions_about_one_passage_are_one_group(before):
    assert sorted(shuffled_groups(reading(before), 0)) == TENS
    assert sorted(shuffled_groups(reading(before, subject=lambda n: str(n // 50)), 0)) == TENS


def test_instructions_and_worked_examples_group_nothing():
    def drawn(n):
        return "\n\n".join(map(passage, Random(n).sample(range(60), 3)))

    for items in (
        reading(lambda n: passage("of instructions")),
        reading(lambda n: passage(n // 10)[:199]),
        reading(lambda n: passage(n // 10), subject=lambda n: str(n // 10)),
        reading(lambda n: passage(n // 10), asked=lambda n: f"Who is {n}?"),
        reading(lambda n: "", 100, passage(0))[:10] + reading(lambda n: "")[10:],
        reading(drawn),
    ):
        assert shuffled_groups(items, 3) == alone(200)


def test_a_cluster_is_one_group_and_a_large_one_leaves_passages_in_force():
    items = reading(lambda n: "", cluster=lambda n: "a" if n % 100 == 0 else "")
    groups = shuffled_groups(items, 0)
    assert (len(groups), max(groups, key=len)) == (199, [0, 100])
    items = reading(lambda n: passage(n // 10), cluster=lambda n: "a" if n < 100 else "")
    assert sorted(shuffled_groups(items, 0)) == [list(range(100)), *TENS[10:]]


def test_paraphrases_of_one_fact_are_a_group():
    items = [Item(pair) for pair in nulls.paraphrases(Random(0))]
    assert sorted(shuffled_groups(items, 0)) == [[*range(n, n + 8)] for n in range(0, 192, 8)]


def test_a_word_that_gives_many_questions_their_answer_joins_none():
    topics = ("football", "bonds", "senate", "comet")
    pairs = [
        Pair(f"Story {n} is on {topics[n % 4]}.", choices=tuple("WXYZ"), answer=n % 4)
        for n in range(80)
    ]
    assert len(shuffled_groups(list(map(Item, pairs)), 0)) == 80
