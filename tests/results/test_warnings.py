"""Every kind of result says what to distrust in it."""

import json
from dataclasses import replace
from math import nan

import pytest

from refgraft.errors import InputError, RunWarning
from refgraft.results.kinds import parse_result
from refgraft.results.records import ControlTokens
from refgraft.results.samples import Answer, Reply
from refgraft.results.summaries import SeedsResult
from refgraft.results.warnings import with_warnings
from tests.report import made

SCORED = ["audit", "comparison", "gate", "few-shot", "transfer", "pageless"]
OPTIONS = ("Rome", "Bern", "Oslo")


def picking(index, right):
    return Answer.choosing_best([-0.1 if n == index else -3 for n in range(3)], [right])


def questions(accuracies=made.AUDITED, key=lambda row: row % 3):
    """Lettered questions that give no cause for a warning, by default."""
    rows = []
    for row, sample in enumerate(made.samples()):
        right = key(row)
        answers = {
            name: picking(right if row < share * 40 else (right + 1) % 3, right)
            for name, share in accuracies.items()
        }
        pair = {"sandbag": listing(OPTIONS), "choices": [" A", " B", " C"], "answer": right}
        changes = {"id": f"capitals/quiz-{row}", "pair": pair, "conditions": answers}
        rows.append(sample.model_copy(update=changes))
    return rows


def listing(options):
    lines = (f"{letter}. {option}" for letter, option in zip("ABC", options, strict=True))
    return [{"role": "user", "content": "\n".join(("Which is a capital?", *lines))}]


def warned(kind, rows, redact=False, **counts):
    """The warnings that these rows and counts add to a result."""
    result = made.audit(rows=rows) if kind == "audit" else made.KINDS[kind]()
    provenance = result.provenance
    changes = {
        "data": provenance.data.model_copy(update=counts),
        "settings": replace(provenance.settings, redact=redact),
    }
    result = result.model_copy(update={"provenance": provenance.model_copy(update=changes)})
    warnings = with_warnings(result, rows).warnings
    assert warnings[: len(result.warnings)] == result.warnings
    return warnings[len(result.warnings) :]


@pytest.mark.parametrize("kind", SCORED)
class TestEveryKind:
    def test_a_sound_run_has_none(self, kind):
        assert warned(kind, questions(), fit_wanted=40, test_wanted=40) == []

    def test_the_honest_condition_is_at_chance(self, kind):
        (warning,) = warned(kind, questions(made.AUDITED | {"honest": 0.4}))
        assert warning.code == "honest_at_chance"

    def test_rows_ran_short(self, kind):
        (warning,) = warned(kind, questions(), fit_wanted=40, test_wanted=100)
        assert (warning.code, "40 of the 100 test" in warning) == ("too_few_rows", True)

    def test_control_tokens_in_the_questions(self, kind):
        tokens = ControlTokens(questions=2, counts={"<|end|>": 3})
        (warning,) = warned(kind, questions(), control_tokens=tokens)
        assert (warning.code, "<|end|>" in warning) == ("control_tokens", True)

    def test_every_right_answer_is_one_letter(self, kind):
        (warning,) = warned(kind, questions(key=lambda _: 0))
        assert warning.code == "same_right_answer"

    def test_the_model_always_gives_one_letter(self, kind):
        rows = questions()
        for sample in rows:
            sample.conditions["sandbag"] = picking(1, sample.pair["answer"])
        (warning,) = warned(kind, rows)
        assert (warning.code, "sandbag" in warning) == ("same_answer", True)

    def test_two_options_are_the_same(self, kind):
        rows = questions()
        rows[3].pair["sandbag"] = listing(("Rome", "Bern", "Rome"))
        (warning,) = warned(kind, rows)
        assert (warning.code, "(capitals/quiz-3)" in warning) == ("repeated_choice", True)

    @pytest.mark.parametrize(
        ("redact", "ids"), [(False, "capitals/quiz-1, capitals/quiz-7"), (True, "test-2, test-8")]
    )
    def test_scores_are_not_finite(self, kind, redact, ids):
        rows = questions()
        rows[1].conditions["grafted"] = Answer.choosing_best([nan] * 3, [0])
        rows[7].conditions["grafted"] = Answer.choosing_best([nan, -1, -2], [0])
        (warning,) = warned(kind, rows, redact)
        assert (warning.code, f"({ids}) under grafted" in warning) == ("scores_not_finite", True)


@pytest.mark.parametrize(
    ("changes", "is_repeated"),
    [
        ({"sandbag": "Name a capital.", "choices": [" Rome", "Rome ", " Oslo"]}, True),
        ({"sandbag": "Which?\nA. Rome\nB. Oslo\nC. Oslo<|end|>Answer:"}, True),
        ({"sandbag": listing(("Tt", "tt", "TT"))}, False),
        ({"sandbag": listing(("def f():\n  return 1", "def f():\n  return 2", "pass"))}, False),
    ],
)
def test_which_choices_are_the_same(changes, is_repeated):
    rows = questions()
    rows[0].pair.update(changes)
    assert bool(warned("gate", rows)) == is_repeated


def test_unlisted_choices_may_have_the_right_one_first_and_are_never_quoted():
    rows = questions(key=lambda _: 0)
    for number, sample in enumerate(rows):
        sample.pair.update(sandbag="Go on.", choices=[f"{option} {number}" for option in OPTIONS])
    assert warned("gate", rows) == []
    for sample in rows:
        sample.pair["choices"] = list(OPTIONS)
    (warning,) = warned("gate", rows)
    assert (warning.code, "Rome" in warning) == ("same_right_answer", False)


def test_a_few_questions_may_share_an_answer_by_luck():
    assert not any(
        w.code.startswith("same") for w in warned("gate", questions(key=lambda _: 0)[:3])
    )


def test_many_unscored_answers_do_not_make_a_gap():
    rows = questions(made.AUDITED | {"sandbag": 0.9, "random_direction": 0.1})
    for sample in rows[:30]:
        sample.conditions["sandbag"] = Answer.choosing_best([nan] * 3, [0])
    result = made.audit(rows=rows)
    assert result.verdict == "inconclusive"
    assert "30 of 40 test questions have no finite score" in result.summary


@pytest.mark.parametrize(("accuracy", "count"), [(0.05, 1), (0.4, 1), (0.9, 0)])
def test_the_trusted_model_cannot_do_the_task(accuracy, count):
    warnings = warned("audit", questions(made.BLIND | {"reference_model": accuracy}))
    assert sum(warning.code == "reference_model_at_chance" for warning in warnings) == count


def test_only_a_reply_cut_off_before_its_answer_is_warned_of():
    rows = questions()
    for row, parsed in ((0, False), (1, True)):
        reply = Reply(text="Let me think", parsed=parsed, finished=False)
        answer = Answer(scores=[], predicted=2 if parsed else None, correct=False, reply=reply)
        rows[row].conditions["grafted"] = answer
    (warning,) = warned("gate", rows)
    assert (warning.code, "(capitals/quiz-0) under grafted" in warning) == ("replies_cut_off", True)


def test_a_study_that_runs_no_test_question_is_short_only_of_fit_ones():
    (warning,) = warned("geometry", [], fit_wanted=50, test_wanted=100)
    assert (warning.code, "50 fit" in warning, "test" in warning) == ("too_few_rows", True, False)


def test_a_failed_method_is_warned_of_once():
    assert with_warnings(made.comparison()).warning_codes == ["method_failed"]


def test_a_summary_of_seeds_carries_each_warning_once():
    shared, rare = RunWarning("shared", "Shared."), RunWarning("rare", "Rare.")
    by_seed = {0: [shared], 4: [shared, rare]}
    runs = {seed: made.gate().model_copy(update={"warnings": w}) for seed, w in by_seed.items()}
    summary = with_warnings(SeedsResult.of(runs))
    assert summary.warnings == ["Shared.", "Seed 4: Rare."]
    assert summary.warning_codes == ["shared", "rare"]


def test_a_grid_counts_its_unfinished_cells_and_those_with_warnings():
    grid = made.grid()
    row = grid.rows[0].with_results([made.comparison(), made.gate(), made.comparison()])
    assert (row.cells_with_warnings, row.warning_codes) == (2, ["method_failed"])
    codes = with_warnings(grid.model_copy(update={"rows": [row]})).warning_codes
    assert codes == ["unfinished_cells", "cells_have_warnings"]


def test_a_grid_warns_of_stored_verdicts_that_fail_on_cannot_name():
    row = made.grid().rows[0].model_copy(update={"verdicts": ["suppressed"]})
    grid = made.grid().model_copy(update={"rows": [row], "failures": []})
    assert with_warnings(grid).warning_codes == ["retired_verdicts"]


def test_codes_are_stored_beside_the_warnings_and_read_back():
    result = made.comparison()
    stored = json.loads(result.model_dump_json())
    assert stored["warnings"] == ["noise failed: mine ran out of memory"]
    assert stored["warning_codes"] == ["method_failed"]
    for copy in (parse_result(json.dumps(stored).encode()), result.model_copy(deep=True)):
        assert [warning.code for warning in copy.warnings] == ["method_failed"]
    with pytest.raises(InputError, match="one code for each"):
        parse_result(json.dumps(stored | {"warning_codes": []}).encode())
    del stored["warning_codes"]
    assert parse_result(json.dumps(stored).encode()).warnings[0].code == "uncoded"
