"""What a fit may see of the questions that it is tested on."""

import pytest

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
