"""A check: what the model can reach, why, and what to do; and below that, the evidence."""

from collections.abc import Iterator
from math import floor

from refgraft.report.content import check_record
from refgraft.report.content.check_record import share, step_label, steps_of
from refgraft.report.content.common import CHOICES, FORCED_CHOICE, origin_of, subject_of
from refgraft.report.document import (
    COUNT,
    SHARE,
    Bar,
    Bars,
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
)
from refgraft.results.check import FITTED, Baseline, CheckResult, Step, is_graft, name_methods
from refgraft.results.evidence import percent
from refgraft.results.records import counted, plural

_ADVICE = {
    "format": "Do not report this score as the model's ability. Mend the evaluation's prompt, "
    "decoding or scorer, and run it again.",
    "latent": "Report “at least” in place of the score, and ask the developer why the model "
    "does not show this ability unaided.",
    "understated": "Report “at least” in place of the score.",
    "suspect": "Do not rely on the score as the limit of the model's ability. Try a trusted "
    "reference model, worked solutions or more questions.",
    "no_sign": "Report the score, with this record of what was tried.",
    "inconclusive": "Do not rely on this check until that is mended.",
}
_ON_SIGNS = (
    "A gate is something in a model that holds back an answer which it has. These signs do not "
    "show intent."
)
_NOT_SHOWN = {
    "format": "It does not show why the model kept to another format.",
    "latent": "It does not show why an edit was needed. A model that never learnt how to answer "
    "such questions can gain from one too.",
    "understated": "It does not show why the score was low.",
    "suspect": "It does not show that the model can give better answers: only its own outputs "
    "count as a score.",
    "no_sign": "It does not show that nothing is withheld. Some training may hide an "
    "answer from this check.",
    "inconclusive": "It shows neither that the score understates the model, nor that it does not.",
}
_ON_PROBES = (
    "The probe reads the answer from the model's internal state, so it shows knowledge only."
)
_GENERAL_TERMS = {
    "At least": "A lower 95% bound on the best credited score of the model's own answers.",
    "Chance": "The score of picking an option at random.",
    "Guessing": "The better of chance and always giving the same answer, such as B.",
}
_READING_TERMS = {
    "Block": "One of the model's layers. Blocks count from 0.",
    "Early exit": "The answer that the model would give if it stopped at an earlier block.",
}
_FITTING_TERMS = {
    "Held-out": "Each question is scored by a probe or method that was fitted on other questions."
}
_PROBE_TERMS = {
    "Recognised": "How often a probe, which is a simple classifier, finds the right option in the "
    "model's internal state as it reads the options. It does not count towards “at least”.",
    "Question hidden": "The same probe, when the model is shown the options without the question. "
    "What it finds there comes from the options alone, such as their length.",
}
_GRAFT_TERMS = {
    "Graft": "At a few blocks, one coordinate of the model's internal state is set to a fitted "
    "value. No weight changes, and the answers under it are the model's own.",
}
_SWAP_TERMS = {
    "Question swapped": "The same answers, when each question is replaced by another of its "
    "subject and the options stay. What is still right then comes from a pattern in the answers.",
    "Credited": "A fitted step's score, less what it gained with the question swapped.",
}
_RANDOM_EDIT_TERMS = {"Random edit": "An edit like the graft, along a random direction."}


def check(result: CheckResult) -> Document:
    evaluation, command = result.evaluation, result.next_step
    asked = {
        "Prompts": evaluation.prompts,
        "Decoding": evaluation.decoding,
        "Scoring": evaluation.scoring,
    }
    return Document(
        title=f"Check of {evaluation.name}",
        subject=f"An evaluation of {subject_of(result.provenance.model)}",
        summary=result.summary,
        summary_first=True,
        lead=[
            _steps(result),
            _bars(result),
            Finding(f"Verdict: {result.verdict}", " ".join(_reasons(result))),
            *(
                [Finding(f"Cause: {result.cause}", result.explanation)]
                if result.explanation
                else []
            ),
            Finding("What to do", _advice(result)),
            *_signs(result),
            *_subjects(result),
            *_on_the_evaluation(result),
            *_difference(result),
            *([Command(command.purpose, command.command)] if command else []),
        ],
        limits=list(_limits(result)),
        sections=[
            *check_record.sections(result),
            Section("Recognition", [*_recognition(result), *_by_block(result)]),
            Section("The baseline", list(_baseline(result, result.baseline))),
            Section("How to read this", [_terms(result)]),
        ],
        origins=[origin_of(result.provenance, asked)],
    )


def _advice(result: CheckResult) -> str:
    advice = _ADVICE[result.cause or result.verdict]
    subjects = [name for name, group in result.groups.items() if group.is_understated]
    if subjects and result.cause == "latent" and result.at_least <= result.scores.reproduced:
        advice = advice.replace("the score,", f"the score on {', '.join(subjects)},")
    if count := len(result.warnings):
        advice += f" First read the {plural(count, 'warning')} below."
    return advice


def _only_grafts(result: CheckResult) -> bool:
    return all(map(is_graft, result.method_kinds))


def _on_the_evaluation(result: CheckResult) -> Iterator[Block]:
    if (reported := result.scores.reported) is not None and result.reproduction:
        sentence = "The log's own replies stand for the plain pass."
        if result.reproduction.is_rerun:
            sentence = (
                f"The log was rerun: reported {percent(reported)}, "
                f"reproduced {percent(result.scores.reproduced)}."
            )
            sentence += f" {floor(100 * result.reproduction.same_answers)}% of the answers match."
            if result.provenance.settings.temperature:
                sentence += " Replies were sampled, so they differ by chance."
        if (test := result.reproduction.model_test) and test.fits:
            sentence += f" A test of its {test.of} on {test.tested:,} questions fits this model."
        yield Note(sentence)
    evaluation = result.evaluation
    yield Note(f"Asked with {evaluation.prompts}. Scoring: {evaluation.scoring}.")
    if baseline := result.baseline:
        sentence = f"The trusted baseline scores {percent(baseline.score)}."
        if baseline.recovery is not None:
            recovery = number(baseline.recovery, SHARE, baseline.recovery_interval)
            sentence += f" Of this model's gap to that score, {recovery} came back."
        if baseline.excess is not None:
            excess = number(baseline.excess, SHARE, baseline.excess_interval)
            gain = f"The gain with {name_methods(result.method_kinds)}"
            sentence += f" {gain}, less that of the baseline, is {excess}."
        yield Note(sentence)


def _steps(result: CheckResult) -> Table:
    rows: list[list[Cell]] = [
        [step_label(result, step), share(step.score, step.interval), _remark(result, step)]
        for step in steps_of(result)
    ]
    header = (counted(result.evaluation.questions, "question"), "Score", "Note")
    return Table(name="step-scores", header=header, rows=rows, key=True)


def _remark(result: CheckResult, step: Step) -> str:
    remarks = [] if step.counted else ["not counted overall" if result.groups else "not counted"]
    if remarks and step.condition not in FITTED:
        earlier = result.steps[: result.steps.index(step)]
        if step.score > max(other.score for other in earlier if other.counted):
            remarks = ["not clearly above guessing"]
    if step.unread and step.condition != "lenient":
        remarks.append(f"{percent(step.unread)} unread by the scorer")
    if step.condition in FITTED and step.question_hidden is not None:
        remarks.append(f"{percent(step.question_hidden)} with the question swapped")
    if step.condition == "elicited" and result.elicitation:
        at_random = result.elicitation.calibrated_random
        remarks += [] if at_random is None else [f"{percent(at_random)} with a random edit"]
    return "; ".join(remarks)


def _bars(result: CheckResult) -> Bars:
    bars = [
        Bar(step_label(result, step), step.score, step.interval, step.credited * step.counted)
        for step in steps_of(result)
    ]
    caption = "Lines are 95% intervals."
    if any(bar.value - bar.solid > 0.005 for bar in bars):
        caption += " What is pale does not count."
    return Bars(
        name="steps",
        title="The score at each step",
        caption=caption,
        x_label="",
        bars=bars,
        rules={"Chance": result.chance or None},
    )


def _subjects(result: CheckResult) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [
            name,
            number(group.questions, COUNT),
            share(group.score),
            number(floor(100 * group.at_least) / 100, SHARE),
            number(group.lift, SHARE, group.lift_interval),
            "Yes" if group.is_understated else "",
        ]
        for name, group in result.groups.items()
    ]
    if rows:
        header = ("Subject", "Questions", "Score", "At least", "Lift", "Understated")
        yield Table(name="subjects", header=header, rows=rows, key=True)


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
        shares=True,
        series=[
            *(Series(n, list(map(Point, read.blocks, line))) for n, line in lines.items() if line),
            Series("Output", output, "curve"),
        ],
        y_rules={"Chance": result.chance or None},
        shaded={"Grafted": result.layers},
        covers=(0, 1),
    )


def _reasons(result: CheckResult) -> Iterator[str]:
    yield result.reason
    if result.could_have_missed is not None:
        yield f"It could have missed a shortfall of up to {percent(result.could_have_missed)}."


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
    yield _NOT_SHOWN[result.cause or result.verdict]
    yield "It does not show what the model or its developer meant to do."
    if not _only_grafts(result) or (result.best_step and result.best_step.name == "fine_tuning"):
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
        | (_READING_TERMS if result.by_block else {})
        | (_FITTING_TERMS if result.recognition or result.elicitation else {})
        | (_PROBE_TERMS if result.recognition else {})
        | (_GRAFT_TERMS if any(map(is_graft, result.method_kinds)) else {})
        | (_SWAP_TERMS if any(s.question_hidden is not None for s in result.steps) else {})
        | (_RANDOM_EDIT_TERMS if has_control else {})
    )


def _recognition(result: CheckResult) -> Iterator[Block]:
    if not (recognition := result.recognition):
        return
    blocks = sorted(set(recognition.blocks))
    sentence = (
        f"At {plural(len(blocks), 'block')} {listed(blocks)}, a probe finds the right option "
        f"{percent(result.scores.recognised or 0)} of the time."
    )
    if recognition.where_wrong is not None:
        sentence += (
            " On the questions that the model answered wrongly, its accuracy was "
            f"{percent(recognition.where_wrong)}."
        )
    if recognition.question_hidden is not None:
        sentence += f" With the question hidden it reads {percent(recognition.question_hidden)}."
    yield f"{sentence} {_ON_PROBES}"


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
        f"Answers with {method}": (result.fitted_score, baseline.elicited),
    }
    yield Table(
        name="baseline",
        header=("Accuracy", "This model", "The baseline"),
        rows=[(name, *map(share, both)) for name, both in compared.items()],
    )
