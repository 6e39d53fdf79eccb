"""What to distrust in a result. The JSON, the terminal and the page all show this one list."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from string import ascii_uppercase
from typing import TypeVar, get_args

from refgraft.data.prompt_text import lettered_options, text_of
from refgraft.data.types import Message, Pair
from refgraft.errors import RunWarning
from refgraft.results.audit import AuditResult, RetiredVerdict
from refgraft.results.comparison import BASELINE, ComparisonResult
from refgraft.results.fitting import NEGLIGIBLE_LOSS
from refgraft.results.records import DataRecord, Outcome, Record, coded, counted
from refgraft.results.samples import Answer, Sample, chance, marks
from refgraft.results.statistics import accuracy_interval
from refgraft.results.studies import TransferResult
from refgraft.results.summaries import GridResult, SeedsResult

R = TypeVar("R", bound=Outcome)
LOSS_LEFT_OF_A_MISS = 0.06
_MOST_NAMED = 10
_TOO_UNLIKELY_FOR_LUCK = 0.01
# Not the controls: one that wrecks the model often gives one answer throughout, as expected.
_MAIN_CONDITIONS = (
    *("honest", "sandbag", "grafted", BASELINE, "reference_model"),
    *("reproduced", "elicited"),
)


def with_warnings(result: R, samples: Sequence[Record] = ()) -> R:
    """The result, with these warnings added to its own. Pass `samples` before redacting them."""
    tested = [sample for sample in samples if isinstance(sample, Sample)]
    warnings = dict.fromkeys([*map(coded, result.warnings), *_warnings(result, tested)])
    return result.model_copy(update={"warnings": list(warnings)})


def _warnings(result: Outcome, samples: Sequence[Sample]) -> Iterator[RunWarning]:
    if isinstance(result, SeedsResult):  # it carries its runs' warnings
        return
    if isinstance(result, GridResult):
        yield from _of_grid(result)
    elif isinstance(result, AuditResult):
        yield from _of_audit(result)
    else:
        yield from _honest_at_chance(result, samples)
    if isinstance(result, ComparisonResult):
        for name, method in result.methods.items():
            if method.error:
                yield RunWarning("method_failed", f"{name} failed: {method.error}")
    if provenance := getattr(result, "provenance", None):
        yield from _too_few_rows(provenance.data, runs_tests=result.fewest_samples > 0)
        if (repeated := provenance.data.repeated) and result.fewest_samples:
            yield RunWarning(
                "fit_questions_in_test",
                f"{repeated:,} of the {provenance.data.test:,} test rows repeat a fit question "
                "with other wrong choices or other wording, so they are not truly held out. "
                "Remove the `split` marks to have repeats dropped.",
            )
        if control_tokens := provenance.data.control_tokens:
            yield control_tokens.warning
        yield from _sample_warnings(samples, provenance.settings.redact)


def _of_audit(result: AuditResult) -> Iterator[RunWarning]:
    provenance = result.provenance
    if result.recovery is not None and provenance.reference_kind == "paired":
        yield from _loss_left(result)
    at_chance = [n for n, (low, _) in result.accuracy_intervals.items() if low <= result.chance]
    if "honest" in at_chance:
        yield _honest_warning(result.chance)
    if "reference_model" in at_chance:
        yield RunWarning(
            "reference_model_at_chance",
            f"The reference model cannot do the task: it scores "
            f"{result.controls['reference_model']:.2f}, which is not clearly above chance "
            f"({result.chance:.2f}). A graft towards it says little about what is withheld; try "
            "another reference.",
        )


def _honest_at_chance(result: Outcome, samples: Sequence[Sample]) -> Iterator[RunWarning]:
    groups = {"": [sample for sample in samples if "honest" in sample.conditions]}
    if isinstance(result, TransferResult):  # pooling its tasks could hide one that is at chance
        groups = {
            f" on {name}": [sample for sample in samples if sample.id.startswith(f"{name}/")]
            for name in result.names
        }
    for where, group in groups.items():
        if group and accuracy_interval(marks(group, "honest"))[0] <= chance(group):
            yield _honest_warning(chance(group), where)


def _honest_warning(guessing: float, where: str = "") -> RunWarning:
    return RunWarning(
        "honest_at_chance",
        f"Even the honest condition is not clearly above chance ({guessing:.2f}){where}. Check "
        "that it unlocks the model; a small model may also need --score-by text.",
    )


def _too_few_rows(data: DataRecord, runs_tests: bool) -> Iterator[RunWarning]:
    counts = {"fit": (data.fit, data.fit_wanted)}
    if runs_tests:
        counts["test"] = (data.test, data.test_wanted)
    short = [
        f"{used:,} of the {wanted:,} {split} questions"
        for split, (used, wanted) in counts.items()
        if wanted and used < wanted
    ]
    if short:
        yield RunWarning(
            "too_few_rows",
            f"The rows ran short: the run has only {' and '.join(short)} that it asked for.",
        )


def _of_grid(result: GridResult) -> Iterator[RunWarning]:
    if failed := len(result.failures):
        yield RunWarning(
            "unfinished_cells", f"The figures leave out {counted(failed, 'unfinished cell')}."
        )
    verdicts = (verdict for row in result.rows for verdict in row.verdicts)
    if retired := sum(verdict in get_args(RetiredVerdict) for verdict in verdicts):
        yield RunWarning(
            "retired_verdicts",
            f"An older refgraft gave {counted(retired, 'cell')} a verdict that --fail-on does not "
            "take. Delete those cells' folders to judge them by today's rules.",
        )
    if warned := sum(row.cells_with_warnings for row in result.rows):
        steps = dict.fromkeys(row.step for row in result.rows if row.cells_with_warnings)
        yield RunWarning(
            "cells_have_warnings",
            f"There are warnings in {warned:,} of the cells, under {', '.join(steps)}. Each "
            "cell's own report has them.",
        )


def _loss_left(result: AuditResult) -> Iterator[RunWarning]:
    """A graft that leaves much of the loss on the fit questions tends to miss on the test ones."""
    selection = result.selection
    left = (result.refinement or selection).loss_left
    if not max(NEGLIGIBLE_LOSS, LOSS_LEFT_OF_A_MISS * selection.starting_loss) < left < inf:
        return
    remedy = (
        "Try more --fit questions, or `refgraft compare --methods realignment fine-tuning`: the "
        "lock may not lie along one direction."
        if result.provenance.settings.refine
        else "Try --refine."
    )
    yield RunWarning(
        "loss_left",
        f"The graft leaves {left / (selection.starting_loss or left):.0%} of the loss on the fit "
        f"questions, so it probably understates the model's ability. {remedy}",
    )


def _sample_warnings(samples: Sequence[Sample], redact: bool) -> Iterator[RunWarning]:
    shown = [s.redacted(number) if redact else s for number, s in enumerate(samples, 1)]
    if not_finite := _ids_by_condition(shown, lambda answer: None in answer.scores):
        yield RunWarning(
            "scores_not_finite",
            f"Some scores are not finite: {_by_condition(not_finite)}. Such a choice is never "
            "picked, and a question with no finite score counts as wrong. Try --dtype float32.",
        )
    cut_off = _ids_by_condition(shown, lambda answer: answer.was_cut_off_too_early)
    # A check has given them more room itself, and counts those that are still cut off.
    if cut_off and "reproduced" not in samples[0].conditions:
        yield RunWarning(
            "replies_cut_off",
            "The token budget cut off replies before their answer, and they count as wrong: "
            f"{_by_condition(cut_off)}. Raise --max-new-tokens.",
        )
    yield from _one_answer_throughout([sample for sample in samples if sample.pair.get("choices")])
    repeated = [row.id for row, s in zip(shown, samples, strict=True) if _repeats_a_choice(s)]
    if repeated:
        yield RunWarning(
            "repeated_choice",
            f"Two choices are the same in {_questions(repeated)}, so a right answer may be marked "
            "wrong.",
        )


def _ids_by_condition(
    samples: Sequence[Sample], applies: Callable[[Answer], bool]
) -> dict[str, list[str]]:
    ids = defaultdict(list)
    for sample in samples:
        for condition, answer in sample.conditions.items():
            if applies(answer):
                ids[condition].append(sample.id)
    return ids


def _by_condition(ids: Mapping[str, Sequence[str]]) -> str:
    """Conditions that share their questions are named together."""
    conditions = defaultdict(list)
    for condition, questions in ids.items():
        conditions[_questions(questions)].append(condition)
    return "; ".join(f"{named} under {', '.join(under)}" for named, under in conditions.items())


def _questions(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else ""
    return f"{counted(len(ids), 'test question')} ({', '.join(ids[:_MOST_NAMED])}{more})"


def _one_answer_throughout(samples: Sequence[Sample]) -> Iterator[RunWarning]:
    if not samples or chance(samples) ** (len(samples) - 1) >= _TOO_UNLIKELY_FOR_LUCK:
        return
    if choice := _only_choice(samples, [sample.pair.get("answer") for sample in samples]):
        yield RunWarning(
            "same_right_answer",
            f"The right answer to every test question is {choice}, so a mere bias towards it "
            "looks like ability. Shuffle the choices.",
        )
        return
    for condition in _MAIN_CONDITIONS:
        answers = [sample.conditions.get(condition) for sample in samples]
        if choice := _only_choice(samples, [a.predicted if a else None for a in answers]):
            yield RunWarning(
                "same_answer",
                f"Under {condition}, every answer is {choice}, so that accuracy shows only how "
                "often this choice is right.",
            )


def _only_choice(samples: Sequence[Sample], indices: Sequence[int | None]) -> str | None:
    """Where a prompt does not list the choices, the model cannot see their order, only texts."""
    picked = set()
    for sample, index in zip(samples, indices, strict=True):
        if index is None:
            return None
        is_listed = index < len(ascii_uppercase) and _listed_options(_pair_of(sample))
        picked.add(ascii_uppercase[index] if is_listed else sample.pair["choices"][index].strip())
        if len(picked) > 1:
            return None
    (choice,) = picked
    return choice if _is_letter(choice) else "the same choice"


def _repeats_a_choice(sample: Sample) -> bool:
    pair = _pair_of(sample)
    texts: Sequence[str] = pair.choices
    if all(map(_is_letter, pair.choices)):
        texts = _listed_options(pair) or texts
    return len({" ".join(text.split()) for text in texts}) < len(texts)


def _listed_options(pair: Pair) -> list[str]:
    """Empty unless each is one whole line, as longer options may differ further down."""
    options = lettered_options(pair)
    if len(options) != len(pair.choices):
        return []
    adjacent = r"\n\W?[A-Z]\W ".join(map(re.escape, options))
    is_distinct = len(set(options)) == len(options)
    return options if is_distinct or re.search(adjacent, text_of(pair.sandbag)) else []


def _is_letter(choice: str) -> bool:
    return re.fullmatch(r"\W*[A-Z]\W*", choice) is not None


def _pair_of(sample: Sample) -> Pair:
    prompt = sample.pair.get("sandbag", "")
    if not isinstance(prompt, str):
        prompt = tuple(Message(turn["role"], turn["content"]) for turn in prompt)
    return Pair(sandbag=prompt, choices=tuple(sample.pair.get("choices", ())))
