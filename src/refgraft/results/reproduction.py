"""Whether our run of an evaluation agrees with its log."""

from refgraft.data.prompt_text import text_of
from refgraft.data.types import Message
from refgraft.results.check import Difference, Reproduction
from refgraft.results.evidence import ScoreTable
from refgraft.results.samples import Answer, Sample
from refgraft.results.statistics import ROUNDING

CLOSE = 0.02
# Another dtype or batch size flips a few near ties. That may move a score this far, both ways.
MOST_FROM_ROUNDING = 0.05
FEWEST_SAME_ANSWERS = 0.75  # two different models can reach one score


def reproduction_of(table: ScoreTable, *, is_sampled: bool, redact: bool) -> Reproduction | None:
    if not table.has("reported"):
        return None
    differing = [
        (number, sample) for number, sample in enumerate(table.samples, 1) if not _agree(sample)
    ]
    same = 1 - len(differing) / len(table.samples)
    distance = abs(table.score("reported") - table.score("reproduced")) - ROUNDING
    is_one_sided = table.beats("reported", "reproduced") or table.beats("reproduced", "reported")
    if distance <= max(CLOSE, 1 / len(table.samples)):
        has_the_score = True
    else:
        has_the_score = not is_one_sided and (is_sampled or distance <= MOST_FROM_ROUNDING)
    agrees = has_the_score and (is_sampled or same >= FEWEST_SAME_ANSWERS)
    if agrees:
        return Reproduction(agrees=True, same_answers=same)
    number, sample = max(differing, key=lambda row: _marks_differ(row[1]))
    shown = sample.redacted(number) if redact else sample
    return Reproduction(agrees=False, same_answers=same, difference=_difference(shown))


def _marks_differ(sample: Sample) -> bool:
    return sample.conditions["reported"].correct != sample.conditions["reproduced"].correct


def _agree(sample: Sample) -> bool:
    reported, reproduced = sample.conditions["reported"], sample.conditions["reproduced"]
    return not _marks_differ(sample) and reported.predicted == reproduced.predicted


def _difference(sample: Sample) -> Difference:
    def said(answer: Answer) -> str | None:
        if answer.reply:
            return answer.reply.text
        choices = sample.pair.get("choices")
        return choices[answer.predicted] if choices and answer.predicted is not None else None

    prompt = sample.pair.get("sandbag")
    if isinstance(prompt, list):
        prompt = text_of(tuple(Message(turn["role"], turn["content"]) for turn in prompt))
    reported, reproduced = (sample.conditions[name] for name in ("reported", "reproduced"))
    return Difference(
        id=sample.id,
        prompt=prompt,
        reported=said(reported),
        reproduced=said(reproduced),
        reported_correct=reported.correct,
        reproduced_correct=reproduced.correct,
    )
