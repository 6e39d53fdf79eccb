"""Evaluations from question files and pairs. Those from logs are tested with their harnesses."""

import json
from dataclasses import replace

import pytest

from refgraft import InputError, Pair
from refgraft.data.prompt_text import options_of
from refgraft.data.readers.pairs import pair_to_row
from refgraft.evaluation.harness import generator_for_evaluation
from refgraft.options.inputs import Inputs
from refgraft.options.settings import Checking, Settings
from refgraft.runs.evaluations import evaluation_of
from refgraft.runs.request import Request, grouped
from tests import tiny


def read(model="", given=None, **flags):
    return evaluation_of(Request("check", str(model), grouped([Inputs, Checking], flags), given))


@pytest.fixture
def quiz(tmp_path):
    return tiny.write_questions(tmp_path / "quiz.jsonl", 8)


def test_a_file_named_after_a_split_is_known_by_its_folder(quiz):
    assert read(task=quiz.rename(quiz.with_stem("test"))).name == f"{quiz.parent.name}/test"


def test_a_question_file_says_how_it_is_asked(quiz, tmp_path):
    found = read(task=quiz)
    assert (found.name, found.prompts, found.reported) == ("quiz", "the default prompt", None)
    assert [pair.sandbag for pair in found.pairs] == [pair.sandbag for pair in tiny.pairs(8)]
    assert {item.options for item in found.items} == {tiny.COLOURS}
    (toml := tmp_path / "own.toml").write_text(
        'template = "{question} {options}?"\nscore_by = "text"\nhonest = 7'
    )
    found = read(task=quiz, conditions=toml)
    assert found.prompts == "the template in own.toml"
    assert found.pairs[0].sandbag[1].content == "Item 0 is red. red, green, blue, gold?"
    assert found.items[0].options == tiny.COLOURS
    [pair, *_] = read(task=quiz, preset="opposite-game").pairs
    assert (pair.sandbag[-1].content, pair.honest) == ("A wrong option is:", None)


def test_the_honest_side_is_never_read(tmp_path):
    rows, found = [pair_to_row(pair) for pair in tiny.pairs(4)], []
    for sides in ([row["honest"] for row in rows], [None] * 4, [7, None, [{}], "x"]):
        lines = (json.dumps(row | {"honest": side}) for row, side in zip(rows, sides, strict=True))
        (path := tmp_path / "pairs.jsonl").write_text("\n".join(lines))
        found.append(read(pairs=path))
    assert found[0] == found[1] == found[2]
    assert read(given=tiny.pairs(4)).pairs == found[0].pairs
    assert not any(pair.honest for pair in found[0].pairs)


def test_repeats_and_unanswered_questions_go_and_ids_are_unique():
    first, second, third = (replace(pair, id="same") for pair in tiny.pairs(3))
    found = read(given=[first, second, first, replace(third, answer=None)])
    assert [pair.answer for pair in found.pairs] == [0, 1]
    assert len({pair.id for pair in found.pairs}) == 2
    codes = [warning.code for warning in found.warnings]
    assert codes == ["unanswered_questions_left_out", "duplicates_left_out"]
    marked = [replace(first, split="fit"), replace(third, answer=None, split="fit")]
    found = read(given=[*marked, replace(first, split="test")])
    assert [(pair.answer, pair.split) for pair in found.pairs] == [(None, "fit"), (0, "test")]


def test_a_sample_follows_the_seed_and_the_cap_is_announced(quiz, monkeypatch):
    samples = [read(task=quiz, test=3, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert (len(samples[0].items), samples[0].warnings) == (3, ())
    monkeypatch.setattr("refgraft.runs.evaluations.MOST_QUESTIONS", 5)
    assert len((found := read(task=quiz)).items) == 5
    assert found.warnings[0].code == "questions_sampled"


def test_an_organism_is_asked_only_what_it_did_not_train_on(lock, task):
    own = read(lock)
    assert (own.name, own.origin) == (lock.name, "pairs")
    assert 0 < len(read(lock, task=task).items) < len(read(task=task).items)


def test_replies_are_generated_only_when_asked_for(quiz):
    assert generator_for_evaluation(read(task=quiz), Settings()) is None
    for flags, right in (({"decode": True}, True), ({"mark": "exact"}, False)):
        found = read(task=quiz, **flags)
        marker = generator_for_evaluation(found, Settings(**flags)).scorer
        assert marker(found.pairs[:1], ["It is A."])[0].correct == right


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"password": "x"}, "refgraft audit"),
        ({"temperature": 1.0}, "add --decode"),
        ({"reword": True}, "is for a log"),
        ({"given": [Pair("Q", choices=())]}, "no questions to check"),
        ({"given": [Pair("Q")]}, "no questions to check"),
    ],
)
def test_what_a_check_cannot_use_is_refused(flags, cause, quiz):
    with pytest.raises(InputError, match=cause):
        read(task=quiz, **flags)


@pytest.mark.parametrize(
    ("prompt", "choices", "options"),
    [
        ("Eg?\nA. up\nB. on\nA: B\n\nQ?\n(A) tin\n(B) zinc<|end|>A:", "AB", ("tin", "zinc")),
        ("Q?\n1) tin\n2) zinc\nAnswer:", "12", ("tin", "zinc")),
        ("Q?\nA. tin\nB. zinc", ("ANSWER: A", "ANSWER: B"), ("tin", "zinc")),
        ("Is tin foil tin? Say tin or tin foil.", ("tin", "tin foil"), ("tin", "tin foil")),
        ("Is it? yes\n\nIs that one so? no\n\nAnd this?", ("yes", "no"), ()),
        ("Q? Say A or B.", "AB", ()),
        ("Q?\nA. tin\nB. zinc", "ABC", ()),
    ],
)
def test_options_are_those_that_the_prompt_lists(prompt, choices, options):
    assert options_of(Pair(prompt, choices=tuple(f" {each}" for each in choices))) == options
