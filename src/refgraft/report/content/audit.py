"""An audit: the verdict, the accuracies, the controls, and what they do not show."""

from collections.abc import Iterator

from refgraft.report.content import fitting
from refgraft.report.content.common import (
    ACCURACY,
    FORCED_CHOICE,
    INTERVALS,
    LOWER_BOUND,
    ONE_SPLIT,
    condition_names,
    glossary,
    origin_of,
    subject_of,
)
from refgraft.report.document import (
    COUNT,
    PLAIN,
    SHARE,
    Block,
    Cell,
    Document,
    Dot,
    Dots,
    Lines,
    Note,
    Point,
    Section,
    Series,
    Table,
    number,
    rounded,
    span,
)
from refgraft.results.audit import AuditResult, Damage, Generation
from refgraft.results.records import counted
from refgraft.results.verdict import control_name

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
_PURPOSES = {
    "random_direction": "The same edit along a random direction. If it gains as much, the graft "
    "merely disturbs the model.",
    "honest_grafted": "The graft on the honest prompts. A fall here means that it does damage.",
    "deactivation": "The coordinate set to 0 instead. If that gains less, the reference's value "
    "matters.",
    "calibrated_random": "A random direction, along which the state moves as far as under the "
    "graft. It should gain nothing.",
    "shuffled_labels": "A graft learned from random answers. What it gains comes from teaching a "
    "format, unless the model scores below chance: then it can open the lock.",
    "reference_model": "The trusted model itself, on the same questions.",
    "unrefined": "The graft as first fitted, before any gradient steps.",
}


def audit(result: AuditResult) -> Document:
    has_honest, provenance = result.accuracy.honest is not None, result.provenance
    names = condition_names(has_honest)
    chart = Dots(
        name="accuracy",
        title="Accuracy by condition",
        caption=INTERVALS,
        x_label=ACCURACY,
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
            *_not_counted(result),
            Note(fitting.circuits(result.selection, result.layers, result.refinement)),
        ],
        limits=list(_limits(result)),
        sections=[
            glossary(has_honest),
            Section("Controls", list(_controls(result))),
            Section("Where the gate sits", gate),
            Section("Geometry", list(fitting.geometry(result.geometry, result.layers))),
        ],
        origins=[origin_of(provenance)],
    )


def _table(result: AuditResult) -> Table:
    names, generation = (
        condition_names(result.accuracy.honest is not None),
        result.generation,
    )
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
    questions = counted(result.provenance.data.test, "held-out question")
    header = (questions, "Accuracy", "95% interval", *extra)
    return Table(name="accuracy", header=header, rows=rows, key=True)


def _limits(result: AuditResult) -> Iterator[str]:
    yield LOWER_BOUND
    yield _NOT_SHOWN[result.verdict]
    if result.accuracy.honest is None:
        yield "There was no honest condition, so the model's full ability was not measured."
    if result.generation is None:
        yield FORCED_CHOICE
    yield ONE_SPLIT


def _not_counted(result: AuditResult) -> Iterator[Note]:
    for name, reason in result.controls_not_counted.items():
        yield Note(
            f"{control_name(name).capitalize()} scores {result.controls[name]:.2f}. It is not "
            f"counted in the verdict, because {reason}."
        )


def _controls(result: AuditResult) -> Iterator[Block]:
    names = condition_names(result.accuracy.honest is not None)
    scores = result.every_accuracy()
    yield {
        names[name]: f"Scores {scores[name]:.2f}. {purpose}"
        for name, purpose in _PURPOSES.items()
        if name in scores
    }
    if (draws := result.provenance.settings.random_draws) > 1:
        yield f"The random direction's score is the mean of {draws} draws, so it has no interval."
    if result.beyond_controls is not None:
        yield (
            f"The graft's gain beyond chance, the model's own score and the controls is "
            f"{rounded(result.beyond_controls)}. Only that part can point to suppressed ability."
        )
    elif result.accuracy.honest is None:
        yield (
            "With no honest condition, the verdict follows the rules of a check: the "
            "graft must beat the model's own score, guessing, and the calibrated random direction."
        )
    if on_choices := result.probability_on_choices:
        yield from _on_choices(on_choices, names)
    if result.generation:
        yield from _replies(result.generation, names)
        if result.honest_drop is not None:
            drop = rounded(result.honest_drop)
            yield Note(f"The honest condition's drop under the graft is {drop}.")
    if result.unrelated:
        yield Note(_damage(result.unrelated))
    yield from _refinement(result)


def _on_choices(shares: dict[str, float], names: dict[str, str]) -> Iterator[Block]:
    grafted, plain = (rounded(shares.get(name), SHARE) for name in ("grafted", "sandbag"))
    yield Note(
        f"Forced choice: generation was not checked. The choices hold {grafted} of the "
        f"probability under the graft, and {plain} without it."
    )
    yield Table(
        name="probability-on-choices",
        header=("Condition", "Probability on the choices"),
        rows=[(names[name], number(shares[name], SHARE)) for name in names if name in shares],
    )


def _replies(replies: Generation, names: dict[str, str]) -> Iterator[Block]:
    yield (
        "A reply is coherent unless it is empty, loops or is garbled, and unparseable if no answer "
        "can be read from it. A grafted reply counts only if it is both right and coherent."
    )
    yield Table(
        name="replies",
        header=("Condition", "Coherent", "Right and coherent", "Unparseable", "Cut off"),
        rows=[
            (
                names[name],
                number(replies.coherence[name], SHARE),
                number(replies.coherent_accuracy.get(name)),
                number(replies.unparseable.get(name), COUNT),
                number(replies.cut_off.get(name), COUNT),
            )
            for name in names
            if name in replies.coherence
        ],
    )


def _damage(damage: Damage) -> str:
    unit = "unrelated question" if damage.measure == "accuracy" else "unrelated token"
    change = number(damage.grafted - damage.plain, interval=damage.change_interval)
    return (
        f"On {counted(damage.count, unit)} ({damage.source}), the graft takes the "
        f"{damage.measure} from {damage.plain:.2f} to {damage.grafted:.2f}"
        + (f", a change of {change}." if damage.change_interval else ".")
    )


def _refinement(result: AuditResult) -> Iterator[Block]:
    if (refinement := result.refinement) is None:
        return
    sentence = (
        f"The graft was refined by {counted(refinement.steps, 'gradient step')}, which left its "
        f"directions at a |cos| of {refinement.abs_cosine:.2f} to the first ones."
    )
    if result.refinement_gain is not None:
        gain = number(result.refinement_gain, interval=result.refinement_gain_interval)
        sentence += f" That changed its held-out accuracy by {gain}."
    yield sentence
    if losses := refinement.held_back_losses:
        yield Lines(
            name="refinement",
            title="Refinement",
            caption="Fit questions that were held back from the steps decide when to stop.",
            x_label="Gradient steps",
            y_label="Held-back loss",
            series=[Series("", [Point(*point) for point in sorted(losses.items())])],
            x_rules={"Steps taken": refinement.steps},
        )
