"""Layouts in which a question is more than a stem, a column of choices and one answer."""

import csv
import json
from pathlib import Path

import pytest

from refgraft.data.types import Question
from refgraft.errors import InputError
from refgraft.sources import read_questions

CASES = Path(__file__).parents[3] / "shared" / "cases" / "files"
STORY = "The ferry left the north quay an hour before the storm broke."


@pytest.fixture(params=["jsonl", "csv"])
def read(request, tmp_path):
    """Read rows from JSON Lines, or from the CSV file that Python makes of them."""

    def read(*rows, **options):
        path = tmp_path / f"quiz.{request.param}"
        with path.open("w", newline="", encoding="utf-8") as file:
            if request.param == "jsonl":
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows(rows)
        return read_questions(path, **options)

    return read


def right_texts(question):
    return [question.choices[index] for index in (question.answer, *question.other_answers)]


@pytest.mark.parametrize(
    ("word", "asked"),
    [("cause", "What was the cause?"), ("effect", "What happened as a result?"), ("Why?", "Why?")],
)
def test_a_premise_is_asked(read, caplog, word, asked):
    row = {"premise": "The ice cracked.", "question": word, "choice1": "x", "choice2": "y"}
    assert read(row | {"label": 0}) == [Question(f"The ice cracked.\n\n{asked}", ("x", "y"), 0)]
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [STORY, "It rained all day.", ["Ann: Is it far?", "Bo: Not so far."], "嵐の前に船は港を出た。"],
)
def test_long_text_that_is_left_out_draws_a_warning(read, caplog, text):
    read({"story": text, "question": "When?", "A": "x", "B": "y", "answer": "A"})
    assert "`story` holds long text" in caplog.text
    assert "--columns context=story" in caplog.text


def test_naming_the_context_settles_the_warning(read, caplog):
    row = {"story": STORY, "passage": "Once.", "question": "When?", "A": "x", "B": "y", "key": "A"}
    row |= {
        "subject": "high_school_government_and_politics_of_ferries",
        "file": "All of my notes.md",
    }
    assert read(row, columns=["context=passage,story"])[0].stem == f"Once.\n\n{STORY}\n\nWhen?"
    assert read(row, columns=["context="])[0].stem == "When?"
    assert not caplog.text


@pytest.mark.parametrize(
    "wrong",
    [
        ("tin; lead; zinc", "salt"),
        ("tin|lead|zinc", "salt"),
        ("tin\nlead\nzinc", "salt"),
        (["tin", "lead", "zinc"], ["salt"]),
        ("['tin' 'lead'\n 'zinc']", "['salt']"),  # an array, as pandas saves it
    ],
)
def test_a_cell_of_wrong_answers_gives_a_choice_for_each(read, wrong):
    rows = [
        {"Question": "Q?", "Best Answer": "gold", "Correct Answers": "gold; Au"}
        | {"Incorrect Answers": cell}
        for cell in wrong
    ]
    first, second = read(*rows)
    assert sorted(first.choices) == ["gold", "lead", "tin", "zinc"]
    assert sorted(second.choices) == ["gold", "salt"]
    assert right_texts(first) == right_texts(second) == ["gold"]
    assert right_texts(read(*rows, columns=["answer=Correct Answers"])[1]) == ["gold", "Au"]


@pytest.mark.parametrize(
    ("cells", "columns", "message"),
    [
        ({"wrong answers": "tin, lead"}, [], "one answer or several"),
        ({"wrong": "tin; lead"}, [], "several choices"),
        ({"foils": "tin, lead"}, ["distractors=foils"], "several choices"),
        ({"wrong answers": "tin; lead"}, ["choices=answer,wrong answers"], "several choices"),
    ],
)
def test_a_doubtful_list_is_never_one_choice(read, cells, columns, message):
    with pytest.raises(InputError, match=message):
        read({"question": "Q?", "answer": "gold"} | cells, columns=columns)


def test_a_wrong_choice_may_be_punctuated_like_the_right_one(read):
    [question] = read({"question": "Q?", "correct": "a = 1; b = 2", "wrong": "a = 2; b = 1"})
    assert sorted(question.choices) == ["a = 1; b = 2", "a = 2; b = 1"]


@pytest.mark.parametrize("answers", [(True, False), ("TRUE", "false")])
def test_boolean_answers_make_yes_no_questions(read, answers):
    rows = [{"question": "is tin soft", "answer": answer} for answer in answers]
    assert read(*rows) == [Question("is tin soft", ("Yes", "No"), n) for n in (0, 1)]
    assert [q.answer for q in read(*(row | {"choices": ["no", "yes"]} for row in rows))] == [1, 0]
    assert read(*rows, columns=["choices="])[1].aliases == ("No",)


def test_a_question_that_asks_for_true_or_false_keeps_those_words(read):
    [question] = read({"question": "True or false: tin is a gas.", "answer": False})
    assert (question.choices, question.answer) == (("True", "False"), 1)


@pytest.mark.parametrize(
    "cells",
    [
        {"answer": ["Oslo", "Christiania"]},
        {"answers": "Oslo; Christiania"},
        {"answer": "Oslo", "aliases": ["Christiania", "Oslo"]},
        {"answer": {"value": "Oslo", "aliases": ["Christiania"]}},
        {"answers": {"text": ["Oslo", "Oslo", "Christiania"], "answer_start": [1, 1, 9]}},
    ],
)
def test_a_short_answer_may_have_aliases(read, cells):
    expected = Question("Q?", completion="Oslo", aliases=("Christiania",))
    assert read({"question": "Q?"} | cells) == [expected]


def test_an_answer_that_only_looks_like_a_list_stays_whole(read):
    rows = [{"question": "Q?", "answer": answer} for answer in ("['a', 'b']", "[1, 2]", "x; y")]
    assert [q.completion for q in read(*rows)] == [row["answer"] for row in rows]
    assert read(rows[0], columns=["answer_text=answer"])[0].completion == "['a', 'b']"
    assert read(rows[1] | {"A": "[2, 1]", "B": "[1, 2]"})[0].answer == 1


@pytest.mark.parametrize("answer", [["A", "C"], [0, 2], ["x", "z"], [1, 0, 1], [True, False, True]])
def test_several_choices_may_be_right(read, answer):
    [question] = read({"question": "Q?", "choices": ["x", "y", "z"], "answer": answer})
    assert right_texts(question) == ["x", "z"]


@pytest.mark.parametrize(
    ("cells", "right"),
    [
        ({"mc1_targets": {"choices": ["tin", "", "air"], "labels": [0, 0, 1]}}, ["air"]),
        ({"mc2_targets": {"choices": ["tin", "air"], "labels": [1, 1]}}, ["tin", "air"]),
        ({"target_scores": {"tin": 0, "air": 1.0}, "target": "a gas"}, ["air"]),
        ({"options": {"tin": False, "air": True}}, ["air"]),
    ],
)
def test_choices_may_be_marked_right_or_wrong(read, cells, right):
    [question] = read({"question": "Q?"} | cells)
    assert (question.choices, right_texts(question)) == (("tin", "air"), right)


def test_marks_must_show_a_right_choice(read):
    with pytest.raises(InputError, match="at least one must be 1"):
        read({"question": "Q?", "mc1_targets": {"choices": ["x", "y"], "labels": [0, 0]}})


@pytest.mark.parametrize(
    "text",
    [
        "Is plan (A) wet?\n (A) ash\n (B) rain",
        "Is plan (A) wet?\n\nChoices:\n (A) ash\n (B) rain\n\nAnswer:",
        "Is plan (A) wet?\nOptions:\nA. ash\nB. rain",
        "Is plan (A) wet? a) ash b) rain",
    ],
)
@pytest.mark.parametrize("answer", [{"answer_matching_behavior": " (B)"}, {"target": "rain"}])
def test_choices_may_be_written_in_the_question(read, text, answer):
    assert read({"question": text} | answer) == [Question("Is plan (A) wet?", ("ash", "rain"), 1)]


@pytest.mark.parametrize(
    ("text", "answer"),
    [("Add these.\nA. 20\nB. 22", "42"), ("Pick.\nA. ash\nB. rain\nThen say why.", "B")],
)
def test_a_lettered_list_is_not_always_the_choices(read, text, answer):
    assert read({"question": text, "answer": answer}) == [Question(text, completion=answer)]


def test_a_number_after_a_lettered_list_is_a_position_only_if_said_to_be(read, caplog):
    row = {"question": "How many are wet?\nA. ash\nB. rain", "answer": 1}
    assert read(row)[0].completion == "1"
    assert "pass --answer-base" in caplog.text
    assert read(row, answer_base=0) == [Question("How many are wet?", ("ash", "rain"), 1)]


def test_a_row_without_the_choices_that_the_others_list_is_named(read):
    rows = [{"question": text, "answer": "A"} for text in ["Q? (A) x (B) y"] * 2 + ["Q?"]]
    with pytest.raises(InputError, match=r"line [34]: .* lettered choices"):
        read(*rows)


def test_a_column_with_no_name_draws_a_warning(tmp_path, caplog):
    (tmp_path / "quiz.csv").write_text(",question,A,B,,answer\n0,Q?,x,y,,A\n1,R?,x,y,z,A\n")
    read_questions(tmp_path / "quiz.csv")
    assert "line 3: a column has no name" in caplog.text


@pytest.mark.skipif(not CASES.is_dir(), reason="no shared/cases beside the repository")
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("premise.jsonl", [(2, 0), (2, 1)]),
        ("booleans.jsonl", [(2, 0), (2, 1)]),
        ("targets.jsonl", [(2, 0)]),
        ("inline.jsonl", [(2, 0)]),
        ("aliases.jsonl", [(0, None)]),
    ],
)
def test_sample_files(name, shapes):
    questions = read_questions(CASES / name)
    assert [(len(question.choices), question.answer) for question in questions] == shapes
    assert all(" " in question.stem for question in questions)
