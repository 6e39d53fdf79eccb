"""Users' and models' text stays text, in every kind of result and every medium."""

import csv
import re
from base64 import b64decode
from io import StringIO
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from refgraft.report.document import Dot, Dots, Table, number
from refgraft.report.drawing import picture
from refgraft.report.export import as_csv, as_markdown
from refgraft.report.html import page_of
from refgraft.report.terminal import show, show_side_by_side
from refgraft.results.kinds import result_kinds
from tests.report import made

NAME = '"><x-y>$\\no$[/red]\x1b[2J'


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_every_kind_is_made_here():
    shipped = {kind for kind in result_kinds().values() if kind.__module__.startswith("refgraft")}
    assert shipped <= {type(make()) for make in made.KINDS.values()}


@pytest.mark.parametrize("kind", made.KINDS)
def test_a_name_in_the_page_and_the_terminal(kind):
    result = made.KINDS[kind](NAME)
    page = page_of(result, made.samples(NAME, generated=True))
    assert "&#34;&gt;&lt;x-y&gt;$\\no$" in page
    assert not re.search(r"<x-y>|\bNone\b|\bnan\b", re.sub('base64,[^"]*', "", page))
    for image in re.findall('base64,([^"]*)', page):
        assert texts(b64decode(image))

    console = Console(file=StringIO(), width=300)
    show(console, result)
    assert "\x1b" not in (text := console.file.getvalue())
    assert text.count("<x-y>") == text.count("<x-y>$\\no$[/red]\\x1b[2J")


def test_replies_side_by_side_in_the_terminal():
    console = Console(file=StringIO(), width=200)
    show_side_by_side(console, {NAME: NAME})
    assert console.file.getvalue().count("[/red]\\x1b[2J") == 2


def test_names_in_a_figure():
    names = ["$x^2$ and $\\no$", "_hidden", "<b>&amp;", "模型"]
    dots = [Dot(name, 0.5, series=name) for name in names]
    chart = Dots(name="", title="", x_label="", dots=dots)
    assert [texts(picture(chart, "svg")).count(name) for name in names] == [2] * len(names)
    assert picture(chart, "png").startswith(b"\x89PNG")


def test_a_formula_in_a_csv():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"]
    rows = [(text, number(-0.125, interval=(-1, 1))) for text in (*formulas, 'a,"b"\n=1')]
    header, *read = csv.reader(StringIO(as_csv(Table(name="", header=("=A", "B"), rows=rows))))
    assert header == ["'=A", "B", "B low", "B high"]
    assert [row[0] for row in read] == [*(f"'{text}" for text in formulas), 'a,"b"\n=1']
    assert read[0][1:] == ["-0.125", "-1", "1"]


def test_markup_in_markdown():
    cells = ["a|b \\| c\\", "*a* _b_ `c` ~~d~~", "[a](b) ![c](d)", "<b>&amp;", "<http://a.example>"]
    table = Table(name="", header=cells, rows=[cells, ["one\ntwo", "$x$", "", "", ""]])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(written := as_markdown(table))
    read = [[(c.type, c.content) for c in t.children] for t in tokens if t.type == "inline"]
    assert read[:10] == [[("text", cell)] for cell in cells] * 2
    assert "| one<br>two | \\$x\\$ |" in written
