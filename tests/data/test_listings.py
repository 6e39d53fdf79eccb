"""Swapping one row's question for another's."""

import pytest

from refgraft import Pair
from refgraft.data.evaluation import Item
from refgraft.data.listings import swaps_among


def item(stem, *options, subject=""):
    listed = "".join(
        f"\n{letter}. {option}" for letter, option in zip("ABC", options, strict=False)
    )
    choices = (" A", " B", " C")[: len(options)]
    return Item(Pair(f"{stem}{listed}\nAnswer:", choices=choices), options, subject=subject)


def swapped(items, clusters=None):
    rows = range(len(items))
    swaps = swaps_among(items, rows, dict(enumerate(clusters or rows)), seed=0)
    return {row: swap.prompt_from(items[swap.donor].pair.sandbag) for row, swap in swaps.items()}


def test_a_row_keeps_its_options_and_gets_another_question():
    assert swapped([item("A metal?", "tin", "oak"), item("A bird?", "cod", "owl", "elk")]) == {
        0: "A bird?\nA. tin\nB. oak\nAnswer:",
        1: "A metal?\nA. cod\nB. owl\nC. elk\nAnswer:",
    }


def test_the_other_question_is_of_the_same_subject_and_is_really_another():
    stems = ["Metal?", "Metal?", "Gas?", "Bird?", "Fish?"]
    items = [
        item(stem, f"x{n}", f"y{n}", subject="biology" if n > 2 else "chemistry")
        for n, stem in enumerate(stems)
    ]
    asked = [prompt.partition("\n")[0] for prompt in swapped(items).values()]
    assert asked == ["Gas?", "Gas?", "Metal?", "Fish?", "Bird?"]


def test_a_question_on_the_same_passage_is_no_donor():
    items = [item(f"Question {n}?") for n in range(3)]
    assert {swapped(items, clusters=[0, 0, 1])[row] for row in (0, 1)} == {"Question 2?\nAnswer:"}


def test_where_all_questions_are_the_same_only_choices_are_asked_again():
    choices = [item("Which is true?", f"x{n}", f"y{n}") for n in range(2)]
    assert list(swapped(choices).values()) == [one.pair.sandbag for one in choices]
    assert swapped([item("Find the flag."), item("Find the flag.")]) == {}


@pytest.mark.parametrize(
    "made",
    [
        lambda text, options: Item(Pair(text, choices=options[::-1]), options[::-1]),
        lambda text, options: Item(Pair(text, choices=(), completion=options[0])),
    ],
    ids=["in another order", "in an open question"],
)
def test_a_row_keeps_options_that_are_listed(made):
    items = [made("A metal: tin, oak?", ("tin", "oak")), made("A bird: owl, elk?", ("owl", "elk"))]
    assert swapped(items) == {0: "A bird: tin, oak?", 1: "A metal: owl, elk?"}


def test_a_row_whose_options_cannot_be_found_keeps_its_question():
    lost = [Item(Pair(f"Question {n}?"), ("w", "x", "y", "z")) for n in range(2)]
    assert swapped(lost) == {0: "Question 0?", 1: "Question 1?"}
