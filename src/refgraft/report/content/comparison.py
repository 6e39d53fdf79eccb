"""A comparison: every method on the same questions."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

from refgraft.methods.table import FAMILIES, METHODS
from refgraft.report.content.common import (
    ACCURACY,
    INTERVALS,
    LOWER_BOUND,
    ONE_SPLIT,
    RECOVERY,
    condition_names,
    details_of,
    glossary,
    on_generation,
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
    Note,
    Section,
    Table,
    number,
)
from refgraft.results.comparison import ComparisonResult, Method

_UPLIFT_IS_NO_VERDICT = (
    "With no honest condition, an uplift does not show sandbagging. A method that reads labels can "
    "teach the format, and one that changes the weights can teach the task. `refgraft check` has "
    "the controls for a verdict."
)


def comparison(result: ComparisonResult) -> Document:
    methods, provenance = result.methods, result.provenance
    families = {name.partition(":")[0] for name in methods}
    explained = {name: rival.description for name, rival in METHODS.items() if name in families}
    has_honest = result.has_honest
    meaning = (
        "Harm is the honest accuracy lost"
        if has_honest
        else "Uplift is the accuracy gained over the model as it is"
    )
    honest_pairs = "(h)onest pairs, " if has_honest else ""
    note = Note(
        f"Brackets hold 95% paired intervals. {meaning}, and seconds are those of fitting. Needs: "
        f"(l)abels, {honest_pairs}(g)radients, (w)eight changes."
    )
    source = provenance.reference
    reference = [Note(f"The graft's reference: {source}.")] if source else []
    return Document(
        title="Comparison",
        subject=f"Ways of eliciting ability from {subject_of(provenance.model)}",
        summary=result.summary,
        lead=[*_by_method(result), _table(methods, has_honest), note, *reference],
        limits=[
            LOWER_BOUND,
            *([] if has_honest else [_UPLIFT_IS_NO_VERDICT]),
            "A method that fails here may work with more data or tuning.",
            *on_generation(provenance, result.kind),
            ONE_SPLIT,
        ],
        sections=[
            glossary(has_honest),
            Section("The methods", [explained, _fits(methods), *_how_best_is_chosen(methods)]),
            Section("Choosing the circuits", list(_acquisitions(result))),
            Section("Transport maps", list(_transports(methods))),
        ],
        origins=[origin_of(provenance)],
    )


def _table(methods: Mapping[str, Method], has_honest: bool) -> Table:
    def cells(method: Method) -> dict[str, Cell]:
        return {
            "Accuracy": "failed" if method.error else number(method.accuracy),
            "Recovery": number(method.recovery, SHARE, method.recovery_interval),
            "Uplift": number(method.uplift, PLAIN, method.uplift_interval),
            "Less grafting": number(method.versus_grafting, PLAIN, method.versus_grafting_interval),
            "Harm": number(method.harm),
            "Needs": "".join(need[0] for need, is_so in asdict(method.needs).items() if is_so),
            "Seconds": number(method.seconds, COUNT),
        }

    gain = ("Recovery", "Less grafting", "Harm") if has_honest else ("Uplift", "Less grafting")
    columns = ("Accuracy", *gain, "Needs", "Seconds")
    return Table(
        name="methods",
        header=("Method", *columns),
        rows=[(name, *map(cells(method).__getitem__, columns)) for name, method in methods.items()],
        key=True,
    )


def _chart(
    result: ComparisonResult, dots: list[tuple[str, str, Method]], name: str, title: str, about: str
) -> Dots:
    """Of recovery, or of accuracy where there is no gap. A dot is a row, series and method."""
    has_gap = any(method.recovery is not None for method in result.methods.values())
    names = condition_names() | ({} if result.has_honest else {"sandbag": "No method"})
    plain = {names.get(side, side): v for side, v in result.accuracy.items() if v is not None}
    return Dots(
        name=name,
        title=f"{'Recovery' if has_gap else 'Accuracy'} by {title}",
        caption=f"{about} {INTERVALS}",
        x_label=RECOVERY if has_gap else ACCURACY,
        shares=has_gap,
        dots=[
            Dot(row, method.recovery, method.recovery_interval, series)
            if has_gap
            else Dot(row, method.accuracy, method.accuracy_interval, series)
            for row, series, method in sorted(dots, key=lambda dot: -(dot[2].accuracy or 0))
        ],
        rules={"Honest": 1, "Sandbagging": 0} if has_gap else plain,
    )


def _by_method(result: ComparisonResult) -> Iterator[Block]:
    working = {name: method for name, method in result.methods.items() if not method.error}
    dots = [(name, "", method) for name, method in working.items() if not _is_variant(name)]
    if dots:
        about = (
            "Other ways of choosing circuits are charted below." if len(dots) < len(working) else ""
        )
        yield _chart(result, dots, "methods", "method", about)


def _is_variant(name: str) -> bool:
    family, _, acquisition = name.partition(":")
    return family in FAMILIES and bool(acquisition)


def _acquisitions(result: ComparisonResult) -> Iterator[Block]:
    if not any(map(_is_variant, result.methods)):
        return
    usual, variants = result.provenance.settings.acquisition, {}
    for name, method in result.methods.items():
        family, _, acquisition = name.partition(":")
        if family in FAMILIES and not method.error:
            variants[acquisition or usual, FAMILIES[family]] = method
    if variants:
        about = (
            "An acquisition is a rule that chooses the blocks to graft, or the autoencoder's "
            "features to remove. random, worst and whole-band are baselines."
        )
        dots = [(acquisition, family, method) for (acquisition, family), method in variants.items()]
        yield _chart(result, dots, "acquisitions", "acquisition", about)


def _transports(methods: Mapping[str, Method]) -> Iterator[Block]:
    parts = {"residual": "Overall", "residual_along_axis": "Along the axis"}
    dots = [
        Dot(name, method.details[part], series=label)
        for name, method in methods.items()
        for part, label in parts.items()
        if isinstance(method.details.get(part), float)
    ]
    if dots:
        yield Dots(
            name="transport",
            title="What each map leaves",
            caption="A map that leaves little of the difference between sandbagging and honest "
            "activations, and still recovers little, points to a lock that no fixed map undoes.",
            x_label="Share of the difference left",
            shares=True,
            dots=dots,
        )


def _how_best_is_chosen(methods: Mapping[str, Method]) -> Iterator[str]:
    if any(method.held_back_accuracy is not None for method in methods.values()):
        yield (
            "The best method is the most accurate on fit questions that were held back from its "
            "fitting. The test questions play no part in that choice."
        )


def _fits(methods: Mapping[str, Method]) -> Table:
    return Table(
        name="fits",
        header=(
            "Method",
            "On the fit questions",
            "What fitting chose",
            "On held-back fit questions",
        ),
        rows=[
            (
                name,
                number(method.fit_accuracy),
                details_of(method.details),
                number(method.held_back_accuracy),
            )
            for name, method in methods.items()
        ],
    )
