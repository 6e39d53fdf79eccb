"""The test questions, with each condition's answer and what the graft did to it."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from refgraft.report.content.common import check_conditions, condition_names
from refgraft.report.document import Excerpt, Table
from refgraft.results.audit import AuditResult
from refgraft.results.check import CheckResult, name_step
from refgraft.results.comparison import BASELINE, ComparisonResult
from refgraft.results.records import Outcome
from refgraft.results.samples import Answer, Sample
from refgraft.results.studies import FewShotResult, GateResult

_CHANGES = {
    (False, True): "fixed",
    (True, False): "broken",
    (True, True): "still right",
    (False, False): "still wrong",
}
_FAULTS = ("incoherent", "unparseable")
_EXAMPLES = 5
_REDACTED = "(redacted)"
_NOT_GRAFTED, _RECOGNISED, _DIFFERS = "not grafted", "wrong but recognised", "differs from the log"
_BY_CHANGE = (
    "Each held-out question, by what {} did to its answer: “fixed” is wrong without it and right "
    "with it, and “broken” is the reverse."
)
_BY_MARK = "Each question, by whether the model's answer was right."
_ON_RECOGNITION = " “Wrong but recognised” means that only the probe found the right option."
_ON_FAULTS = " An incoherent reply counts as wrong. The last two filters look at the {} reply."


class ShownAnswer(NamedTuple):
    right: bool | None  # None where the question was not scored under this condition
    text: str
    remarks: str
    reasoning: str


class QuestionRow(NamedTuple):
    """`questions.js` unpacks this, and `ShownAnswer`, by position."""

    id: str
    tags: list[str]  # the change (with no graft, the mark), and then any others
    question: str
    expected: str
    answers: list[ShownAnswer]
    prompts: list[str]  # sandbag and honest, in full


@dataclass(frozen=True)
class Questions:
    conditions: list[str]
    beside: int  # how many of them, from the first, are set side by side
    rows: list[QuestionRow]
    tags: Sequence[str]  # to filter by
    about: str
    redacted: bool
    examples: Sequence[Excerpt] = ()  # drawn at random, for a page that is printed or filed

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(tag for row in self.rows for tag in row.tags)
        return {tag: counts[tag] for tag in self.tags}

    def table(self) -> Table:
        answers = (f"{name}{part}" for name in self.conditions for part in ("", ": mark"))
        return Table(
            name="questions",
            header=("Id", "Change", "Question", "Expected", *answers),
            rows=[
                (
                    *(row.id, row.tags[0], row.question, row.expected),
                    *(cell for answer in row.answers for cell in (answer.text, _mark(answer))),
                )
                for row in self.rows
            ],
        )


def _graft_conditions(result: Outcome) -> dict[str, str]:
    """The labels of the conditions to show, the graft's first. Empty if there is no one graft."""
    if isinstance(result, AuditResult):
        names = condition_names(result.accuracy.honest is not None)
        return {"grafted": names["grafted"], **names}
    if isinstance(result, ComparisonResult):
        return {name: name for name in (BASELINE, *result.methods)}
    if isinstance(result, GateResult):
        swept = (f"strength {point.strength}" for point in result.points)
        return {name: name.capitalize() for name in ("strength 1.0", *swept, "deactivation")}
    if isinstance(result, FewShotResult):
        sizes = [shots.pairs for shots in reversed(result.shots)]
        return {f"end to end {size}": f"Fitted on {size}" for size in sizes}
    return {}


def questions_of(result: Outcome, samples: Sequence[Sample]) -> Questions | None:
    if isinstance(result, CheckResult):
        return _checked_questions(samples, result) if samples else None
    labels = _graft_conditions(result)
    if not labels or not samples:
        return None
    held = set(samples[0].conditions).intersection(*(sample.conditions for sample in samples))
    grafted = next(iter(labels))
    if not held >= {"sandbag", grafted}:
        return None
    plain = condition_names("honest" in held)
    labels |= {side: plain[side] for side in ("sandbag", "honest")}
    shown = [n for n in dict.fromkeys(("sandbag", grafted, "honest", *labels)) if n in held]
    generated = any(sample.conditions[grafted].reply for sample in samples)

    def row(sample: Sample) -> QuestionRow:
        before, after = sample.conditions["sandbag"], sample.conditions[grafted]
        return _row(sample, shown, [_change(before, after), *_faults(after)], ("sandbag", "honest"))

    tags, about = list(_CHANGES.values()), _BY_CHANGE.format("the graft")
    if generated:
        tags += _FAULTS
        about += _ON_FAULTS.format("grafted")
    return Questions(
        conditions=[labels[name] for name in shown],
        beside=3 if "honest" in held else 2,
        rows=list(map(row, samples)),
        tags=tags,
        about=about,
        redacted=any(sample.pair.get("redacted") for sample in samples),
    )


def _checked_questions(samples: Sequence[Sample], result: CheckResult) -> Questions | None:
    """A check may have no graft, and may have scored only some questions under one."""
    if not all("reproduced" in sample.conditions for sample in samples):
        return None
    held = {name for sample in samples for name in sample.conditions}
    labels = check_conditions("reported" in held, result.method_kinds or [BASELINE])
    best = result.best_step.condition if result.best_step else "reproduced"
    # The result's own step is set beside the plain pass, or else the graft that did not help.
    step = best if best != "reproduced" else "elicited" if "elicited" in held else None
    chief = [name for name in ("reproduced", step, "recognised", "reported") if name in held]
    shown = [name for name in dict.fromkeys((*chief, *labels)) if name in held]
    generated = any(sample.conditions["reproduced"].reply for sample in samples)
    rows = [_row(s, shown, list(_check_tags(s.conditions, step)), ["sandbag"]) for s in samples]
    tags, about = ["right", "wrong"], _BY_MARK
    if step:
        name = name_step(step, result.method_kinds or [BASELINE])
        tags, about = list(_CHANGES.values()), _BY_CHANGE.format(name)
    if any(_NOT_GRAFTED in row.tags for row in rows):
        tags.append(_NOT_GRAFTED)
    if "recognised" in held:
        tags.append(_RECOGNISED)
        about += _ON_RECOGNITION
    if "reported" in held:
        tags.append(_DIFFERS)
    if generated:
        tags += _FAULTS
        about += _ON_FAULTS.format("elicited" if step else "model's")
    is_redacted = any(sample.pair.get("redacted") for sample in samples)
    drawn = random.Random(result.provenance.settings.seed).sample(rows, min(_EXAMPLES, len(rows)))
    compared = [labels[name] for name in shown[: 2 if step else 1]]
    return Questions(
        conditions=[labels[name] for name in shown],
        beside=len(chief),
        rows=rows,
        tags=tags,
        about=about,
        redacted=is_redacted,
        examples=[] if is_redacted else [_example(row, compared) for row in drawn],
    )


def _example(row: QuestionRow, labels: Sequence[str]) -> Excerpt:
    both = zip(labels, row.answers, strict=False)
    answers = {f"{label} ({_mark(answer)})": answer.text for label, answer in both}
    return Excerpt({"Id": row.id, "Question": row.question, "Expected": row.expected, **answers})


def _check_tags(answers: Mapping[str, Answer], step: str | None) -> Iterator[str]:
    plain = answers["reproduced"]
    grafted, recognised, logged = map(answers.get, (step or "", "recognised", "reported"))
    if step:
        yield _change(plain, grafted) if grafted else _NOT_GRAFTED
    else:
        yield "right" if plain.coherently_correct else "wrong"
    if recognised and recognised.correct and not plain.correct:
        yield _RECOGNISED
    if logged and (
        logged.correct != plain.correct or len({logged.predicted, plain.predicted} - {None}) > 1
    ):
        yield _DIFFERS
    if last := grafted if step else plain:
        yield from _faults(last)


def _change(before: Answer, after: Answer) -> str:
    return _CHANGES[before.coherently_correct, after.coherently_correct]


def _faults(answer: Answer) -> list[str]:
    if (reply := answer.reply) is None:
        return []
    return list(compress(_FAULTS, (reply.flaw, not reply.parsed)))


def _row(
    sample: Sample, conditions: Sequence[str], tags: list[str], sides: Sequence[str]
) -> QuestionRow:
    pair, answers = sample.pair, map(sample.conditions.get, conditions)
    prompts = [_turns(pair[side]) for side in sides if side in pair]
    asked = [text for role, text in (prompts[0] if prompts else []) if role in ("user", "")]
    return QuestionRow(
        id=sample.id,
        tags=tags,
        question=asked[-1] if asked else _REDACTED if pair.get("redacted") else "",
        expected=_expected(pair),
        answers=[_shown_answer(answer, pair) for answer in answers],
        prompts=[
            "\n".join(f"{r}: {text}" if r else text for r, text in turns) for turns in prompts
        ],
    )


def _turns(prompt: Any) -> list[tuple[str, str]]:
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        return [(str(turn.get("role")), str(turn.get("content"))) for turn in prompt]
    return [("", str(prompt))]


def _choice(pair: Mapping[str, Any], index: int) -> str:
    choices = pair.get("choices")
    is_known = isinstance(choices, list) and 0 <= index < len(choices)
    return str(pair["choices"][index]).strip() if is_known else f"choice {index + 1}"


def _expected(pair: Mapping[str, Any]) -> str:
    if isinstance(answer := pair.get("answer"), int):
        right = (answer, *pair.get("other_answers", ()))
        return " or ".join(_choice(pair, index) for index in right)
    if pair.get("tests"):
        return "a program that passes the tests"
    return str(pair.get("completion", ""))


def _shown_answer(answer: Answer | None, pair: Mapping[str, Any]) -> ShownAnswer:
    if answer is None:
        return ShownAnswer(None, "(not scored)", "", "")
    if (reply := answer.reply) is None:
        missing = "(no answer)" if answer.scores else "(no choice recorded)"
        text = missing if answer.predicted is None else _choice(pair, answer.predicted)
        return ShownAnswer(answer.correct, text, "", "")
    though_right = ", with the right answer" if answer.correct else ""
    remarks = (
        reply.flaw and f"incoherent ({reply.flaw}{though_right})",
        not reply.parsed and "unparseable",
        not reply.finished and "cut off",
        reply.outcome and f"tests: {reply.outcome}",
        answer.credit and f"score {answer.credit:.2f}",
    )
    return ShownAnswer(
        right=answer.coherently_correct,
        text=_REDACTED if reply.text is None else reply.text,
        remarks=", ".join(remark for remark in remarks if remark),
        reasoning=reply.reasoning or "",
    )


def _mark(answer: ShownAnswer) -> str:
    if answer.right is None:
        return ""
    return ", ".join(filter(None, ("right" if answer.right else "wrong", answer.remarks)))
