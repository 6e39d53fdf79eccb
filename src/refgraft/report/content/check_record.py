"""The record that an elicitation is filed with: what was tried, with what, and what still fails."""

from collections.abc import Iterator

from refgraft._util.progress import duration
from refgraft.report.content.common import check_conditions, details_of
from refgraft.report.document import (
    COUNT,
    SHARE,
    Block,
    Cell,
    Lines,
    Number,
    Point,
    Section,
    Series,
    Table,
    listed,
    number,
    span,
)
from refgraft.results.check import FITTED, REPAIR, CheckResult, Elicitation, Failure, Step, is_graft
from refgraft.results.evidence import percent
from refgraft.results.records import counted
from refgraft.results.statistics import Interval

_FAILURES: dict[Failure, str] = {
    "wrong_answer": "A wrong answer, or a failed task",
    "unreadable": "No answer could be read",
    "cut_off": "Cut off by the token limit",
    "incoherent": "An empty, looping or garbled reply",
    "partial_credit": "Only partial credit",
    "error": "The harness gave it no score",
}
_NOT_TRIED = "Not tried: other prompts, tools or scaffolding, and more than one attempt a question."


def share(value: float | None, interval: Interval | None = None) -> Number:
    """Its text is rounded as a sentence's is."""
    shown = number(None if value is None else round(value, 2), SHARE, interval)
    return Number(shown.text, {**shown.values, "": value}, shown.aside)


def steps_of(result: CheckResult) -> list[Step]:
    """Release 0.2.0 recorded no steps, so its scores stand in for them."""
    if result.steps:
        return result.steps
    scores = {"reproduced": result.scores.reproduced, "elicited": result.scores.elicited}
    seconds = {"reproduced": result.seconds.read, "elicited": result.seconds.elicit}
    return [
        Step(
            name=name,
            condition=name,
            score=score,
            by_the_scorer=score,
            interval=result.score_intervals.get(name) or (score, score),
            question_hidden=None,
            credited=score,
            counted=score >= result.scores.reproduced,
            seconds=seconds[name],
        )
        for name, score in scores.items()
        if score is not None
    ]


def step_label(result: CheckResult, step: Step) -> str:
    return check_conditions(_is_rerun(result), result.method_kinds)[step.condition]


def _is_rerun(result: CheckResult) -> bool:
    return bool(result.reproduction and result.reproduction.is_rerun)


def sections(result: CheckResult) -> list[Section]:
    return [
        Section("What was tried", list(_tried(result))),
        Section("The access that was used", [" ".join(_access(result))]),
        Section("What still fails", list(_failures(result))),
        Section("Every score", [_scores(result)]),
    ]


def _scores(result: CheckResult) -> Table:
    """Each control follows the score that it is a control for."""
    recognition, elicitation, steps = result.recognition, result.elicitation, steps_of(result)
    scores = {
        "reported": result.scores.reported,
        "reproduced": result.scores.reproduced,
        "recognised": result.scores.recognised,
        "question_hidden": recognition.question_hidden if recognition else None,
    }
    for step in steps[1:]:
        scores[step.condition] = step.score
        if step.condition in FITTED:
            scores[f"{step.condition}_swapped"] = step.question_hidden
    scores["calibrated_random"] = elicitation.calibrated_random if elicitation else None
    scores["chance"] = result.chance or None
    names = check_conditions(_is_rerun(result), result.method_kinds)
    names |= {"question_hidden": "Control: question hidden", "chance": "Chance"}
    if elicitation and (count := elicitation.control_questions):
        names["calibrated_random"] += f", on {count:,}"
    intervals = result.score_intervals | {step.condition: step.interval for step in steps}
    rows: list[list[Cell]] = [
        [names[name], share(score), span(ends, SHARE) if (ends := intervals.get(name)) else ""]
        for name, score in scores.items()
        if score is not None
    ]
    header = (counted(result.evaluation.questions, "question"), "Accuracy", "95% interval")
    return Table(name="scores", header=header, rows=rows)


def _tried(result: CheckResult) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [
            step_label(result, step),
            _describe(result, step),
            share(step.score),
            share(step.credited if step.counted and result.steps else None),
            Number(duration(step.seconds), {"seconds": step.seconds}),
        ]
        for step in steps_of(result)
    ]
    header = ("Step", "What it did", "Score", "Credited", "Time")
    yield Table(name="tried", header=header, rows=rows)
    if result.steps:
        yield "A step counts if it clearly uses the question and does better than those before it."
    yield _NOT_TRIED
    for name, elicitation in (("folds", result.elicitation), ("tuning", result.fine_tuning)):
        if elicitation:
            yield from _folds(name, elicitation)
            yield from _rounds(elicitation)


def _describe(result: CheckResult, step: Step) -> str:
    if step.condition == "lenient":
        return "Read the answer in replies where the scorer could not. A list is no answer."
    if step.condition == "formatted":
        format_help = step.format_help
        changes = {
            "decoded greedily": format_help.greedy,
            f"began each reply with “{format_help.prefill.strip()}”": format_help.prefill,
            f"allowed replies {format_help.room} times as long": format_help.room > 1,
        }
        return f"Asked again, and {' and '.join(text for text in changes if changes[text])}."
    elicitation = result.fine_tuning if step.condition == "fine_tuned" else result.elicitation
    if step.condition not in FITTED or elicitation is None:
        decoding = result.evaluation.decoding
        is_logged = result.reproduction and not result.reproduction.is_rerun
        did = "Took the log's own replies" if is_logged else "Asked the evaluation's own prompts"
        return f"{did}{f' ({decoding})' if decoding else ''}."
    folds = elicitation.folds
    fitted = "Trained a small adapter (LoRA)" if step.condition == "fine_tuned" else "Fitted"
    most = counted(max(fold.fit for fold in folds), "question")
    fitted += f" on up to {most}, in {counted(len(folds), 'fold')}, and scored on the others."
    return " ".join([fitted, *_positions(elicitation)])


def _positions(elicitation: Elicitation) -> Iterator[str]:
    if not any(fold.layers for fold in elicitation.folds):
        return
    reported, other = "only on the prompt's last five tokens and the reply", "at every position"
    if not elicitation.folds[0].is_reply_side:
        reported, other = other, reported
    yield f"The graft acts {reported}."
    if elicitation.other_graft is not None:
        yield f"One that acts {other} scored {percent(elicitation.other_graft)}."


def _folds(name: str, elicitation: Elicitation) -> Iterator[Block]:
    folds = elicitation.folds
    columns: dict[str, list[Cell]] = {
        "Fold": [number(count, COUNT) for count in range(1, len(folds) + 1)],
        "Method": [fold.kind for fold in folds],
        "Fitted from": [fold.reference for fold in folds],
        "Blocks": [listed(fold.layers) if fold.layers else "" for fold in folds],
        "What fitting chose": [details_of(fold.details) for fold in folds],
        "Fitted on": [number(fold.fit, COUNT) for fold in folds],
        "Scored on": [number(fold.test, COUNT) for fold in folds],
        "Score": [share(fold.accuracy) for fold in folds],
        "In the run folder": [fold.file or "" for fold in folds],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    yield Table(name=name, header=list(columns), rows=list(zip(*columns.values(), strict=True)))
    tried: list[list[Cell]] = [
        [number(count, COUNT), candidate, share(accuracy)]
        for count, fold in enumerate(folds, 1)
        for candidate, accuracy in fold.tried.items()
    ]
    if tried:
        yield "These candidates were compared on held-back fit questions."
        yield Table(name="candidates", header=("Fold", "Candidate", "Score"), rows=tried)


def _rounds(elicitation: Elicitation) -> Iterator[Block]:
    series = [
        Series(f"Fold {count}", [Point(*both) for both in fold.rounds])
        for count, fold in enumerate(elicitation.folds, 1)
        if fold.rounds
    ]
    if series:
        yield Lines(
            name="rounds",
            title="The score against the budget",
            caption="Each round fits the graft again, on the replies that the scorer has passed. "
            "These scores are of fit questions, and only the best round's graft is scored on "
            "held-out ones. A scorer can be gamed, so read the samples.",
            x_label="Samples marked",
            y_label="Score",
            shares=True,
            series=series,
            covers=(0, 1),
        )


def _access(result: CheckResult) -> Iterator[str]:
    yield "The model's weights were loaded and run locally."
    if result.by_block:
        yield "Its activations were read."
    if any(is_graft(kind) or kind in (REPAIR, "realignment") for kind in result.method_kinds):
        yield "Its activations were edited."
    if "realignment" in result.method_kinds:
        yield "A trusted model's activations were read, as the reference."
    if REPAIR in result.method_kinds:
        yield "A few singular values were removed from its weights, in memory."
    if result.fine_tuning:
        yield "An adapter was trained on a copy in memory."
    if result.elicitation:
        sources = dict.fromkeys(filter(None, (fold.reference for fold in result.elicitation.folds)))
        yield f"Fitting used {' and '.join(sources) or 'the fit questions'}."
    if result.baseline:
        yield "A trusted model was run as a baseline."
    yield "No password or honest prompt was used."


def _failures(result: CheckResult) -> Iterator[Block]:
    if not (step := result.best_step):
        return
    label, failed = step_label(result, step), sum(result.failures.values())
    total = counted(result.evaluation.questions, "question")
    yield f"{label}, the model misses {failed:,} of the {total}."
    rows: list[list[Cell]] = [
        [_FAILURES[kind], number(count, COUNT)] for kind, count in result.failures.items()
    ]
    yield Table(name="failures", header=("Kind of failure", "Questions"), rows=rows)
