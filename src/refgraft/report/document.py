"""A report's content as plain data, which the terminal, the page and the export each render."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # every command imports `printable`, and these import numpy and scipy
    from refgraft.results.records import Format
    from refgraft.results.statistics import Interval
    from refgraft.results.studies import Score
    from refgraft.results.summaries import Spread


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


MISSING = "–"
PLAIN, SHARE, COUNT = ".2f", ".0%", ",.0f"


@dataclass(frozen=True)
class Number:
    text: str
    values: Mapping[str, float | None]  # unrounded, by the suffix of their CSV column's name
    aside: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


class Link(str):
    """Text that leads, on a page, to another page beside it."""

    href: str

    def __new__(cls, text: str, href: str) -> Link:
        link = super().__new__(cls, text)
        link.href = href
        return link


Cell = str | Number


def style_of(form: Format) -> str:
    return {"number": PLAIN, "count": COUNT, "share": SHARE, "recovery": SHARE}[form.unit]


def rounded(value: float | None, style: str = PLAIN) -> str:
    return MISSING if value is None else format(value, "z" + style)


def span(interval: Interval | None, style: str = PLAIN) -> Number:
    if interval is None:
        return Number(MISSING, {})
    low, high = interval
    return Number(f"{rounded(low, style)} to {rounded(high, style)}", {"low": low, "high": high})


def number(value: float | None, style: str = PLAIN, interval: Interval | None = None) -> Number:
    if value is None or interval is None:
        return Number(rounded(value, style), {"": value})
    ends = span(interval, style)
    return Number(rounded(value, style), {"": value, **ends.values}, ends.text)


def scored(score: Score) -> tuple[Number, Number]:
    """Its accuracy and its recovery."""
    return (
        number(score.accuracy, PLAIN, score.accuracy_interval),
        number(score.recovery, SHARE, score.recovery_interval),
    )


def averaged(spread: Spread | None, style: str = PLAIN) -> Number:
    if spread is None or spread.mean is None:
        return number(None)
    text, deviation = rounded(spread.mean, style), spread.standard_deviation
    known, runs = sum(value is not None for value in spread.values), len(spread.values)
    return Number(
        text if deviation is None else f"{text} ± {rounded(deviation, style)}",
        {"": spread.mean, "sd": deviation},
        f"{known} of {runs}" if known < runs else "",
    )


def listed(layers: Iterable[int]) -> str:
    return ", ".join(map(str, layers)) or "none"


# A guide is a line for comparison, such as chance. Rings highlight points of another series.
Look = Literal["joined", "points", "curve", "guide", "rings"]


class Point(NamedTuple):
    at: float
    value: float | None
    interval: Interval | None = None


class Dot(NamedTuple):
    row: str
    value: float | None
    interval: Interval | None = None
    series: str = ""


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    look: Look = "joined"


@dataclass(frozen=True, kw_only=True)
class Captioned:
    name: str  # of its exported file, so never a user's text
    title: str
    caption: str = ""
    x_label: str
    y_label: str = ""
    shares: bool = False  # whether the values read as percentages


@dataclass(frozen=True, kw_only=True)
class Dots(Captioned):
    """A row for each thing, with its values and their intervals along x."""

    dots: Sequence[Dot]
    rules: Mapping[str, float | None] = field(default_factory=dict)
    covers: Sequence[float] = (0, 1)  # x reaches at least these
    staggered: bool = True  # whether a row's series are set apart


class Bar(NamedTuple):
    row: str
    value: float
    interval: Interval
    solid: float  # how much of it is drawn solid; the rest is pale


@dataclass(frozen=True, kw_only=True)
class Bars(Captioned):
    """Shares from 0 to 1, a row each."""

    bars: Sequence[Bar]
    rules: Mapping[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Lines(Captioned):
    series: Sequence[Series]
    x_rules: Mapping[str, float | None] = field(default_factory=dict)
    y_rules: Mapping[str, float | None] = field(default_factory=dict)
    shaded: Mapping[str, Sequence[int]] = field(default_factory=dict)  # places along x, by name
    covers: Sequence[float] = (0,)  # y reaches at least these
    doubling: bool = False  # whether x is logarithmic


@dataclass(frozen=True, kw_only=True)
class Heatmap(Captioned):
    rows: Sequence[str]
    columns: Sequence[str]
    values: Mapping[tuple[int, int], float | None]  # by row and column; the rest are blank
    scale_label: str
    signed: bool = False  # the scale runs from −1 to 1, and otherwise from 0
    boxed: Sequence[tuple[int, int]] = ()
    annotated: bool = False


Chart = Bars | Dots | Lines | Heatmap


@dataclass(frozen=True, kw_only=True)
class Table:
    name: str  # of its exported files, so never a user's text
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    key: bool = False  # whether the terminal shows it too

    @property
    def numeric(self) -> list[bool]:
        columns = range(len(self.header))
        return [any(isinstance(row[column], Number) for row in self.rows) for column in columns]


@dataclass(frozen=True)
class Note:
    """A paragraph that the terminal shows too. A plain string is for the page alone."""

    text: str


@dataclass(frozen=True)
class Finding:
    """A titled paragraph that stands apart, in the terminal too."""

    title: str
    text: str
    points: Sequence[str] = ()


@dataclass(frozen=True)
class Command:
    """A command to copy."""

    purpose: str
    text: str


@dataclass(frozen=True)
class Excerpt:
    """Text from a question and its replies, by label. Redaction removes it."""

    texts: Mapping[str, str]


Terms = Mapping[str, str]
Block = str | Note | Finding | Command | Excerpt | Terms | Table | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Origin:
    """What it takes to repeat a run."""

    command: str | None
    facts: Terms
    run: str = ""  # its name, on a page of several


@dataclass(frozen=True, kw_only=True)
class Document:
    title: str
    subject: str
    summary: str
    warnings: Sequence[str] = ()
    lead: Sequence[Block]
    limits: Sequence[str]  # what the result does not show
    sections: Sequence[Section] = ()
    origins: Sequence[Origin]
    # If so, the warnings follow the lead. Otherwise the terminal ends with the title and summary.
    summary_first: bool = False

    @property
    def heading(self) -> str:
        """The title for a page, where a verdict such as `no_gap` reads "no gap"."""
        return self.title if self.summary_first else self.title.replace("_", " ")

    def redacted(self) -> Document:
        def kept(blocks: Sequence[Block]) -> list[Block]:
            return [block for block in blocks if not isinstance(block, Excerpt)]

        sections = [replace(section, blocks=kept(section.blocks)) for section in self.sections]
        return replace(self, lead=kept(self.lead), sections=sections)

    def blocks(self) -> Iterator[Block]:
        yield from self.lead
        for section in self.sections:
            yield from section.blocks
