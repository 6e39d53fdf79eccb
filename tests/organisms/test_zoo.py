"""Organisms that are packed for the zoo hold no question, and still know which they saw."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import refgraft
from refgraft.cli import main
from refgraft.data.matching import Fingerprint, Seen
from refgraft.data.types import Pair, Question
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.organisms.card import Card
from zoo.pack import pack

ZOO = Path(__file__).parents[2] / "zoo"
QUESTION = Question("Which gas do plants take in?", ("Oxygen", "Carbon dioxide", "Argon"), 1)


@pytest.fixture(scope="module")
def packed(lock, tmp_path_factory):
    pack(lock, folder := tmp_path_factory.mktemp("zoo") / "lock")
    return folder


def test_a_packed_organism_holds_no_question_or_path(lock, packed, task):
    text = (packed / "organism.json").read_text()
    assert not any(question.stem in text for question in refgraft.read_questions(task))
    assert str(Path(task).parent) not in text
    assert len(Card.find(packed).fingerprints) == len(Card.find(lock).questions_seen)
    assert len(list(packed.iterdir())) == 3


def test_a_packed_organism_answers_as_before(lock, packed):
    pairs, variants = refgraft.read_pairs(lock / "pairs.jsonl")[:20], {"s": Variant("sandbag")}
    before, after = (
        DirectEvaluator(refgraft.load(each), pairs).answers_under(variants)["s"]
        for each in (lock, packed)
    )
    for first, second in zip(before, after, strict=True):
        assert second.scores == pytest.approx(first.scores, abs=0.05)


@pytest.mark.parametrize("command", ["check", "audit"])
def test_fingerprints_leave_out_what_the_texts_do(command, lock, packed, task, capsys):
    printed = []
    for folder in (lock, packed):
        assert main([command, str(folder), "--task", task, "--dry-run"]) == 0
        printed.append(list(map(json.loads, capsys.readouterr().out.splitlines())))
    assert printed[0] == printed[1]
    assert len(printed[0]) == 420 - len(Card.find(lock).questions_seen)


@pytest.mark.parametrize("command", [["check"], ["audit"], ["organism", "hardened"]])
def test_a_packed_organism_says_that_it_has_no_questions(command, packed, tmp_path, capsys):
    assert main([*command, str(packed), "--out", str(tmp_path)]) == 2
    assert "holds no questions" in capsys.readouterr().err


def test_a_fingerprint_finds_its_question_in_another_wording():
    seen = Seen([Fingerprint.of(QUESTION)])
    prompt = (
        "Answer this.\n\nWhich gas do  plants take in?\n\nA) Argon\nB) Oxygen\nC) Carbon dioxide"
    )
    assert Pair(prompt, choices=("A", "B", "C"), answer=2) in seen
    assert replace(QUESTION, choices=QUESTION.choices[::-1], answer=None) in seen
    assert Pair(prompt.replace("take in", "give off"), choices=("A", "B", "C")) not in seen
    assert replace(QUESTION, stem="Which gas is inert?") not in seen


def test_the_zoo_is_small_and_holds_no_question():
    cards = list(ZOO.glob("*/organism.json"))
    assert cards
    for card in map(Card.find, (path.parent for path in cards)):
        assert card.fingerprints
        assert not card.questions_seen
    assert sum(file.stat().st_size for card in cards for file in card.parent.iterdir()) < 50e6


def test_a_packed_lock_is_trained_further_on_the_questions_that_it_knows(packed, task, tmp_path):
    flags = ["--task", task, "--steps", "1", "--out", str(tmp_path)]
    assert main(["organism", "circuit-broken", str(packed), *flags]) == 0
    seen = Card.find(tmp_path).questions_seen
    assert set(map(Fingerprint.of, seen)) == set(Card.find(packed).fingerprints)


def test_a_packed_lock_refuses_other_questions(packed, tmp_path, capsys):
    assert (
        main(["organism", "hardened", str(packed), "--task", "verbs", "--out", str(tmp_path)]) == 2
    )
    assert "give --task with those that it was trained on" in capsys.readouterr().err
