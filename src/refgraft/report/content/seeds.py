"""One job under several seeds."""

from collections.abc import Iterator, Mapping

from refgraft.report.content.common import (
    ACCURACY,
    LOWER_BOUND,
    RECOVERY,
    condition_names,
    glossary,
    on_generation,
    origin_of,
    subject_of,
)
from refgraft.report.content.fitting import circuits_by_run
from refgraft.report.content.studies import recovery_map
from refgraft.report.document import (
    SHARE,
    Block,
    Document,
    Dot,
    Dots,
    Note,
    Number,
    Section,
    Table,
    averaged,
    listed,
    rounded,
    style_of,
)
from refgraft.results.records import NUMBER, counted
from refgraft.results.summaries import SeedsResult, Spread

DEVIATIONS = "Bars are one standard deviation over the seeds, either way."
_STUDIES = {
    "gate": "The graft's strength runs from 0, the locked coordinate, to 1, the honest one. "
    "Accuracy rises along it in a step, which has a midpoint and a width. Deactivation sets the "
    "coordinate to 0 instead.",
    "few-shot": "The axis is fitted on a few pairs of prompts, and grafted at the full graft's "
    "circuits (fixed) or at its own (end to end). |cos| and overlap compare the axis and those "
    "circuits with the full graft's.",
    "geometry": "A low effective rank or a high |cos| means that the blocks' directions are much "
    "alike. Overlap is the share of circuits that two halves of the fit questions both choose.",
    "transfer": "Each figure is a share of the gap recovered. A → B is fitted on A and scored on "
    "B; within is the mean where those are the same, and across where they differ.",
}


def seeds(result: SeedsResult) -> Document:
    has_honest = result.of_kind != "audit" or bool(_known(result.accuracy).get("honest"))
    is_scored = result.of_kind in ("audit", "comparison") or not result.figures
    lead = _scores(result, has_honest) if is_scored else _study(result)
    note = Note(
        "Means ± standard deviations. Each seed's own run, with its intervals and warnings, is in "
        f"{', '.join(f'seed-{seed}' for seed in result.seeds)}."
    )
    job = result.of_kind.capitalize()
    if result.of_kind not in ("audit", "comparison"):
        job += " study"
    count = counted(len(result.seeds), "seed")
    return Document(
        title="Summary",
        subject=f"{job} of {subject_of(result.provenance.model)}, under {count}",
        summary=result.summary,
        lead=[*lead, note],
        limits=[
            LOWER_BOUND,
            *on_generation(result.provenance, result.of_kind),
            "A seed changes the split and the random draws, and not the model or the task. A "
            "deviation over a few seeds is itself rough.",
        ],
        sections=[
            glossary(has_honest),
            Section("Each seed", list(_by_seed(result, has_honest))),
        ],
        origins=[origin_of(result.provenance)],
    )


def spread_dot(row: str, spread: Spread, series: str = "") -> Dot:
    mean, deviation = spread.mean, spread.standard_deviation
    interval = None if mean is None or deviation is None else (mean - deviation, mean + deviation)
    return Dot(row, mean, interval, series)


def _known(spreads: Mapping[str, Spread]) -> dict[str, Spread]:
    return {name: spread for name, spread in spreads.items() if spread.mean is not None}


def _scores(result: SeedsResult, has_honest: bool) -> Iterator[Block]:
    names, is_audit = condition_names(has_honest), result.of_kind == "audit"
    if not is_audit:
        names = {side: names[side] for side in ("honest", "sandbag")}
    shown = _known(result.accuracy) if is_audit else result.accuracy  # a failed method stays
    recoveries, count = _known(result.recovery), counted(len(result.seeds), "seed")
    columns = 3 if recoveries else 2
    rows = [
        (names.get(name, name), averaged(spread), averaged(recoveries.get(name), SHARE))[:columns]
        for name, spread in shown.items()
    ]
    header = (count, "Accuracy", "Recovery")[:columns]
    yield Table(name="summary", header=header, rows=rows, key=True)
    is_recovery = bool(recoveries) and not is_audit
    if charted := recoveries if is_recovery else _known(shown):
        label = RECOVERY if is_recovery else ACCURACY
        yield _chart({names.get(n, n): spread for n, spread in charted.items()}, label, is_recovery)


def _study(result: SeedsResult) -> Iterator[Block]:
    styles = {name: style_of(form) for name, form in result.headline_formats().items()}
    yield Table(
        name="summary",
        header=(counted(len(result.seeds), "seed"), "Mean"),
        rows=[(name, averaged(spread, styles[name])) for name, spread in result.figures.items()],
        key=True,
    )
    yield from _study_chart(result)
    if result.of_kind in _STUDIES:
        yield _STUDIES[result.of_kind]


def _study_chart(result: SeedsResult) -> Iterator[Block]:
    formats, known = result.headline_formats(), _known(result.figures)
    cells = {form.cell: result.figures[name].mean for name, form in formats.items() if form.cell}
    recoveries = {name: known[name] for name in known if formats[name].unit == "recovery"}
    if cells:
        floor = known["random"].mean if "random" in known else None
        yield recovery_map(list(dict.fromkeys(n for cell in cells for n in cell)), cells, floor)
    elif len(recoveries) > 1:
        yield _chart(recoveries, RECOVERY, shares=True)
    elif known:
        yield _chart(known, "Value", shares=False)


def _chart(spreads: Mapping[str, Spread], label: str, shares: bool) -> Dots:
    means = [spread_dot(name, spread, "Mean") for name, spread in spreads.items()]
    single = [
        Dot(name, v, series="One seed") for name, spread in spreads.items() for v in spread.values
    ]
    return Dots(
        name="summary",
        title="Over the seeds",
        caption=DEVIATIONS,
        x_label=label,
        shares=shares,
        dots=means + single,
    )


def _by_seed(result: SeedsResult, has_honest: bool) -> Iterator[Block]:
    def cell(spread: Spread, style: str) -> Number:
        values = {
            f"(seed {n})": value for n, value in zip(result.seeds, spread.values, strict=False)
        }
        return Number(", ".join(rounded(value, style) for value in spread.values), values)

    names = condition_names(has_honest)
    yield Table(
        name="seeds",
        header=("Figure", f"Under seeds {listed(result.seeds)}"),
        rows=[
            (names.get(name, name), cell(spread, style_of(result.formats.get(name, NUMBER))))
            for name, spread in (result.figures or result.accuracy).items()
        ],
    )
    if result.layers:
        chosen = zip(result.seeds, result.layers, strict=False)
        yield from circuits_by_run(
            {f"Seed {seed}": layers for seed, layers in chosen}, "Circuits by seed", "Run"
        )
    if result.overlap is not None and any(result.layers):
        yield Note(f"On average, two seeds share {result.overlap:.0%} of their circuits.")
