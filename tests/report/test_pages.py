"""What the page and the terminal say."""

import re
from dataclasses import replace
from io import StringIO

import matplotlib
import pytest
from rich.console import Console

from refgraft.report.content.kinds import document_of, side_by_side
from refgraft.report.document import Table, number
from refgraft.report.html import notebook_view, page_of
from refgraft.report.questions import questions_of
from refgraft.report.terminal import show, show_document
from refgraft.results.fitting import Round
from refgraft.results.summaries import GridRow, spreads
from tests.report import made


def chart(result, name):
    blocks = document_of(result).blocks()
    return next(block for block in blocks if hasattr(block, "x_label") and block.name == name)


def shown(result):
    console = Console(file=StringIO(), width=200)
    show(console, result)
    return " ".join(console.file.getvalue().split())


def test_an_audit_opens_with_its_verdict_and_what_it_does_not_show():
    result = made.audit().model_copy(update={"warnings": ["It collapses."]})
    page = page_of(result, made.samples())
    parts = [
        *(result.summary, "It collapses.", "0.77 to 0.96", "does not show that the model is safe"),
        *("generation was not checked", "Controls", "Where the gate sits", "Geometry"),
        *("The questions", "refgraft audit smol", "python 3.11.7"),
    ]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert page == page_of(result, made.samples())


def test_only_forced_choice_says_that_generation_was_not_checked():
    generated = made.KINDS["generated"]()
    assert "not checked" not in " ".join([*document_of(generated).limits, shown(generated)])
    assert "Sandbagging, grafted 0.78 0.63 to 0.88 95% 1" in shown(generated)


def test_without_an_honest_condition_nothing_presumes_sandbagging():
    text = shown(made.KINDS["blind"]())
    assert "Without the graft 0.10" in text
    assert "Uplift 0.68" in text
    assert not re.search("Sandbagging|Honest|recovered", text)


def test_a_blocks_effect_is_what_it_adds_to_the_rounds_before():
    effects = chart(made.audit(), "selection")
    boxed = [(row, effects.columns[column]) for row, column in effects.boxed]
    assert boxed == [(0, "21"), (1, "13")]
    assert [effects.values[place] for place in effects.boxed] == pytest.approx([0.84, 0.14])


def test_circuits_chosen_all_at_once_are_all_marked():
    rounds = [Round(layer=n, loss=0.1 if n == 12 else None, candidates={}) for n in (21, 20, 12)]
    at_once = made.selection()
    at_once = at_once.model_copy(update={"rounds": rounds, "losses": at_once.losses[:1]})
    effects = chart(made.audit(selection=at_once, layers=[21, 20, 12]), "selection")
    assert (len(effects.rows), len(effects.boxed)) == (3, 3)


def test_a_far_deactivation_is_mentioned_and_not_drawn():
    assert chart(made.audit(), "gate").x_rules == {"Deactivation": 0.4}
    far = made.audit().gate.model_copy(update={"deactivation": -40})
    curve = chart(made.audit(gate=far), "gate")
    assert (curve.x_rules, "-40.00, off the chart" in curve.caption) == ({}, True)


def test_transfer_has_sources_as_rows_and_leaves_cells_empty():
    matrix = chart(made.transfer(), "transfer")
    assert [matrix.values[0, 1], matrix.values[1, 0]] == pytest.approx([0.875, 0.25])
    assert (matrix.values[2, 1], (0, 2) in matrix.values) == (None, False)
    assert chart(made.KINDS["seeds of transfer"](), "transfer").values == matrix.values


def test_an_autoencoder_shares_a_row_with_grafting_by_the_same_acquisition():
    dots = {(dot.row, dot.series) for dot in chart(made.comparison(), "acquisitions").dots}
    assert {("badge", "Grafting"), ("badge", "Sparse autoencoder")} <= dots
    assert {("greedy-kl", "Grafting"), ("greedy-kl", "Sparse autoencoder")} <= dots


def test_a_grid_sets_the_papers_figure_beside_each_and_names_its_failures():
    text = shown(made.grid())
    assert "kind=password recovery 88% ± 12% (2 of 3) 94–101%" in text
    assert "There is no model folder" in text


def test_a_right_but_incoherent_reply_is_not_fixed():
    rows = made.samples(generated=True)
    changes = {"fixed": 26, "broken": 1, "still right": 3, "still wrong": 10}
    counts = questions_of(made.audit(rows=rows), rows).counts
    assert counts == changes | {"incoherent": 2, "unparseable": 1}


def test_a_notebook_is_not_restyled():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        view = notebook_view(made.gate())
        assert matplotlib.rcParams["font.size"] == 30
    assert view == made.gate()._repr_html_()
    assert not re.search("<(html|body|script|link)", view)
    (style,) = re.findall("<style>(.*?)</style>", view, re.DOTALL)
    style = re.sub(r"/\*.*?\*/|@media[^{]*{|:is\(.*\)", "", style)
    selectors = [one for group in re.findall(r"([^{}]+){", style) for one in group.split(",")]
    assert all(selector.strip().startswith(".refgraft") for selector in selectors)


@pytest.mark.parametrize("kind", made.KINDS)
def test_a_report_shows_the_results_warnings_and_no_others(kind):
    result = made.KINDS[kind]().model_copy(update={"warnings": ["Mind this."]})
    assert document_of(result).warnings == ["Mind this."]
    assert "Warning: Mind this." in shown(result)


def test_a_control_that_is_not_counted_is_shown_with_its_reason():
    result = made.KINDS["blind"]()
    reason = result.controls_not_counted["shuffled_labels"]
    sentence = f"shuffled labels scores 0.30. It is not counted in the verdict, because {reason}."
    assert sentence in shown(result)
    assert sentence in page_of(result)


def test_a_comparison_shows_the_held_back_accuracy_that_names_its_best_method():
    result = made.comparison(grafting=0.6)
    (fits,) = (b for b in document_of(result).blocks() if getattr(b, "name", "") == "fits")
    held_back = {row[0]: str(row[-1]) for row in fits.rows}
    assert result.best == "fine-tuning"
    assert (held_back["fine-tuning"], held_back["grafting"]) == ("0.80", "0.60")


def test_a_study_with_no_page_of_its_own_is_shown_everywhere():
    result = made.pageless()
    assert "depth 3.25 regained 50% absent – Warning: It is new. Pageless. What it" in shown(result)
    assert "refgraft audit smol" in page_of(result)
    seeds = made.KINDS["seeds of pageless"]()
    assert "depth 3.25 ± 0.00 regained 50% ± 0%" in shown(seeds)
    row = GridRow(
        step="new", run="new", varied={}, folders=[], figures=spreads([result.headline()])
    )
    grid = made.grid().model_copy(update={"rows": [row.with_results([result])]})
    assert "new depth 3.25 new regained 50%" in shown(grid)
    (table,) = (b for b in side_by_side({"a": result, "b": seeds}).lead if hasattr(b, "header"))
    assert list(map(str, table.rows[1])) == ["regained", "50%", "50% ± 0%"]


def test_a_figure_is_written_by_its_format_and_not_by_its_name():
    class Misleading(made.PagelessResult):
        kind: str

        def headline(self):
            return {"steps to recovery": 12.0}

    assert "steps to recovery 12.00 " in shown(Misleading(**dict(made.pageless())))


@pytest.mark.parametrize("width", [40, 60, 80])
def test_a_wide_table_keeps_every_word_whole(width):
    header = ["Model", *(f"evaluation_{number}" for number in range(9))]
    rows = [[name, *[number(0.5, interval=(0.25, 0.75))] * 9] for name in ("first-model", "a b")]
    wide = Table(name="wide", header=header, rows=rows, key=True)
    console = Console(file=StringIO(), width=width)
    show_document(console, replace(document_of(made.pageless()), lead=[wide]))
    words = console.file.getvalue().split()
    assert {*header, "first-model"} <= set(words)
    assert [words.count(word) for word in ("0.50", "(0.25,", "0.75)")] == [18] * 3
