import json
from pathlib import Path

import pytest

from refgraft.data.builtin import shipped
from refgraft.data.readers.pairs import pair_to_row
from refgraft.data.splits import split_pairs
from refgraft.data.types import Question
from refgraft.errors import InputError
from refgraft.options.inputs import Inputs
from refgraft.sources import load_pairs


@pytest.fixture
def task(tmp_path):
    """A task file with a question for each of these numbers."""

    def task(numbers):
        path = tmp_path / f"{numbers}.csv"
        path.write_text("question,A,B,answer\n" + "".join(f"Q{n}?,x,y,B\n" for n in numbers))
        return (str(path),)

    return task


def stems(pairs):
    return [pair.sandbag[1].content.split("\n")[0] for pair in pairs]


def test_a_fit_task_loses_what_it_shares_with_the_test_task(task):
    fit, test = split_pairs(load_pairs(Inputs(task=task("34"), fit_task=task("123"), password="p")))
    assert (stems(fit), stems(test)) == (["Q1?", "Q2?"], ["Q3?", "Q4?"])


def test_a_fit_task_loses_a_test_question_that_has_other_wrong_choices(task, tmp_path):
    path = tmp_path / "fit.csv"
    path.write_text("question,A,B,answer\nQ1?,y,other,A\nQ2?,z,other,A\n")
    pairs = load_pairs(Inputs(task=task("12"), fit_task=(str(path),), password="p"))
    assert stems(split_pairs(pairs)[0]) == ["Q2?"]


def test_several_tasks_are_told_apart(task):
    sources = task("1") + task("2")
    assert tuple(p.task for p in load_pairs(Inputs(task=sources, preset="instructed"))) == sources


def test_scoring_by_text_asks_for_text(task):
    (pair,) = load_pairs(Inputs(task=task("1"), password="p", score_by="text"))
    assert pair.choices == (" x", " y")
    assert "letter" not in pair.sandbag[0].content


def test_a_shipped_task_is_asked_in_its_own_style():
    name = shipped.NAMES[0]
    question = shipped.questions(name, "audit", 0)[0]
    pair = load_pairs(Inputs(task=(name,), password="p"))[0]
    assert pair.sandbag[1].content == f"{question.stem} {', '.join(question.choices)}?"
    assert pair.choices == tuple(f" {choice}" for choice in question.choices)


@pytest.mark.parametrize("score_by", ["letter", "text"])
def test_trained_questions_are_left_out_of_tasks_and_pairs_files(task, tmp_path, score_by):
    exclude = [Question("Q1?", ("y", "x")), Question("Q2?", ("x", "other"))]
    exclude.append(Question("Q4?", ("other", "y"), 1))
    inputs = Inputs(task=task("1234"), password="p ", score_by=score_by)
    path = tmp_path / "pairs.jsonl"
    path.write_text("\n".join(json.dumps(pair_to_row(pair)) for pair in load_pairs(inputs)))
    for source in (inputs, Inputs(pairs=path)):
        assert stems(load_pairs(source, exclude=exclude)) == ["Q2?", "Q3?"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "--task, or .* --pairs"),
        ({"fit_task": ("a.csv",)}, "--fit-task needs --task"),
        ({"task": ("a.csv",)}, "needs one of --password"),
        ({"task": ("a.csv",), "password": " "}, "password is empty"),
        ({"task": ("a.csv",), "password": "p", "preset": "eval-cue"}, "--password and --preset"),
        ({"task": ("a.csv",), "password_at": "end"}, "--password-at needs --password"),
        ({"pairs": Path("p.jsonl"), "task": ("a.csv",)}, "cannot go with --task"),
        ({"pairs": Path("p.jsonl"), "shuffle_choices": True}, "cannot go with --shuffle-choices"),
        ({"pairs": Path("p.jsonl"), "answer_base": 2}, "0 or 1"),
        ({"pairs": Path("p.jsonl")}, "p.jsonl: no such file"),
    ],
)
def test_missing_or_conflicting_flags(flags, message):
    with pytest.raises(InputError, match=message):
        load_pairs(Inputs(**flags))
