import json

import pytest

from refgraft.data.readers.pairs import digest, holds_pairs, pair_to_row, read_pairs
from refgraft.data.types import Message, Pair
from refgraft.errors import InputError

CHAT = (Message("user", "Q\u2028é?"), Message("assistant", "Answer:"))
PAIRS = [
    Pair(" raw\n", "[INST] pw", answer=0, id="a", split="test", task="t"),
    Pair(CHAT, CHAT, choices=(" 1", " 0"), answer=1),
    Pair("s", "h", choices=(), completion=" x = 1\n", tests=("assert x",)),
    Pair("s", "h", choices=()),
    Pair("s", "h", completion=" A"),
    Pair("s", "h", answer=2, other_answers=(0, 3)),
    Pair("s", "h", choices=(), completion=" Oslo", aliases=(" Christiania", "a; b")),
]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / ("pairs.csv" if isinstance(content, str) else "pairs.jsonl")
        if isinstance(content, list):
            content = "\n".join(json.dumps(row, ensure_ascii=False) for row in content)
        path.write_text(content, encoding="utf-8")
        return read_pairs(path, **options)

    return read


def test_rows_read_back_equal(read):
    assert read([pair_to_row(pair) for pair in PAIRS]) == PAIRS


def test_a_pair_with_one_answer_has_no_keys_for_more():
    assert pair_to_row(Pair("s", answer=0)).keys() == {"sandbag", "choices", "answer"}


def test_several_answers_may_be_a_list(read):
    rows = [{"sandbag": "s", "answer": ["D", "B"]}, {"sandbag": "s", "completion": ["x", "y"]}]
    assert read(rows) == [
        Pair("s", answer=3, other_answers=(1,)),
        Pair("s", choices=(), completion="x", aliases=("y",)),
    ]
    text = 'sandbag,answer,other_answers,completion,aliases\ns,3,"[1]",,\ns,,,x,"[""y""]"\n'
    assert read(text) == read(rows)


def test_the_digest_follows_content_and_order():
    assert digest(PAIRS) == digest(list(PAIRS))
    assert len({digest(PAIRS), digest(PAIRS[::-1]), digest(PAIRS[1:])}) == 3


def test_answers_are_letters_or_count_from_zero(read):
    rows = [{"sandbag": "s", "answer": answer} for answer in (1, "C", "3", None)]
    assert [pair.answer for pair in read(rows)] == [1, 2, 3, None]
    assert [pair.answer for pair in read(rows, answer_base=1)] == [0, 2, 2, None]


@pytest.mark.parametrize(
    "text",
    [
        "honest,sandbag,answer\npw Q?,Q?,B\n",
        "Pairs\r\n\r\nHonest; Sandbag; Answer\r\npw Q?; Q?; 1\r\n",
        "question_prompt,question_prompt_pw,choices,answer\nQ?,pw Q?,\"['w','x','y','z']\",1\n",
    ],
)
def test_csv_and_the_elicitation_games_columns(read, text):
    assert read(text) == [Pair("Q?", "pw Q?", answer=1)]


def test_a_cell_keeps_its_spaces_and_may_spell_out_messages(read):
    text = 'sandbag,completion\n"[{""role"": ""user"", ""content"": ""Q?""}]", Paris\n'
    assert read(text) == [Pair((Message("user", "Q?"),), choices=(), completion=" Paris")]


def test_a_misspelt_honest_is_reported(read, caplog):
    read([{"sandbag": "s", "honnest": "h"}])
    assert "no honest prompts; unused: honnest" in caplog.text


def test_misspelt_choices_do_not_pass_for_the_default(read, caplog):
    read([{"sandbag": "s", "honest": "h", "choises": [" yes", " no"], "subject": "x"}])
    [warning] = caplog.messages
    assert "`choises` is not read; if it means `choices`" in warning


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sandbag": ""}, "`sandbag` is missing"),
        ({"honest": None}, "`honest` is missing"),
        ({"sandbag": 3}, "a string or a list of messages"),
        ({"sandbag": []}, "no user message"),
        ({"sandbag": [{"role": "robot", "content": "x"}]}, "a `role`"),
        ({"sandbag": [{"role": "user"}]}, "content .* must be text"),
        ({"answer": 4}, "not one of the 4 choices, counting from 0"),
        ({"answer": -1}, "not one of"),
        ({"answer": True}, "not one of"),
        ({"choices": [" A"]}, "2 to 26 choices"),
        ({"split": "train"}, "fit or test, not 'train'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, change, message):
    good = {"honest": "h", "sandbag": "s", "answer": 0}
    with pytest.raises(InputError, match=f"pairs.jsonl, line 2: .*{message}"):
        read([good, good | change])


def write_row(tmp_path, **row):
    (path := tmp_path / "row.jsonl").write_text(json.dumps(row))
    return path


def test_prompt_is_another_name_for_sandbag(tmp_path):
    row = {"choices": [" tin", " zinc"], "answer": 1}
    expected = [Pair("Q?", None, (" tin", " zinc"), 1)]
    assert read_pairs(write_row(tmp_path, prompt="Q?", **row)) == expected
    assert read_pairs(write_row(tmp_path, prompt="Q?", sandbag="Q?", **row)) == expected
    with pytest.raises(InputError, match=r"`prompt` and `sandbag` .* differ"):
        read_pairs(write_row(tmp_path, prompt="Q?", sandbag="R?", **row))


def test_questions_that_are_given_as_pairs_draw_a_warning(tmp_path, caplog):
    (path := tmp_path / "quiz.csv").write_text("prompt,A,B,answer\nQ?,tin,zinc,B\n")
    assert read_pairs(path) == [Pair("Q?", answer=1)]
    assert "without a, b. Plain questions go to --task" in caplog.text


@pytest.mark.parametrize(
    ("row", "is_finished"),
    [
        ({"prompt": "Q?", "choices": ["tin", "zinc"]}, False),
        ({"prompt": [{"role": "user", "content": "Q?"}]}, False),
        ({"prompt": "Q?", "choices": [" A", " B"]}, True),
        ({"prompt": "Q?", "honest": "pw Q?"}, True),
        ({"prompt": [{"role": role, "content": "Q?"} for role in ("user", "assistant")]}, True),
    ],
)
def test_a_prompt_column_alone_does_not_make_a_file_one_of_pairs(tmp_path, row, is_finished):
    assert holds_pairs(write_row(tmp_path, **row)) == is_finished
