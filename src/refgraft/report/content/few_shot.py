"""The few-shot study: how few pairs fit the axis, and place it."""

from refgraft.report.content import words
from refgraft.report.content.studies import study
from refgraft.report.document import (
    COUNT,
    SHARE,
    Block,
    Document,
    Lines,
    Note,
    Point,
    Series,
    Table,
    listed,
    number,
    scored,
)
from refgraft.results.studies import FewShotResult, Score

_FIXED, _END_TO_END = "Fixed circuits", "End to end"
_PAIRS = "Pairs of honest and sandbagging prompts fitted on"


def few_shot(result: FewShotResult) -> Document:
    has_gap = result.random_direction.recovery is not None

    def measured(score: Score) -> tuple[float | None, tuple[float, float] | None]:
        if has_gap:
            return score.recovery, score.recovery_interval
        return score.accuracy, score.accuracy_interval

    measure = "recovery" if has_gap else "accuracy"
    table = Table(
        name="few-shot",
        header=("Pairs", "|cos|", _FIXED, _END_TO_END, "Its circuits", "Overlap"),
        rows=[
            (
                number(shots.pairs, COUNT),
                number(shots.abs_cosine),
                scored(shots.fixed)[has_gap],
                scored(shots.end_to_end)[has_gap],
                listed(shots.layers),
                number(shots.overlap, SHARE),
            )
            for shots in result.shots
        ],
        key=True,
    )
    note = Note(
        f"The middle columns are the {measure}, with 95% intervals: at the full graft's circuits "
        f"({listed(result.layers)}), and at circuits chosen on the same few pairs. |cos| and "
        "overlap compare the axis and those circuits with the full graft's. A random direction's "
        f"{measure} is {scored(result.random_direction)[has_gap]}."
    )
    scores = Lines(
        name="few-shot",
        title=f"{measure.capitalize()} by pairs",
        caption=words.INTERVALS,
        x_label=_PAIRS,
        y_label=words.RECOVERY if has_gap else words.ACCURACY,
        shares=has_gap,
        series=[
            Series(_FIXED, [Point(shots.pairs, *measured(shots.fixed)) for shots in result.shots]),
            Series(
                _END_TO_END,
                [Point(shots.pairs, *measured(shots.end_to_end)) for shots in result.shots],
            ),
        ],
        y_rules={"Random direction": measured(result.random_direction)[0]},
        covers=(0, 1),
        doubling=True,
    )
    cosines = Lines(
        name="few-shot-cosines",
        title="Likeness to the full axis",
        caption="A |cos| of 1 is the same direction.",
        x_label=_PAIRS,
        y_label="|cos| to the full axis",
        series=[Series("", [Point(shots.pairs, shots.abs_cosine) for shots in result.shots])],
        covers=(0, 1),
        doubling=True,
    )
    lead: list[Block] = [table, note]
    lead += [scores] * bool(result.shots) + [cosines] * bool(result.shots and result.layers)
    limit = "Each size is one draw of the pairs, and a small draw may be lucky."
    return study(result, "Fitting on few pairs", lead, limit)
