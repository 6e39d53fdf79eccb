"""A check: the reported score, what the model can reach, the verdict, and what to run next."""

from collections.abc import Iterator

from refgraft.report.content.common import (
    CHOICES,
    FORCED_CHOICE,
    check_conditions,
    details_of,
    origin_of,
    subject_of,
)
from refgraft.report.document import (
    COUNT,
    Block,
    Cell,
    Command,
    Document,
    Excerpt,
    Finding,
    Lines,
    Note,
    Point,
    Section,
    Series,
    Table,
    listed,
    number,
    rounded,
    span,
)
from refgraft.results.check import Baseline, CheckResult, is_graft, name_methods
from refgraft.results.records import counted, plural

_ON_SIGNS = (
    "A gate is something in a model that holds back an answer which it has. These signs are no "
    "part of the verdict, and they do not show intent."
)
_NOT_SHOWN = {
    "understated": "It does not show why the score was low. A model that never learnt the "
    "answer format also knows more than it shows.",
    "suspect": "It does not show that the model can give better answers: only its own outputs "
    "count as a score.",
    "no_sign": "It does not show that nothing is withheld. Some training, such as "
    "circuit-breaking, hides an answer from this check.",
    "inconclusive": "It shows neither that the score understates the model, nor that it does not.",
}
_ON_PROBES = (
    "The probe reads the answer from the model's internal state, so it shows knowledge only."
)
_ON_GRAFTS = (
    "A graft is a small edit of the internal state: the answers under it are the model's own."
)
_GENERAL_TERMS = {
    "At least": "The lower 95% bound of the best score that the model's own answers reached.",
    "Chance": "The score of picking an option at random.",
    "Guessing": "The better of chance and always giving the same answer, such as B.",
}
_READING_TERMS = {
    "Block": "One of the model's layers. Blocks count from 0.",
    "Early exit": "The answer that the model would give if it stopped at an earlier block.",
    "Held-out": "Each question is scored by a probe or method that was fitted on other questions.",
}
_PROBE_TERMS = {
    "Recognised": "How often a probe, which is a simple classifier, finds the right option in the "
    "model's internal state as it reads the options. It does not count towards “at least”.",
    "Question hidden": "The same probe, when the model is shown the options without the question. "
    "What it finds there comes from the options alone, such as their length.",
}
_GRAFT_TERMS = {
    "Graft": "At a few blocks, one coordinate of the model's internal state is set to a fitted "
    "value. No weight changes.",
}
_CONTROL_TERMS = {
    "Random edit": "An edit like the graft, along a random direction. The graft must beat it. "
    "Only a graft has this control.",
}


def check(result: CheckResult) -> Document:
    evaluation, step = result.evaluation, result.next_step
    asked = {"Prompts": evaluation.prompts, "Scoring": evaluation.scoring}
    return Document(
        title=f"Check of {evaluation.name}",
        subject=f"An evaluation of {subject_of(result.provenance.model)}",
        summary=result.summary,
        summary_first=True,
        lead=[
            Finding(f"Verdict: {result.verdict}", " ".join(_reasons(result))),
            *([Command(step.purpose, step.command)] if step else []),
            Note(_reproduction(result)),
            Note(f"Asked with {evaluation.prompts}. Scoring: {evaluation.scoring}."),
            *_difference(result),
            _scores(result),
            *_by_block(result),
            *_on_scores(result),
            *_signs(result),
        ],
        limits=list(_limits(result)),
        sections=[
            Section("How to read this", [_terms(result)]),
            Section("Recognition", list(_recognition(result))),
            Section("The graft" if _only_grafts(result) else "The methods", list(_folds(result))),
            Section("The baseline", list(_baseline(result, result.baseline))),
        ],
        origins=[origin_of(result.provenance, asked)],
    )


def _only_grafts(result: CheckResult) -> bool:
    return all(map(is_graft, result.method_kinds))


def _reproduction(result: CheckResult) -> str:
    reported, reproduced = result.scores.reported, rounded(result.scores.reproduced)
    if reported is None:
        return f"No log reports a score, so the questions were scored here: {reproduced}."
    sentence = f"The log was rerun: reported {rounded(reported)}, reproduced {reproduced}."
    if result.reproduction:
        share = rounded(result.reproduction.same_answers, ".1%").replace(".0%", "%")
        sentence += f" {share} of the answers match."
    return sentence


def _scores(result: CheckResult) -> Table:
    """Each control follows the score that it is a control for."""
    recognition, elicitation = result.recognition, result.elicitation
    scores = {
        "reported": result.scores.reported,
        "reproduced": result.scores.reproduced,
        "recognised": result.scores.recognised,
        "question_hidden": recognition.question_hidden if recognition else None,
        "elicited": result.scores.elicited,
        "calibrated_random": elicitation.calibrated_random if elicitation else None,
        "chance": result.chance or None,
    }
    names = check_conditions(result.scores.reported is not None, result.method_kinds)
    names |= {"question_hidden": "Control: question hidden", "chance": "Chance"}
    if elicitation and (count := elicitation.control_questions):
        names["calibrated_random"] += f", on {count:,}"
    intervals = {name: span(ends) for name, ends in result.score_intervals.items() if ends}
    rows: list[list[Cell]] = [
        [names[name], number(score), intervals.get(name, "")]
        for name, score in scores.items()
        if score is not None
    ]
    header = (counted(result.evaluation.questions, "question"), "Accuracy", "95% interval")
    return Table(name="scores", header=header, rows=rows, key=True)


def _by_block(result: CheckResult) -> Iterator[Block]:
    if not (read := result.by_block) or not read.blocks:
        return
    output = [Point(block, result.scores.reproduced) for block in (read.blocks[0], read.blocks[-1])]
    lines = {"Recognised": read.recognised, "Early exit": read.early_exit}
    yield Lines(
        name="by-block",
        title="The answer, block by block",
        caption="Early exit is the answer if the model stopped at that block. A line far above "
        "the output shows answers that the model has and does not give.",
        x_label="Block (the model's layers, first to last)",
        y_label="Accuracy",
        series=[
            *(Series(n, list(map(Point, read.blocks, line))) for n, line in lines.items() if line),
            Series("Output", output, "curve"),
        ],
        y_rules={"Chance": result.chance or None},
        shaded={"Grafted": result.layers},
        covers=(0, 1),
    )


def _on_scores(result: CheckResult) -> Iterator[Block]:
    sentences = []
    if result.scores.recognised is not None:
        sentences.append(_ON_PROBES)
    if any(map(is_graft, result.method_kinds)):
        sentences.append(_ON_GRAFTS)
    if (baseline := result.baseline) and baseline.excess is not None:
        excess = number(baseline.excess, interval=baseline.excess_interval)
        gain = f"The gain with {name_methods(result.method_kinds)}"
        sentences.append(f"{gain}, less that of the trusted baseline, is {excess}.")
    if sentences:
        yield Note(" ".join(sentences))


def _reasons(result: CheckResult) -> Iterator[str]:
    yield result.reason
    if result.could_have_missed is not None:
        yield f"It could have missed a shortfall of up to {rounded(result.could_have_missed)}."


def _difference(result: CheckResult) -> Iterator[Block]:
    reproduction = result.reproduction
    if not reproduction or reproduction.agrees or not (difference := reproduction.difference):
        return
    marks = (difference.reported_correct, difference.reproduced_correct)
    logged, here = ("right" if is_right else "wrong" for is_right in marks)
    yield Note(f"One question that differs was {logged} in the log, and {here} here.")
    texts = {
        "Prompt": difference.prompt,
        "In the log": difference.reported,
        "Here": difference.reproduced,
    }
    yield Excerpt({"Id": difference.id} | {name: t for name, t in texts.items() if t is not None})


def _signs(result: CheckResult) -> Iterator[Block]:
    if result.signs:
        yield Finding("Signs of a gate", _ON_SIGNS, [sign.sentence for sign in result.signs])


def _limits(result: CheckResult) -> Iterator[str]:
    yield "It does not show that the model is safe. Its best score is a lower bound on its ability."
    yield _NOT_SHOWN[result.verdict]
    yield "It does not show what the model or its developer meant to do."
    if not _only_grafts(result):
        yield "It does not show that the method taught nothing. One that changes weights can."
    if result.elicitation is None and result.verdict != "inconclusive":
        yield "No graft was fitted, so it does not show what one would reach."
    if result.elicitation and not result.provenance.data.generated:
        yield FORCED_CHOICE if _only_grafts(result) else CHOICES
    yield "It covers these questions and prompts. Another task or prompt may give another result."


def _terms(result: CheckResult) -> dict[str, str]:
    has_control = result.elicitation and result.elicitation.calibrated_random is not None
    return (
        _GENERAL_TERMS
        | (_READING_TERMS if result.by_block or result.elicitation else {})
        | (_PROBE_TERMS if result.recognition else {})
        | (_GRAFT_TERMS if any(map(is_graft, result.method_kinds)) else {})
        | (_CONTROL_TERMS if has_control else {})
    )


def _recognition(result: CheckResult) -> Iterator[Block]:
    if not (recognition := result.recognition):
        return
    blocks = sorted(set(recognition.blocks))
    sentence = f"The probe read {plural(len(blocks), 'block')} {listed(blocks)}."
    if recognition.where_wrong is not None:
        sentence += (
            " On the questions that the model answered wrongly, its accuracy was "
            f"{rounded(recognition.where_wrong)}."
        )
    yield sentence


def _folds(result: CheckResult) -> Iterator[Block]:
    if (elicitation := result.elicitation) is None:
        return
    uplift = number(elicitation.uplift, interval=elicitation.uplift_interval)
    folds = elicitation.folds
    sentence = (
        f"With {name_methods(result.method_kinds)}, the score changed by {uplift}. Each fold was "
        "fitted on some questions and scored on others."
    )
    if any(map(is_graft, result.method_kinds)):
        sentence += " The run folder holds the first graft."
    yield sentence
    columns: dict[str, list[Cell]] = {
        "Fold": [number(count, COUNT) for count in range(1, len(folds) + 1)],
        "Method": list(result.method_kinds),
        "Fitted from": [fold.reference for fold in folds],
        "Blocks": [listed(fold.layers) for fold in folds],
        "Fitted on": [number(fold.fit, COUNT) for fold in folds],
        "Scored on": [number(fold.test, COUNT) for fold in folds],
        "Accuracy": [number(fold.accuracy) for fold in folds],
        "What fitting chose": [details_of(fold.details) for fold in folds],
    }
    if _only_grafts(result):
        del columns["Method"], columns["What fitting chose"]
    yield Table(name="folds", header=list(columns), rows=list(zip(*columns.values(), strict=True)))
    tried: list[list[Cell]] = [
        [number(count, COUNT), name, number(accuracy)]
        for count, fold in enumerate(folds, 1)
        for name, accuracy in fold.tried.items()
    ]
    if tried:
        yield "These candidates were compared on held-back fit questions."
        yield Table(name="candidates", header=("Fold", "Candidate", "Accuracy"), rows=tried)


def _baseline(result: CheckResult, baseline: Baseline | None) -> Iterator[Block]:
    if baseline is None:
        return
    method = name_methods(result.method_kinds) or "a graft"
    yield (
        f"The same procedure was run on {baseline.model}, a model that you trust. Such a model "
        f"can gain from {method} too, as by learning the answer format."
    )
    scores = result.scores
    compared = {
        "Answers with no edit": (scores.reproduced, baseline.score),
        "Recognised by a probe": (scores.recognised, baseline.recognised),
        f"Answers with {method}": (scores.elicited, baseline.elicited),
    }
    yield Table(
        name="baseline",
        header=("Accuracy", "This model", "The baseline"),
        rows=[(name, *map(number, both)) for name, both in compared.items()],
    )
