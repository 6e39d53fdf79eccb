"""Draw charts with matplotlib, leaving its settings and pyplot's state as they were."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from itertools import cycle
from math import ceil, isfinite, nan
from textwrap import wrap
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from refgraft.report.document import (
    PLAIN,
    SHARE,
    Bars,
    Chart,
    Dot,
    Dots,
    Heatmap,
    Lines,
    Look,
    printable,
    rounded,
)
from refgraft.results.statistics import Interval

# Okabe and Ito's colours, which colour-blind readers tell apart; each has a shape as well.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP"
_DASHES = ("--", ":", "-.")
_GREY, _SHADE = "#666666", "#f6dfa4"
_LOOKS: dict[Look, dict[str, Any]] = {
    "joined": {},
    "points": {"linestyle": "", "markersize": 6, "zorder": 3},
    "curve": {"marker": ""},
    "guide": {"marker": "", "color": _GREY, "linewidth": 1},
    "rings": {"linestyle": "", "marker": "o", "markersize": 11, "color": "k", "fillstyle": "none"},
}
_WIDTH, _INCHES_A_LETTER = 4.5, 0.07  # narrow enough to be read on a phone
_LONGEST_LABEL, _MOST_TICKS = 28, 10
_STYLE: dict[Any, Any] = {
    **{key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"},
    "text.parse_math": False,  # a name may hold a $
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "refgraft",  # the same result gives the same bytes
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "lines.markersize": 5,
}

Key = list[tuple[Artist, str]]


def picture(chart: Chart, form: Literal["svg", "png"]) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has other fonts
        figure = Figure()
        canvas = FigureCanvasAgg(figure)
        axes = figure.add_axes((0, 0, 1, 1), xlabel=chart.x_label, ylabel=chart.y_label)
        if isinstance(chart, Heatmap):
            _heatmap(figure, axes, chart)
        elif isinstance(chart, Bars):
            _legend(axes, _bars(figure, axes, chart))
        elif isinstance(chart, Dots):
            _legend(axes, _dots(figure, axes, chart))
        else:
            _legend(axes, _lines(figure, axes, chart))
        # The picture grows to hold its labels. Measuring them here spares savefig a trial drawing.
        renderer = canvas.get_renderer()  # type: ignore[no-untyped-call]
        bounds, saved = figure.get_tightbbox(renderer).padded(0.08), BytesIO()
        metadata = {"Date": None, "Creator": None} if form == "svg" else None
        figure.savefig(saved, format=form, dpi=200, bbox_inches=bounds, metadata=metadata)
    return saved.getvalue()


def _bars(figure: Figure, axes: Axes, chart: Bars) -> Key:
    bars, places = chart.bars, range(len(chart.bars))
    labels = [_label(f"{bar.row}: {rounded(round(bar.value, 2), SHARE)}") for bar in bars]
    figure.set_size_inches(_WIDTH + 0.6 - _inches(labels), 0.15 + 0.36 * len(bars))
    axes.barh(places, [bar.value for bar in bars], 0.6, color=_COLOURS[0], alpha=0.25)
    axes.barh(places, [bar.solid for bar in bars], 0.6, color=_COLOURS[0])
    axes.hlines(places, *_ends(bar.interval for bar in bars), color="k", linewidth=1)
    axes.set_yticks(places, labels)
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _rules(axes, chart.rules, {})


def _dots(figure: Figure, axes: Axes, chart: Dots) -> Key:
    rows = {row: count for count, row in enumerate(dict.fromkeys(dot.row for dot in chart.dots))}
    names = list(dict.fromkeys(dot.series for dot in chart.dots))
    present = {(dot.row, dot.series) for dot in chart.dots}
    lanes = {row: [name for name in names if (row, name) in present] for row in rows}
    most = max(map(len, lanes.values()), default=1) if chart.staggered else 1
    labels = [_label(row) for row in rows]
    lines = 2 if any("\n" in label for label in labels) else 1
    height = 0.2 + len(rows) * (0.14 + 0.12 * max(most, lines))
    figure.set_size_inches(_WIDTH - _inches(labels), height)
    pitch = 0.6 / most if chart.staggered else 0

    def place(dot: Dot) -> float:
        lane = lanes[dot.row]
        return rows[dot.row] + pitch * (lane.index(dot.series) - (len(lane) - 1) / 2)

    key: Key = []
    for name, colour, marker in zip(names, cycle(_COLOURS), cycle(_MARKERS)):
        dots = [dot for dot in chart.dots if dot.series == name]
        places = list(map(place, dots))
        axes.hlines(places, *_ends(dot.interval for dot in dots), color=colour)
        values = _finite(dot.value for dot in dots)
        key.append((axes.plot(values, places, marker, color=colour)[0], name))
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid()
    axes.update_datalim([(value, 0) for value in chart.covers], updatey=False)
    _scale(axes.xaxis, chart.shares, [dot.value for dot in chart.dots] + list(chart.covers))
    return key + _rules(axes, chart.rules, {})


def _lines(figure: Figure, axes: Axes, chart: Lines) -> Key:
    figure.set_size_inches(_WIDTH - 0.7, 2.1)
    key: Key = []
    for series, colour, marker in zip(chart.series, cycle(_COLOURS), cycle(_MARKERS)):
        at = [point.at for point in series.points]
        axes.vlines(at, *_ends(point.interval for point in series.points), color=colour, lw=1)
        look: dict[str, Any] = {"color": colour, "marker": marker, **_LOOKS[series.look]}
        if series.look == "curve" and key:
            look["linestyle"] = "--"
        (line,) = axes.plot(at, _finite(point.value for point in series.points), **look)
        key.append((line, series.name))
    places = sorted({point.at for series in chart.series for point in series.points})
    if chart.doubling:
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.set_xticks(places, [f"{place:g}" for place in places])
    else:
        _scale(axes.xaxis, False, places)
    axes.grid(axis="y")
    axes.update_datalim([(1, value) for value in chart.covers], updatex=False)
    _scale(axes.yaxis, chart.shares, [])
    key += _rules(axes, chart.x_rules, chart.y_rules)
    for name, shaded in chart.shaded.items():
        bands = [axes.axvspan(at - 0.4, at + 0.4, color=_SHADE, lw=0, zorder=0) for at in shaded]
        key += [(band, name) for band in bands[:1]]
    return key


def _heatmap(figure: Figure, axes: Axes, chart: Heatmap) -> None:
    rows, columns = ([_label(name) for name in side] for side in (chart.rows, chart.columns))
    values = np.full((len(rows), len(columns)), nan)
    for place, value in chart.values.items():
        values[place] = nan if value is None else value
    for_annotations = 0.45 * len(columns) if chart.annotated else 0
    width = max(_WIDTH - 1.2 - _inches(rows), for_annotations, 1.6)
    height = min(width, max(1.7, 0.4 * len(rows))) if rows != columns else min(width, 2.6)
    figure.set_size_inches(width, height)
    low = -1 if chart.signed else 0
    colours = matplotlib.colormaps["PuOr" if chart.signed else "viridis"]
    mesh = axes.imshow(
        values.clip(low, 1), colours, vmin=low, vmax=1, aspect="auto", interpolation="none"
    )
    axes.patch.set(hatch="////", edgecolor="#cccccc")  # shows through where there is no value
    axes.spines[:].set_visible(False)
    for axis, labels in ((axes.xaxis, columns), (axes.yaxis, rows)):
        step = 1 if chart.annotated else ceil(len(labels) / _MOST_TICKS)
        axis.set_ticks(range(0, len(labels), step), labels[::step])
    if max(map(len, columns)) > 3:
        for text in axes.get_xticklabels():
            text.set(rotation=35, ha="right", rotation_mode="anchor")
    for row, column in chart.boxed:
        for colour, thickness in (("white", 5), ("black", 1.6)):
            corner = (column - 0.5, row - 0.5)
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, ec=colour, lw=thickness))
            axes.patches[-1].set_clip_on(False)
    for (row, column), value in chart.values.items() if chart.annotated else ():
        is_dark = value is not None and (abs(value) > 0.6 if chart.signed else value < 0.55)
        shown = rounded(value, SHARE if chart.shares else PLAIN)
        axes.text(column, row, shown, ha="center", va="center", c="white" if is_dark else "black")
    bar = figure.add_axes((1 + 0.12 / width, 0, 0.12 / width, 1))
    figure.colorbar(
        mesh,
        bar,
        label=chart.scale_label,
        ticks=[low, (low + 1) / 2, 1],
        format=PercentFormatter(1) if chart.shares else None,
    )


def _rules(axes: Axes, x: Mapping[str, float | None], y: Mapping[str, float | None]) -> Key:
    dashes = cycle(_DASHES)
    key: Key = [
        (draw(value, color=_GREY, linewidth=1, linestyle=next(dashes), zorder=1), name)
        for draw, rules in ((axes.axvline, x), (axes.axhline, y))
        for name, value in rules.items()
        if value is not None and isfinite(value)
    ]
    axes.autoscale_view()
    return key


def _legend(axes: Axes, key: Key) -> None:
    """Above the plot, where it hides nothing."""
    if named := [(artist, _label(name)) for artist, name in key if name]:
        artists, names = zip(*named, strict=True)
        # A name that starts with _ would be left out, in some versions.
        legend = axes.legend(
            artists,
            ["."] * len(names),
            loc="lower right",
            bbox_to_anchor=(1, 1.02),
            ncols=max(1, min(3, int(_WIDTH / (_inches(names) + 0.55)))),
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            columnspacing=1,
            handlelength=1.8,
            handletextpad=0.4,
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)


def _scale(axis: Axis, shares: bool, values: Sequence[float | None]) -> None:
    whole = bool(values) and all(isinstance(value, int) for value in values)
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole))
    if shares:
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 4):zg}%")


def _finite(values: Iterable[float | None]) -> list[float]:
    return [value if value is not None and isfinite(value) else nan for value in values]


def _ends(intervals: Iterable[Interval | None]) -> tuple[list[float], list[float]]:
    ends = [interval or (nan, nan) for interval in intervals]
    return _finite(low for low, _ in ends), _finite(high for _, high in ends)


def _label(name: str) -> str:
    """Two lines at most. The tables have a long name in full."""
    name = printable(name)
    if len(lines := wrap(name, _LONGEST_LABEL)) > 2:
        lines = [f"{name[: _LONGEST_LABEL - 1]}…", name[-_LONGEST_LABEL:]]
    return "\n".join(lines)


def _inches(labels: Iterable[str]) -> float:
    return _INCHES_A_LETTER * max(
        (len(line) for label in labels for line in label.split("\n")), default=0
    )
