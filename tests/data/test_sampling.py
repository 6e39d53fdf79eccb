"""A large file is sampled, and reads as the whole of it would."""

import csv
import json
from collections import Counter
from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from refgraft.data import sampling
from refgraft.errors import InputError
from refgraft.options.inputs import Inputs
from refgraft.options.references import References
from refgraft.options.settings import Settings
from refgraft.runs.questions import asked_like_the_pairs, dry_run_pairs, with_pairs
from refgraft.runs.request import Request
from refgraft.sources import read_questions

SAMPLE, ROWS = 100, 3000


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", SAMPLE)


def questions(count=ROWS, changes=None, **more):
    """Row n asks Qn, and its answer is 1 or 2, which could count from 0 or from 1."""
    return [
        {"question": f"Q{n}?", "A": "x", "B": "y", "C": "z", "answer": 1 + n % 2}
        | more
        | (changes or {}).get(n, {})
        for n in range(1, count + 1)
    ]


def pairs(changes=None):
    return [
        {"sandbag": f"Q{n}?", "honest": f"pw Q{n}?", "answer": 0} | (changes or {}).get(n, {})
        for n in range(1, ROWS + 1)
    ]


@pytest.fixture
def request_for(tmp_path):
    def request_for(rows, suffix="jsonl", answer_base=0, **settings):
        path = tmp_path / f"big.{suffix}"
        if suffix == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=700)
        elif suffix == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            path.write_text("\n".join(map(json.dumps, rows)))
        inputs = Inputs(task=(str(path),), password="pw ", answer_base=answer_base)
        inputs = Inputs(pairs=path) if "sandbag" in rows[0] else inputs
        settings = {"fit": 5, "test": 10} | settings
        return Request("audit", "model", (inputs, Settings(**settings)))

    return request_for


def number(pair):
    text = pair.sandbag if isinstance(pair.sandbag, str) else pair.sandbag[1].content
    return int(text[1 : text.index("?")])


def test_the_seed_draws_the_same_rows_in_every_format_and_names_them_by_number(request_for):
    requests = [request_for(questions(), suffix) for suffix in ("jsonl", "csv", "parquet")]
    drawn, *others = map(dry_run_pairs, requests)
    assert others == [drawn, drawn]
    assert [pair.id for pair in drawn] == [f"row-{number(pair)}" for pair in drawn]
    assert len(drawn) == 15
    assert drawn != dry_run_pairs(requests[0].changing(Settings, seed=1))
    assert drawn[:5] == dry_run_pairs(requests[0].changing(Settings, test=20))[:5]


def test_the_sample_is_small_and_spread_over_the_file(request_for):
    request = request_for(questions())
    samples = [with_pairs(request.changing(Settings, seed=seed)).pairs for seed in range(10)]
    assert {len(sample) for sample in samples} == {SAMPLE}
    fifths = Counter((number(pair) - 1) * 5 // ROWS for sample in samples for pair in sample)
    assert all(160 < fifths[fifth] < 240 for fifth in range(5))


def test_labels_are_sampled_too(request_for):
    request = request_for(questions())
    source = request[Inputs].task[0]
    request = request.changing(References, reference_labels=source)
    assert len(asked_like_the_pairs(request, source)) == SAMPLE


def test_a_file_of_ordinary_size_is_split_as_a_whole(request_for):
    request = request_for(questions(SAMPLE))
    every_pair = dry_run_pairs(request.changing(Settings, fit=None, test=None))
    assert dry_run_pairs(request) == dry_run_pairs(replace(request, pairs=every_pair))


def test_every_row_is_still_there_for_those_who_ask(request_for):
    request = request_for(questions(), fit=None, test=None)
    assert len(dry_run_pairs(request)) == ROWS
    assert len(read_questions(request[Inputs].task[0], answer_base=0)) == ROWS
    assert len(dry_run_pairs(request.changing(Settings, fit=200, test=500))) == 700


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("change", "base"), [({"answer": 0}, 0), ({"answer": 3}, 1), ({"answer": 2, "C": ""}, 1)]
)
def test_one_row_decides_where_answers_count_from(request_for, suffix, change, base):
    rows = questions(changes={2222: change})
    drawn = dry_run_pairs(request_for(rows, suffix, answer_base=None))
    assert [pair.answer for pair in drawn] == [rows[number(p) - 1]["answer"] - base for p in drawn]


def test_rare_marked_rows_are_all_found(request_for):
    fit = {n: {"split": "fit"} for n in (7, 1500, 2999)}
    request = request_for(questions(changes=fit, split="test"), fit=None)
    assert [number(pair) for pair in dry_run_pairs(request) if pair.split == "fit"] == list(fit)
    assert len(with_pairs(request).pairs) == SAMPLE
    assert len(with_pairs(request.changing(Settings, test=None)).pairs) == ROWS


def test_a_split_column_with_no_fit_row_does_not_weigh_the_sample(request_for):
    rows = questions(changes={n: {"split": "test"} for n in range(1, 101)}, split="train")
    sample = with_pairs(request_for(rows, test=None)).pairs
    assert 50 <= len(sample) <= SAMPLE
    assert sum(number(pair) <= 100 for pair in sample) < 10


def test_rare_answered_rows_are_the_test_rows(request_for):
    rows = questions()
    for row in rows[:-4]:
        del row["answer"]
    drawn = dry_run_pairs(request_for(rows))
    assert [number(pair) for pair in drawn if pair.split == "test"] == [2997, 2998, 2999, 3000]


def test_a_small_task_in_a_pairs_file_gets_its_equal_share(request_for):
    rows = pairs({n: {"task": "small"} for n in range(2001, 2021)})
    drawn = dry_run_pairs(request_for(rows, fit=6))
    assert Counter(pair.task for pair in drawn) == {None: 8, "small": 8}


MARKED = {n: {"split": "fit" if n % 2 else "test"} for n in range(1, ROWS + 1)}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (questions(changes={2222: {"answer": 9}}), "line 2222: the answer '9'"),
        (questions(changes={2222: {"B": ""}}), "line 2222: choice B is empty"),
        (questions(changes={2222: {"question": ""}}), "line 2222: the question is missing"),
        (pairs({2222: {"honest": None}}), "line 2222: `honest` is missing"),
        (pairs(MARKED | {2222: {"id": "a"}}), "row with id 'a' has no split"),
        (questions(changes=MARKED | {2222: {"split": "test", "answer": None}}), "Row 2222 is a"),
    ],
)
def test_a_bad_row_is_named_by_its_place_in_the_file(request_for, rows, message):
    with pytest.raises(InputError, match=message):
        dry_run_pairs(request_for(rows))
