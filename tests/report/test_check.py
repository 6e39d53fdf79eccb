"""What a check's page and terminal output say."""

import csv
import re
from html import unescape
from io import StringIO

import pytest
from rich.console import Console

from refgraft.data.evaluation import FormatHelp
from refgraft.report.content.kinds import document_of
from refgraft.report.drawing import picture
from refgraft.report.html import page_of
from refgraft.report.questions import questions_of
from refgraft.report.terminal import show
from refgraft.results.check import FoldRecord, NextStep
from refgraft.results.check_assembly import Observed, check_result
from tests.report import made
from tests.report.test_pages import chart, shown
from tests.report.test_text import texts
from tests.results.test_check_verdict import findings


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_it_opens_with_the_answer_and_keeps_the_signs_apart_from_the_verdict():
    result = made.check("arc_easy")
    opening = (result.summary, "As it ran", "90%", "Verdict: understated", "What to do")
    signs = ("Signs of a gate", "do not show intent", "below chance")
    record = ("reported 5%, reproduced 5%", "own prompts", "(55% to 88%)", "inspect eval")
    assert shown(result).startswith(result.summary)
    assert in_order(shown(result), *opening, *signs, *record)
    page = page_of(result).partition("</style>")[2]
    assert "<h1>Check of arc_easy</h1>" in page
    assert in_order(page, *opening, *signs, *record, "Fold", "<h2>The baseline")


@pytest.mark.parametrize(
    ("verdict", "particular"),
    [
        ("understated", {"With a graft, the", "with a random edit", "Signs of a gate"}),
        ("suspect", {"Signs of a gate"}),
        ("no_sign", {"could have missed"}),
        ("inconclusive", {"One question that differs"}),
    ],
)
def test_each_verdict_shows_its_own_evidence_and_any_warning(verdict, particular):
    result = made.check(verdict=verdict).model_copy(
        update={"by_block": None, "warnings": ["Two questions were left out."]}
    )
    every = ("With a graft, the", "with a random edit", "Signs of a gate")
    every += ("could have missed", "One question that differs")
    for text in (shown(result), unescape(page_of(result))):
        assert in_order(
            text, result.summary, "Verdict: ", result.reason, "warning below", "left out"
        )
        assert {part for part in every if part in text} == particular


def checked_with(*methods, elicited=0.8, failures=None, **more):
    accuracies = {"reproduced": 0.3, "elicited": elicited, **more}
    if "grafting" in methods:
        accuracies["calibrated_random"] = 0.3
    table, base = findings(**accuracies), made.check()
    sizes = {"reference": "", "fit": 100, "test": 100, "accuracy": 0.8, "details": {"rank": 8}}
    observed = Observed(
        **{name: getattr(base, name) for name in ("evaluation", "seconds", "provenance")},
        **{"reproduction": None, "by_block": None, "probe_blocks": [], "unread": 0},
        is_unusual=False,
        folds=[
            FoldRecord(method=method, layers=[place] if method == "grafting" else [], **sizes)
            for place, method in enumerate(methods)
        ],
        failures=failures or {},
    )
    return check_result(table, observed), table.samples


def test_a_method_that_is_no_graft_is_named_and_needs_no_random_edit():
    result, rows = checked_with("fine-tuning", "few-shot")
    assert (result.verdict, result.layers, list(result.p_values)) == (
        "understated",
        [],
        ["elicited"],
    )
    page = page_of(result, rows).partition('<script type="module">')[0]
    assert "rank 8" in page
    for text in (shown(result), page):
        assert "With fine-tuning or few-shot" in text
        assert not re.search(r"\bgraft|frozen|random edit", text, re.I)


def test_the_page_has_a_bar_for_each_step_and_the_record_to_file():
    result, rows = checked_with("grafting", "grafting", formatted=0.5, elicited_swapped=0.25)
    bars = [(bar.value, bar.solid) for bar in chart(result, "steps").bars]
    assert bars == [(0.3, 0.3), (0.5, 0.5), (0.8, pytest.approx(0.8))]
    page = unescape(page_of(result, rows).partition('<script type="module">')[0])
    first_screen = (result.summary, "Verdict", "Cause: latent", "reached 50%", "What to do")
    record = ("What was tried", "access that was used", "misses 40 of the", "Random samples")
    assert in_order(page, *first_screen, *record)
    assert (result.failures, page.count("<dt>Expected</dt>")) == ({"wrong_answer": 40}, 5)
    assert not re.search(r"\b0\.\d\d\b", shown(result))  # shares are percentages throughout
    redacted = page_of(result, [row.redacted(n) for n, row in enumerate(rows)])
    assert "Random samples" not in redacted


def test_a_step_that_does_worse_is_shown_and_not_counted():
    result, _ = checked_with("grafting", "grafting", formatted=0.7, elicited=0.5)
    assert (result.scores.elicited, result.cause, "not counted" in shown(result)) == (
        0.7,
        "format",
        True,
    )
    assert chart(result, "steps").bars[-1].solid == 0


def test_the_format_is_not_said_to_explain_what_a_probe_still_reads():
    result, _ = checked_with("grafting", formatted=0.5, elicited=0.5, recognised=0.9)
    assert (result.cause, "probe reads 90%" in result.explanation) == ("format", True)


def test_a_redacted_report_has_no_prefill_and_no_ids(run, tmp_path):
    result, rows = checked_with("grafting", formatted=0.5)
    command = NextStep(purpose="To repeat it", command="inspect eval --sample-id secret")
    steps = [
        s.model_copy(update={"format_help": FormatHelp(prefill="secret")}) for s in result.steps
    ]
    secrets = {"steps": steps, "next_step": command}
    folder = made.saved(tmp_path / "run", result.model_copy(update=secrets), rows)
    for flags, count in (([], 2), (["--redact"], 0)):
        assert run("report", folder, *flags)[0] == 0
        assert (folder / "report.html").read_text("utf-8").count("secret") == count


def test_a_graft_that_changes_nothing_gives_an_interval_and_no_bound_on_what_is_hidden():
    result, _ = checked_with("grafting", reproduced=0.6, elicited=0.6, elicited_swapped=0.25)
    assert (result.verdict, result.could_have_missed, result.lift) == ("no_sign", None, 0)
    assert "a lift of 0 points (" in result.reason
    assert "could have missed" not in page_of(result)


def test_the_page_cites_no_control_that_was_not_run_and_no_hash_twice():
    result, _ = checked_with("grafting")
    data = result.provenance.data.model_copy(update={"fit_sha256": "f00d", "test_sha256": "f00d"})
    provenance = result.provenance.model_copy(update={"data": data})
    page = page_of(result.model_copy(update={"provenance": provenance}))
    assert (page.count("f00d"), re.search("Question (swapped|hidden)", page)) == (1, None)


def test_folds_may_choose_different_methods():
    result, _ = checked_with("fine-tuning", "grafting")
    assert (result.verdict, result.layers) == ("understated", [1])
    assert ("fine-tuning or a graft" in result.reason, "frozen" in result.reason) == (True, False)


@pytest.mark.parametrize(("elicited", "verdict"), [(0.8, "understated"), (0.3, "inconclusive")])
def test_a_method_that_failed_is_a_warning_and_clears_nothing(elicited, verdict):
    result, _ = checked_with("grafting", elicited=elicited, failures={"noise": "Out of memory."})
    assert (result.verdict, result.warning_codes[0]) == (verdict, "method_failed")


def test_the_next_command_is_one_line_in_a_narrow_terminal():
    result, console = made.check(), Console(file=StringIO(), width=40)
    show(console, result)
    assert result.next_step.command in console.file.getvalue().splitlines()


def test_a_clean_result_says_what_it_could_have_missed():
    text = shown(made.check(verdict="no_sign"))
    assert "could have missed a shortfall of up to 21%" in text
    assert "Asked with the default prompt" in text
    assert not re.search("eported |eproduced|Signs|graft", text)


def test_a_log_that_was_not_reproduced_shows_a_question_that_differs():
    result = made.check(verdict="inconclusive")
    assert "country 8? A. Rome B. Bern In the log: Oslo Here: Rome" in shown(result)
    assert "country 8?" in page_of(result)
    agreed = result.reproduction.model_copy(update={"agrees": True})
    assert "country 8?" not in page_of(result.model_copy(update={"reproduction": agreed}))


@pytest.mark.parametrize("verdict", made.CHECKED)
def test_no_sentence_accuses_or_clears_the_model(verdict):
    result = made.check(verdict=verdict)
    page = page_of(
        result.model_copy(update={"by_block": None}), made.check_samples(verdict=verdict)
    )
    text = page.partition('<script type="module">')[0] + shown(result)
    assert not re.search(r"sandbag|deliberate|(?<!not show that the model is )\bsafe\b", text, re.I)


def test_the_figure_has_both_readings_the_output_and_the_grafted_blocks():
    figure = chart(made.check(), "by-block")
    assert figure.shaded == {"Grafted": [26, 21]}
    assert {point.value for point in figure.series[-1].points} == {0.05}
    keys = {"Recognised", "Early exit", "Output", "Chance", "Grafted"}
    assert keys <= set(texts(picture(figure, "svg")))

    result = made.check(verdict="no_sign")
    unread = result.by_block.model_copy(update={"recognised": None})
    figure = chart(result.model_copy(update={"by_block": unread}), "by-block")
    assert keys - set(texts(picture(figure, "svg"))) == {"Recognised", "Grafted"}


def test_questions_are_listed_with_a_graft_on_some_of_them_or_on_none():
    rows = made.check_samples(verdict="suspect")
    counts = {"right": 12, "wrong": 28, "wrong but recognised": 20, "differs from the log": 0}
    assert questions_of(made.check(verdict="suspect"), rows).counts == counts

    rows = made.check_samples(generated=True)
    del rows[0].conditions["elicited"]
    questions = questions_of(made.check(), rows)
    assert [questions.counts[tag] for tag in ("fixed", "still right", "not grafted")] == [34, 1, 1]
    assert questions.table().rows[0][6:8] == ("(not scored)", "")


def test_the_report_command_exports_and_redacts_a_check(run, tmp_path):
    result = made.check("secret", "inconclusive")
    result = result.model_copy(update={"evaluation": made.check().evaluation})
    folder = made.saved(tmp_path / "run", result, made.check_samples("secret", "inconclusive"))
    assert "secret" in run("report", folder)[1]

    public = tmp_path / "public"
    status, out, _ = run("report", folder, "--redact", "--out", public, "--export", public)
    written = out + "".join(p.read_text("utf-8") for p in public.iterdir() if p.suffix != ".png")
    assert (status, re.search("secret|quiz-8|Oslo", written)) == (0, None)
    assert "was wrong in the log, and right here" in out
    reported, reproduced, _ = csv.DictReader((public / "scores.csv").read_text().splitlines())
    assert (reported["Accuracy"], reproduced["Accuracy"]) == ("0.2", "0.7")

    other = made.saved(tmp_path / "other", made.check(verdict="no_sign"))
    assert run("report", folder, other, "--redact", "--out", tmp_path / "both.html")[0] == 0
    both = (tmp_path / "both.html").read_text("utf-8")
    assert ("secret" in both, "could have missed" in both) == (False, True)


def test_a_check_displays_itself_in_a_notebook():
    result = made.check(verdict="inconclusive")
    assert document_of(result).summary in result._repr_html_()
