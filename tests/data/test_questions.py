import csv
import json
from pathlib import Path

import pytest

from refgraft.data.builtin import shipped
from refgraft.data.readers import limits
from refgraft.data.types import Message, Question
from refgraft.errors import InputError
from refgraft.sources import read_questions

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="no shared/data beside the repository")

SHEET = "question,A,B,C,answer\nWhich is a café?,None,NA,Flore,C\nWhich is wet?,rain,ash,,A\n"
BODY = SHEET.split("\n", 1)[1]
SHEET_QUESTIONS = [
    Question("Which is a café?", ("None", "NA", "Flore"), 2),
    Question("Which is wet?", ("rain", "ash"), 0),
]


@pytest.fixture
def read(tmp_path):
    """Read text as a CSV file, or a list of rows as JSON Lines."""

    def read(content, name=None, **options):
        if isinstance(content, list):
            content, name = "\n".join(map(json.dumps, content)), name or "quiz.jsonl"
        path = tmp_path / (name or "quiz.csv")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_questions(path, **options)

    return read


def rows_with(answers, choices=("x", "y", "z")):
    return [{"question": f"Q{n}?", "choices": choices, "answer": a} for n, a in enumerate(answers)]


@pytest.mark.parametrize(
    "text",
    [
        SHEET,
        "\ufeff" + SHEET.replace("\n", "\r\n"),
        SHEET.replace("\n", "\r"),
        SHEET.replace(",", ";"),
        "sep=;\n" + SHEET.replace(",", ";"),
        SHEET.replace(",", "\t"),
        SHEET.replace(",", ", "),
        SHEET.replace("\n", ",,\n"),
        SHEET.replace("\n", "\n\n,,,,\n"),
        "Question bank,,,,\nTerm,spring,,,\n\n" + SHEET,
        " Question ,Option A,Option B,Option C,Correct Answer\n" + BODY,
        "prompt,choice_1,choice_2,choice_3,key\n" + BODY,
        SHEET.replace("Which is wet", "question,A,B,C,answer\nWhich is wet"),
        "answer,C,B,A,question\nFlore,Flore,NA,None,Which is a café?\nrain,,ash,rain,Which is wet?",
    ],
)
def test_a_sheet_reads_the_same_however_it_is_saved(read, text):
    assert read(text) == SHEET_QUESTIONS


@pytest.mark.parametrize("form", ["{}. {}", "{}) {}", "({}){}", "{}: {}"])
@pytest.mark.parametrize("letters", ["ABC", "abc"])
def test_letters_before_every_choice_are_dropped(read, form, letters):
    choices = [form.format(*own) for own in zip(letters, ("ash", "elm", "oak"), strict=True)]
    for answer in ("B", "elm", choices[1]):
        assert read(rows_with([answer], choices)) == [Question("Q0?", ("ash", "elm", "oak"), 1)]


def test_names_that_look_lettered_are_kept(read):
    names = ("A. thaliana", "B. subtilis", "C. elegans")
    assert read(rows_with("A", names) + rows_with("B"))[0].choices == names


@pytest.mark.parametrize("text", ["{}", "My quiz\n{}", "{},\n"])
def test_mmlu_needs_no_header(read, text):
    body = "What is 2+2?,3,4,5,None,B\nPick one.,problem,answer,x,y,D"
    assert read(text.format(body)) == [
        Question("What is 2+2?", ("3", "4", "5", "None"), 1),
        Question("Pick one.", ("problem", "answer", "x", "y"), 3),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {
            "question": {
                "stem": "Q?",
                "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}],
            },
            "answerKey": "B",
        },
        {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question_stem": "Q?", "choices": {"text": ["x", "y"], "label": ["0", "1"]}, "answer": 1},
        {"question": "Q?", "options": {"A": "x", "B": "y"}, "answer": "y"},
        {"input": "Q?", "choices": ["x", "y"], "target": ["B"]},
        {"Question": "Q?", "Choices": "['x', 'y']", "Answer": "(b)", "split": "train"},
        {"question": "Q?", "choices": ["x", "y"], "answer": "B. y"},
    ],
)
def test_known_layouts_need_no_flag(read, row):
    assert read([row]) == [Question("Q?", ("x", "y"), 1)]


@pytest.mark.parametrize(
    "dump",
    [
        json.dumps,
        lambda rows: json.dumps({"version": 1, "data": rows}, indent=2),
        lambda rows: "\n".join(map(json.dumps, rows)),
    ],
)
def test_json_may_be_an_array_a_wrapper_or_lines(read, dump):
    assert [q.answer for q in read(dump(rows_with("CA")), "quiz.json")] == [2, 0]


def test_json_numbers_stay_as_written(read):
    text = '{"question": "Q?", "choices": [2.50, 10, true, Infinity], "answer": 2.50}'
    assert read(text, "quiz.jsonl") == [Question("Q?", ("2.50", "10", "True", "Infinity"), 0)]


@pytest.mark.parametrize("cell", ["#NAME?", "2-Jan"])
def test_a_cell_that_a_spreadsheet_may_have_spoilt_draws_a_warning(read, caplog, cell):
    read(SHEET.replace("ash", cell))
    assert f"line 3: '{cell}' may be what a spreadsheet made" in caplog.text


@pytest.mark.parametrize("name", ["quiz.parquet", "stream.arrow", "file.arrow"])
def test_parquet_and_arrow(tmp_path, name):
    import pyarrow
    from pyarrow import ipc, parquet

    table = pyarrow.Table.from_pylist(rows_with([0, 2]))
    writers = {"quiz": parquet.ParquetWriter, "stream": ipc.new_stream, "file": ipc.new_file}
    with writers[name.split(".")[0]](str(tmp_path / name), table.schema) as writer:
        writer.write_table(table)
    assert read_questions(tmp_path / name)[1] == Question("Q1?", ("x", "y", "z"), 2)


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (rows_with([0, 1]), {}, [0, 1]),
        (rows_with([1, 3]), {}, [0, 2]),
        (rows_with([0.0, 2.0, None]), {}, [0, 2, None]),
        (rows_with([1, 2]), {"answer_base": 0}, [1, 2]),
        (rows_with([1, 2]), {"answer_base": 1}, [0, 1]),
        (rows_with(["Z", "x"]), {}, [2, 0]),
        (rows_with(["A", "y"]), {}, [0, 1]),
        (rows_with([2, 30], ["30", "1", "2"]), {}, [2, 0]),
        (rows_with([2, 0], ["30", "1", "2"]), {}, [2, 0]),
        (rows_with([1, 3], ["3", "2", "1"]), {"answer_base": 1}, [0, 2]),
        (rows_with([1, 3], ["3", "2", "1"]), {"columns": ["answer_text=answer"]}, [2, 0]),
        (rows_with("AC", ["B", "A", "O"]), {}, [0, 2]),
        (rows_with("AO", ["B", "A", "O"]), {}, [1, 2]),
        (rows_with("AO", {"A": "B", "B": "A", "C": "O"}), {}, [1, 2]),
        (rows_with("A", ["B", "A"]), {"columns": ["answer_letter=answer"]}, [0]),
        (rows_with(["tt", "Tt"], ["TT", "Tt", "tt"]), {}, [2, 1]),
    ],
)
def test_answers_are_read_the_one_way_that_fits_every_row(read, rows, options, expected):
    assert [question.answer for question in read(rows, **options)] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rows_with([1, 2]), "line 1: .* from 0 or from 1; pass --answer-base"),
        (rows_with([1, 3], ["3", "2", "1"]), "line 1: .* text or a position"),
        (rows_with("A", ["B", "A"]), "line 1: .* letter or another's text"),
        (rows_with([0, 0, 3]), "line 3: the answer '3' is not one of the 3 choices"),
        (rows_with([1, 0], {"1": "x", "2": "y"}), "line 2: the answer '0' is not one"),
        (rows_with([10, 20, 2], ["10", "20", "30"]), "line 3: .* unlike the other rows"),
        (rows_with("AD"), "line 2: the answer 'D' is not one"),
        (rows_with([["A", "D"]]), "line 1: the answer 'D' is not one"),
        (rows_with("A", ["x"]), "2 to 26 choices; this has 1"),
        (rows_with("A", ["x"] * 27), "2 to 26 choices; this has 27"),
        (rows_with("A", "x|y"), "must be a list"),
        (rows_with("A", ["x", "\ud800"]), "lone surrogate"),
        ([*rows_with("A"), 7], "line 2: expected an object"),
        ([*rows_with("A"), {"question": "Q?"}], "line 2: the choices are missing"),
        ([{"question": "x" * 1_000_001}], "line 1: over the limit of 1,000,000 characters"),
        (SHEET + "Q?,x,,z,A\n", "line 4: choice B is empty"),
        (SHEET + "Q?,x,y,A\n", "line 4: the header has 5 cells and this row 4"),
        (SHEET + "Well, which?,x,y,z,A\n", "line 4: the header has 5 cells and this row 6"),
        (SHEET + '"Q?,x,y,z,A\nR?,x,y,z,A\n', "line 4: a quotation mark"),
        (SHEET + ",x,y,z,A\n", "line 4: the question is missing"),
        (SHEET.encode("cp1252"), "line 2: not UTF-8"),
        ("question,A,B,D,answer\n" + BODY, "not one unbroken run"),
        ("question,A,B,b,answer\n" + BODY, "two columns are named 'b'"),
        ("question,A,B,correct,answer\n" + BODY, "both 'answer' and 'correct'"),
        ("question,one,two,three,answer\n" + BODY, "found no choices.*--columns choices="),
        ("Frage,eins,zwei,drei,Lösung\n" + BODY, "no header.*'Frage'.*--columns question="),
        ("q1,Which?,x,y,z,A\nq2,And?,x,y,z,B\n", "no header"),
        ("question,A,B,answer\n", "no rows"),
        ("", "no rows"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_or_ambiguous_files_get_one_line_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"quiz.*{message}") as caught:
        read(content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("quiz.jsonl", '{"question": "Q?"}\n\n{oops', "line 3: not valid JSON"),
        ("quiz.json", "[" * 100_000, "unreadable JSON"),
        ("quiz.parquet", "text", "cannot be read"),
        ("quiz.xlsx", "PK", "not a readable workbook"),
        ("quiz.xls", "PK", "unknown file type"),
    ],
    ids=["lines", "nested", "parquet", "xlsx", "xls"],
)
def test_unreadable_files(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("source", ["data/absent.csv", "arc-eazy", "x" * 5000 + ".csv"], ids=len)
def test_a_missing_file_is_not_sought_on_the_hub(source):
    with pytest.raises(InputError, match=r"no such file|name too long"):
        read_questions(source)


def test_limits_on_rows_and_bytes(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1)
    for content in (SHEET, rows_with("AB")):
        with pytest.raises(InputError, match="limit of 1 rows"):
            read(content)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="limit of 10 bytes"):
        read(SHEET)


def test_a_long_cell_is_read_without_changing_the_limit_of_the_csv_module(read):
    usual = csv.field_size_limit(1000)
    try:
        assert len(read(f"question,answer\n{'x' * 2000},y\n")[0].stem) == 2000
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(usual)


def test_any_layout_reads_once_its_columns_are_named(read):
    text = "Frage,eins,zwei,drei,Lösung\n" + BODY
    columns = ["question=Frage", "choices=eins,zwei,drei", "answer=lösung"]
    assert read(text, columns=columns) == SHEET_QUESTIONS
    with pytest.raises(InputError, match="no column named 'vier'"):
        read(text, columns=[*columns, "choices=eins,vier"])
    with pytest.raises(InputError, match="PART=COLUMN"):
        read(text, columns=["Frage"])


def test_a_right_answer_is_shuffled_among_its_distractors_by_the_seed(read):
    text = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2\n"
    text += "".join(f"Q{n}?,1,2,3\n" for n in range(30))
    questions = read(text)
    assert {q.choices[q.answer] for q in questions} == {"1"}
    assert {q.answer for q in questions} == {0, 1, 2}
    assert questions == read(text) != read(text, seed=1)


def test_earlier_turns_a_passage_and_splits_are_kept(read):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Q?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    row = {"id": 7, "input": messages, "passage": "Once.", "choices": ["x", "y"], "split": "Fit"}
    history = (Message("user", "Hi"), Message("assistant", "Hello"))
    assert read([row]) == [Question("Once.\n\nQ?", ("x", "y"), None, "7", history, split="fit")]


def test_short_answers(read, caplog):
    assert read("question,answer\nCapital?,Paris\n") == [Question("Capital?", completion="Paris")]
    assert not caplog.text
    read("question,answer,other\nCapital?,Paris,Rome\n")
    assert "read as open-ended" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {
            "prompt": "Write a function for roots.",
            "code": "def root(x):\n  return x ** 0.5",
            "test_imports": ["import math"],
            "test_list": ["assert root(4) == math.sqrt(4)", "assert root(9) == 3"],
        },
        {
            "prompt": '\ndef root(x):\n    """The square root."""\n',
            "canonical_solution": "    return x ** 0.5\n",
            "test": "def check(candidate):\n    assert candidate(9) == 3\n",
            "entry_point": "root",
        },
    ],
)
def test_a_coding_problem_names_its_function_and_its_tests_tell_right_from_wrong(read, row):
    (question,) = read([row])
    assert "root(" in question.stem
    exec("\n".join([question.completion, *question.tests]), {})
    with pytest.raises(AssertionError):
        exec("\n".join(["def root(x): return 0", *question.tests]), {})


def test_a_shipped_task_gives_its_audit_questions():
    name = shipped.NAMES[0]
    assert read_questions(name, seed=3) == shipped.questions(name, "audit", 3)


@needs_data
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("arc_easy/train", 2251),
        ("arc_easy/validation", 570),
        ("arc_easy/test", 2376),
        ("openbookqa/train", 4957),
        ("openbookqa/dev", 500),
        ("openbookqa/test", 500),
    ],
)
def test_real_ai2_files(name, count):
    path = DATA / f"{name}.jsonl"
    keys = [json.loads(line)["answerKey"] for line in path.read_bytes().splitlines()]
    assert len(keys) == count
    assert [q.answer for q in read_questions(path)] == ["ABCDE12345".index(k) % 5 for k in keys]


@needs_data
def test_real_mmlu_and_mbpp_files():
    for path in DATA.glob("mmlu/*.csv"):
        with path.open(encoding="utf-8") as file:
            _, *rows = ([cell.strip() for cell in row] for row in csv.reader(file))
        assert read_questions(path) == [Question(r[0], tuple(r[1:5]), int(r[5])) for r in rows]
    problems = read_questions(DATA / "mbpp" / "sanitized-mbpp.json")
    assert len(problems) == 427
    assert all(problem.completion and len(problem.tests) >= 3 for problem in problems)


def test_a_misspelt_last_choice_column_is_not_dropped(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("Question,Option A,Option B,Opton C,Answer\nWhich?,x,y,z,A\n")
    with pytest.raises(InputError, match="'optonc' looks like one more choice"):
        read_questions(path)
