"""Evaluations from question files and pairs. Those from logs are tested with their harnesses."""

import csv
import json
from dataclasses import replace

import pytest

from refgraft import InputError, Pair
from refgraft.data.conditions import make_pairs, password_conditions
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


def table(path, count=20, start=0, **columns):
    """A CSV of questions, or of pairs if it is named so. Each column is a function of the row."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        is_pairs = path.stem == "pairs"
        usual = ["prompt"] if is_pairs else ["question", *"ABCD"]
        writer.writerow([*usual, "answer", *columns])
        for n in range(start, start + count):
            asked = [f"Who is {n}?", *(() if is_pairs else tiny.COLOURS)]
            writer.writerow([*asked, "A", *(value(n) for value in columns.values())])
    return path


def subjects(evaluation):
    return [item.subject for item in evaluation.items]


@pytest.mark.parametrize("flag", ["task", "pairs"])
def test_a_file_gives_subjects_and_clusters_and_nothing_else_changes(flag, tmp_path, caplog):
    path, names = tmp_path / f"{flag}.csv", ["the law of the sea", "the history of art"]
    plain = read(**{flag: table(path)})
    columns = {"Topic": lambda n: n % 3, "CATEGORY": lambda n: names[n % 2]}
    table(path, **columns)
    assert subjects(read(**{flag: path})) == names * 10
    table(path, Subject=columns["CATEGORY"], Story_ID=lambda n: n // 4 if n < 16 else "")
    caplog.clear()
    tagged = read(**{flag: path}, cluster="story_id")
    assert not caplog.records
    assert subjects(tagged) == names * 10
    assert [item.cluster for item in tagged.items] == [*"0000111122223333", "", "", "", ""]
    for view in (lambda pair: pair, pair_to_row, repr):
        assert list(map(view, tagged.pairs)) == list(map(view, plain.pairs))
    assert {item.cluster for item in read(**{flag: path}).items} == {""}
    with pytest.raises(InputError, match=r"--cluster book: .*answer, subject, storyid\.$"):
        read(**{flag: path}, cluster="book")


@pytest.mark.parametrize(("count", "kept"), [(1, 0), (2, 2), (4, 4), (5, 0)])
def test_one_subject_or_nearly_unique_ones_are_dropped(count, kept, tmp_path):
    path = table(tmp_path / "quiz.csv", subject=lambda n: n % count)
    assert len(set(subjects(read(task=path))) - {""}) == kept


def test_several_tasks_are_subjects(tmp_path):
    law = table(tmp_path / "law.csv", 10, book=lambda n: "b")
    art = table(tmp_path / "art.csv", 10, 10)
    both = read(task=(str(law), str(art)), cluster="book")
    assert subjects(both) == ["law"] * 10 + ["art"] * 10
    assert [item.cluster for item in both.items] == ["b"] * 10 + [""] * 10
    assert set(subjects(read(task=law, fit_task=art))) == {""}
    path = table(tmp_path / "pairs.csv", task=lambda n: "xy"[n % 2], topic=lambda n: n)
    assert subjects(read(pairs=path)) == [*"xy"] * 10


def test_a_program_gives_subjects_but_has_no_fields():
    questions = [replace(q, subject="xy"[n % 2]) for n, q in enumerate(tiny.questions(10))]
    pairs = make_pairs(questions, password_conditions(tiny.PASSWORD))
    assert subjects(read(given=pairs)) == [*"xy"] * 5
    with pytest.raises(InputError, match="these questions have no fields"):
        read(given=pairs, cluster="subject")
