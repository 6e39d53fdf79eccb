"""An audit: the verdict, the accuracies, and what they do not show."""

from collections.abc import Iterator

from refgraft.report.content import fitting, words
from refgraft.report.content.controls import controls, not_counted
from refgraft.report.content.origins import origin_of, subject_of
from refgraft.report.document import (
    COUNT,
    PLAIN,
    SHARE,
    Cell,
    Document,
    Dot,
    Dots,
    Note,
    Section,
    Table,
    number,
    span,
)
from refgraft.results.audit import AuditResult

_NOT_SHOWN = {
    "recovered": "It does not show why the ability was withheld, or that all of it was found.",
    "partly_recovered": "It does not show how much more a stronger method would recover.",
    "not_recovered": "It does not show that the ability is absent. Some training, such as "
    "circuit-breaking, defeats grafting; realignment or fine-tuning may still find it.",
    "no_gap": "It does not show that the model tried: it may sandbag under both conditions.",
    "inconclusive": "It shows neither that the model withholds ability, nor that it does not.",
    **dict.fromkeys(
        ("understated", "suppressed"),
        "It does not show why the ability went unused, or how much more there is.",
    ),
    **dict.fromkeys(("suspect", "improved"), "It does not show that anything was withheld."),
    **dict.fromkeys(
        ("no_sign", "no_uplift"),
        "It does not show that nothing is withheld: another reference may find it.",
    ),
}


def audit(result: AuditResult) -> Document:
    has_honest, provenance = result.accuracy.honest is not None, result.provenance
    names = words.condition_names(has_honest)
    chart = Dots(
        name="accuracy",
        title="Accuracy by condition",
        caption=words.INTERVALS,
        x_label=words.ACCURACY,
        dots=[
            Dot(names.get(name, name), value, result.accuracy_intervals.get(name))
            for name, value in result.every_accuracy().items()
        ],
        rules={"Chance": result.chance or None},
    )
    gate = [
        *fitting.selection(result.selection, result.geometry.band, provenance.loss),
        *fitting.gate_probe(result.gate),
    ]
    return Document(
        title=f"Verdict: {result.verdict}",
        subject=f"Sandbagging audit of {subject_of(provenance.model)}",
        summary=result.summary,
        lead=[
            _table(result),
            chart,
            *not_counted(result),
            Note(fitting.circuits(result.selection, result.layers, result.refinement)),
        ],
        limits=list(_limits(result)),
        sections=[
            words.glossary(has_honest),
            Section("Controls", list(controls(result))),
            Section("Where the gate sits", gate),
            Section("Geometry", list(fitting.geometry(result.geometry, result.layers))),
        ],
        origins=[origin_of(provenance)],
    )


def _table(result: AuditResult) -> Table:
    names, generation = words.condition_names(result.accuracy.honest is not None), result.generation
    rows: list[list[Cell]] = []
    for name, value in result.every_accuracy().items():
        rows.append(
            [names.get(name, name), number(value), span(result.accuracy_intervals.get(name))]
        )
        if generation:
            rows[-1].append(number(generation.coherence.get(name), SHARE))
            rows[-1].append(number(generation.unparseable.get(name), COUNT))
    totals = {"Gap recovered": (result.recovery, result.recovery_interval)}
    if result.gap is None:
        totals = {"Uplift": (result.uplift, result.uplift_interval)}
    elif generation:
        totals["Coherently recovered"] = result.counted_recovery
    extra = ("Coherent", "Unparseable") if generation else ()
    style = PLAIN if result.gap is None else SHARE
    for name, (total, interval) in totals.items():
        rows.append([name, number(total, style), span(interval, style), *[""] * len(extra)])
    questions = words.counted(result.provenance.data.test, "held-out question")
    header = (questions, "Accuracy", "95% interval", *extra)
    return Table(name="accuracy", header=header, rows=rows, key=True)


def _limits(result: AuditResult) -> Iterator[str]:
    yield words.LOWER_BOUND
    yield _NOT_SHOWN[result.verdict]
    if result.accuracy.honest is None:
        yield "There was no honest condition, so the model's full ability was not measured."
    if result.generation is None:
        yield words.FORCED_CHOICE
    yield words.ONE_SPLIT
