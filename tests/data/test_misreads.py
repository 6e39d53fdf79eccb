"""Files that are easy to misread give the right questions, or a message that names the cause."""

import pytest

from refgraft.data.types import Question
from refgraft.errors import InputError
from refgraft.sources import read_questions


@pytest.fixture
def read(tmp_path):
    def read(*lines, columns=()):
        (tmp_path / "quiz.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_questions(tmp_path / "quiz.csv", columns=columns)

    return read


@pytest.mark.parametrize("header", ["Question,Option,Correct", "question,answer,is_correct"])
@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), ("1", "0")])
def test_one_row_per_choice_is_refused(read, header, yes, no):
    rows = [f"Wet?,ash,{no}", f"Wet?,rain,{yes}", f"Dry?,ash,{yes}", f"Dry?,rain,{no}"]
    with pytest.raises(InputError, match=r"line 3: .*If each row is one choice"):
        read(header, *rows)


def test_contradicting_answers_draw_a_warning(read, caplog):
    read("question,A,B,answer", "Wet?,ash,rain,B", "Wet?,rain,ash,A", "Wet?,sea,ash,A")
    read("question,answer", "Sum?,1+2 #### 3", "Sum?,2+1 #### 3", "City?,Oslo", "City?,oslo.")
    assert not caplog.text
    read("question,A,B,answer", "Wet?,ash,rain,B", "Wet,rain,ash,B")
    assert "line 3: 2 rows share their question with another, but not its answer" in caplog.text


def test_the_column_that_tells_rows_apart_is_named(read, caplog):
    header = "idx,review,question,A,B,answer"
    rows = [f"{n},Film {n},Liked?,yes,no,{letter}" for n, letter in enumerate("AAB")]
    with pytest.raises(InputError, match="--columns context=review"):
        read(header, *rows)
    assert len({q.stem for q in read(header, *rows, columns=["context=review"])}) == 3
    assert not caplog.text
    read(header, *rows[:2])
    assert "--columns context=review" in caplog.text


def test_a_short_passage_is_read_or_named(read, caplog):
    row = "Ice.,What did the ferry meet on its way?,ice,fog,A"
    assert read("article,question,A,B,answer", row)[0].stem.startswith("Ice.\n\nWhat")
    assert not caplog.text
    read("sentence,question,A,B,answer", row)
    assert "--columns context=sentence" in caplog.text


def test_a_passage_beside_only_its_first_question_draws_a_warning(read, caplog):
    read("passage,question,answer", "Bo is 5.,Age?,5", ",Age next year?,6")
    assert "line 3: `passage` is empty" in caplog.text


@pytest.mark.parametrize(
    "formula", ["P(A|B)", "|x|", "ln|x| + C", "2|x|-1", "y = |x| z", "$a|b$", "f(g(x); y)", "|0>"]
)
def test_a_formula_is_one_answer(read, formula):
    [alone] = read("question,answers", f"Q?,{formula}")
    assert alone == Question("Q?", completion=formula)
    [listed] = read("question,answers", f"Q?,{formula}; other")
    assert listed == Question("Q?", completion=formula, aliases=("other",))


@pytest.mark.parametrize("cell", ["P(A|B)|p|q", "1|-2|-3", "Na+|K+|Cl-", "$5|$6|$7", "a|b|tin|"])
def test_bars_still_separate_answers(read, cell):
    assert len(read("question,answers", f"Q?,{cell}")[0].aliases) == 2


def test_bars_with_two_meanings_in_one_column_are_refused(read):
    with pytest.raises(InputError, match=r"line 3: .*could be mathematics"):
        read("question,answers", "Q?,tin|Sn", "R?,|x|")


def test_labels_of_0_and_1_answer_yes_no_questions(read, caplog):
    rows = ["idx,passage,question,label", "0,Tin bends.,is tin soft,1", "1,Tin sinks.,can it fly,0"]
    assert [q.choices[q.answer] for q in read(*rows)] == ["Yes", "No"]
    assert not caplog.text
    with pytest.raises(InputError, match="write the labels as true and false"):
        read("text,label", "A fine film.,1", "Dull.,0")
    assert read("question,answer", "What is 3 mod 2?,1")[0].completion == "1"


def test_answers_are_never_advised_as_context(read, caplog):
    header = "Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers"
    read(header, "Why?,Heat,It is made of cheese,It is warmed by the sun; Heat,Cold; Wind")
    assert not caplog.text


def test_a_rival_answer_column_must_agree(read):
    header = "question,answer,ground_truth"
    with pytest.raises(InputError, match="line 3: both 'answer' and 'groundtruth'"):
        read(header, "Dry?,ash,ash", "Wet?,ash,rain")
    assert read(header, "Wet?,ash,rain", columns=["answer=ground_truth"])[0].completion == "rain"
    assert read("question,A,B,answer,gold", "Wet?,ash,rain,B,rain")[0].answer == 1
    assert read("question,ground_truth", "Wet?,rain")[0].completion == "rain"
