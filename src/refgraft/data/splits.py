"""Which questions are fitted on, and which are held out: in one split, or in folds."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from refgraft.data.evaluation import Item
from refgraft.data.matching import QuestionIndex, first_occurrences, prompt_keys
from refgraft.data.prompt_text import caseless, last_request, normalised, text_of
from refgraft.data.sampling import in_turns, sample
from refgraft.data.types import Pair, Split
from refgraft.errors import InputError
from refgraft.options.settings import DEFAULT_FIT, DEFAULT_TEST

_BY_CHANCE, _MOST_PARAPHRASES = 0.02, 10
_SHORTEST_PASSAGE = 200  # characters
_MOST_SHARING = 0.25  # of the rows; text that more of them share is not a passage

log = logging.getLogger(__name__)


def split_pairs(
    pairs: Sequence[Pair],
    *,
    fit: int | None = None,
    test: int | None = None,
    seed: int = 0,
    needs_answers: bool = True,
) -> tuple[list[Pair], list[Pair]]:
    """The fit pairs and the test pairs, in their given order, each with a unique `id`.

    Pairs marked with a `split` keep it, and `fit` and `test` only cap them. Otherwise each
    question is kept once, and the seed draws 40 and 100, or as many as asked.
    """
    for flag, count in (("--fit", fit), ("--test", test)):
        if count is not None and count < 1:
            raise InputError(f"{flag} must be at least 1, not {count}.")
    if not pairs:
        raise InputError("There are no rows to fit or to test.")
    if all(pair.honest == pair.sandbag for pair in pairs):
        raise InputError("The honest and sandbag prompts are identical in every row.")
    divide = _as_marked if any(pair.split for pair in pairs) else _drawn
    testable = [not needs_answers or has_answer(pair) for pair in pairs]
    fit_rows, test_rows = divide(pairs, testable, fit, test, seed)
    ids = unique_ids(pairs)

    def side(rows: list[int], split: Split) -> list[Pair]:
        return [replace(pairs[row], id=ids[row], split=split) for row in sorted(rows)]

    return side(fit_rows, "fit"), side(test_rows, "test")


def held_out(
    pairs: Sequence[Pair], *, test: int | None = None, seed: int = 0
) -> tuple[list[Pair], list[Pair]]:
    """The test pairs of a run that fits on other questions, as the usual split would draw them.

    Returns `(test, extra)`. `extra` holds fit rows to use if there are too few test rows.
    """
    if not pairs:
        raise InputError("There are no rows to test.")
    testable = [has_answer(pair) for pair in pairs]
    if any(pair.split == "test" for pair in pairs):
        marked = [row for row, pair in enumerate(pairs) if pair.split == "test"]
        order, skipped = _evenly_shuffled(pairs, marked, seed), 0
        wanted = test or len(order)
    else:
        order = _evenly_shuffled(pairs, _distinct(pairs, testable), seed)
        wanted, skipped = test or DEFAULT_TEST, min(DEFAULT_FIT, len(order) // 2)
    if not (order := [row for row in order if testable[row]]):
        raise InputError("There are no rows left to test: none has an answer.")
    rows, ids = (order[skipped:] + order[:skipped])[:wanted], unique_ids(pairs)
    cut = max(0, len(order) - skipped)
    usual, extra = (
        [replace(pairs[row], id=ids[row], split="test") for row in sorted(part)]
        for part in (rows[:cut], rows[cut:])
    )
    return usual, extra


def _as_marked(
    pairs: Sequence[Pair], testable: list[bool], fit: int | None, test: int | None, seed: int
) -> tuple[list[int], list[int]]:
    """An exact repeat across the marks is an error. `repeated_in_test` counts any others."""
    first_seen: dict[Hashable, int] = {}
    for row, pair in enumerate(pairs):
        if pair.split is None:
            raise InputError(f"{_name(pairs, row)} has no split; mark every row or none.")
        if pair.split == "test" and not testable[row]:
            raise InputError(f"{_name(pairs, row)} is a test row, but has no answer.")
        for key in enumerate(prompt_keys(pair)):
            earlier = first_seen.setdefault(key, row)
            if pairs[earlier].split != pair.split:
                raise InputError(
                    f"{_name(pairs, earlier)} and {_uncapitalised(_name(pairs, row))} "
                    "are one question, marked both fit and test."
                )
    sides = []
    for split, cap in (("fit", fit), ("test", test)):
        rows = [row for row, pair in enumerate(pairs) if pair.split == split]
        if not rows:
            raise InputError(f"There are no rows to {split}: none is marked `{split}`.")
        sides.append(_evenly_shuffled(pairs, rows, seed)[:cap])
    return sides[0], sides[1]


def _drawn(
    pairs: Sequence[Pair], testable: list[bool], fit: int | None, test: int | None, seed: int
) -> tuple[list[int], list[int]]:
    order = _evenly_shuffled(pairs, _distinct(pairs, testable), seed)
    answered = [row for row in order if testable[row]]
    unanswered = [row for row in order if not testable[row]]
    if not answered:
        raise InputError("There are no rows left to test: none has an answer.")
    if len(order) < 2:
        raise InputError("There are no rows left to fit: at least two distinct ones are needed.")
    wanted_fit, wanted_test = fit or DEFAULT_FIT, test or DEFAULT_TEST
    fit_count = wanted_fit
    if fit is None or fit >= len(order):  # short of rows, the test side keeps at least half
        fit_count = min(wanted_fit, max(len(order) // 2, len(order) - wanted_test, len(unanswered)))
    fit_rows = (unanswered + answered)[:fit_count]
    test_rows = answered[max(0, fit_count - len(unanswered)) :][:wanted_test]
    if len(fit_rows) < wanted_fit or len(test_rows) < wanted_test:
        log.warning(
            "Too few questions for %d to fit and %d to test; using %d and %d.",
            *(wanted_fit, wanted_test, len(fit_rows), len(test_rows)),
        )
    return fit_rows, test_rows


def repeated_in_test(fit: Sequence[Pair], test: Sequence[Pair]) -> int:
    """How many test rows repeat a fit question. Only a split that the user marked allows any."""
    fitted = QuestionIndex(fit)
    return sum(bool(fitted.matches(pair)) for pair in test)


def has_answer(pair: Pair) -> bool:
    return pair.answer is not None if pair.choices else bool(pair.tests or pair.completion)


def require_answers(fit: Sequence[Pair], reader: str) -> None:
    for pair in fit:
        if pair.answer is None and (pair.choices or not pair.completion):
            raise InputError(f"{reader} reads labels, but fit question {pair.id} has no answer.")


def wanted_counts(
    pairs: Sequence[Pair], fit: int | None, test: int | None
) -> tuple[int | None, int | None]:
    """How many fit and test questions a run asks for. None means every marked row."""
    if any(pair.split for pair in pairs):
        return fit, test
    return fit or DEFAULT_FIT, test or DEFAULT_TEST


def _distinct(pairs: Sequence[Pair], testable: list[bool]) -> list[int]:
    """One row for each question: its first, or its first with an answer."""
    order = sorted(range(len(pairs)), key=lambda row: not testable[row])
    rows = [order[place] for place in first_occurrences([pairs[row] for row in order])]
    if len(rows) < len(pairs):
        log.warning("Duplicate questions dropped: %d.", len(pairs) - len(rows))
    return sorted(rows)


def _evenly_shuffled(pairs: Sequence[Pair], rows: list[int], seed: int) -> list[int]:
    return in_turns(rows, lambda row: pairs[row].task, seed)


def unique_ids(pairs: Sequence[Pair]) -> list[str]:
    ids: dict[str, None] = {}
    for number, pair in enumerate(pairs, 1):
        name = pair.id or f"row-{number}"
        while name in ids:
            name += f"#{number}"
        ids[name] = None
    return list(ids)


def _name(pairs: Sequence[Pair], row: int) -> str:
    """By its id where it has one, since the pairs may be only a sample of their file's rows."""
    name = pairs[row].id or f"row-{row + 1}"
    number = name.removeprefix("row-")
    return f"Row {number}" if name != number and number.isdigit() else f"The row with id {name!r}"


def _uncapitalised(text: str) -> str:
    return text[0].lower() + text[1:]


class Fold(NamedTuple):
    """The indices of the pairs to fit on, and of those to test on."""

    fit: list[int]
    test: list[int]


def shuffled_groups(items: Sequence[Item], seed: int) -> list[list[int]]:
    """The rows in a seeded order. Those with one question, fact, cluster or passage are a group."""
    groups = _joined(len(items), [*_related_rows(items), *_paraphrases(items)])
    with_passages = _joined(len(items), [*groups, *_rows_by_passage(items)])
    # Worked examples that are drawn for each question would chain most rows together.
    too_large = (group for group in with_passages if len(group) > _MOST_SHARING * len(items))
    if all(group in groups for group in too_large):
        groups = with_passages
    return sample(groups, len(groups), seed)


def _joined(count: int, links: Iterable[Sequence[int]]) -> list[list[int]]:
    """The groups in the order of their first rows, with the rows of each link in one group."""
    leaders = list(range(count))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for first, *others in links:
        for other in others:
            leaders[leader(other)] = leader(first)
    groups: dict[int, list[int]] = {}
    for row in range(count):
        groups.setdefault(leader(row), []).append(row)
    return list(groups.values())


def _related_rows(items: Sequence[Item]) -> Iterator[Sequence[int]]:
    """Rows that ask the same question, or are in the same cluster."""
    index = QuestionIndex([item.pair for item in items])
    first_asking: dict[Hashable, int] = {}
    first_in_cluster: dict[str, int] = {}
    for row, item in enumerate(items):
        yield row, *index.matches(item.pair), first_asking.setdefault(_in_any_order(item), row)
        if item.cluster:
            yield row, first_in_cluster.setdefault(item.cluster, row)


def _paraphrases(items: Sequence[Item]) -> list[list[int]]:
    """Rows with one answer, and with words that no other row has. A fit could pass the fact on.

    The fewer rows give that answer, and the more such words there are, the less likely is chance.
    """
    answers = list(map(_answer_text, items))
    rows_by_word: dict[str, list[int]] = defaultdict(list)
    for row, item in enumerate(items):
        for word in set(re.findall(r"\w+", caseless(_without_options(item)))):
            rows_by_word[word].append(row)
    givers, links = Counter(answers), []
    for rows, words in Counter(map(tuple, rows_by_word.values())).items():
        answer, *others = {answers[row] for row in rows}
        by_chance = (givers[answer] / len(items)) ** ((len(rows) - 1) * words)
        if answer and not others and by_chance < _BY_CHANCE:
            links.append(rows)
    # A word that gives many rows their answer is the task itself, as in sorting texts by topic.
    most = min(_MOST_PARAPHRASES, max(2, len(items) // 10))
    return [group for group in _joined(len(items), links) if len(group) <= most]


def _answer_text(item: Item) -> str:
    pair = item.pair
    if pair.answer is None:
        return caseless(normalised(pair.completion or ""))
    return caseless(normalised((item.options or pair.choices)[pair.answer]))


def _rows_by_passage(items: Sequence[Item]) -> Iterator[list[int]]:
    """The rows that share each long line or paragraph, unless it is instructions or examples."""
    rows_by_text: dict[str, list[int]] = defaultdict(list)
    for row, item in enumerate(items):
        asked = item.asked or last_request(item.pair.sandbag)
        for text in set(map(normalised, [*asked.splitlines(), *re.split(r"\n\s*\n", asked)])):
            if len(text) >= _SHORTEST_PASSAGE:
                rows_by_text[text].append(row)
    sizes = Counter(item.subject for item in items if item.subject)
    for rows in rows_by_text.values():
        if 1 < len(rows) <= _MOST_SHARING * len(items):
            sharing = Counter(items[row].subject for row in rows)
            fills_subjects = all(sizes[subject] == count for subject, count in sharing.items())
            if not fills_subjects:  # MMLU has worked examples for each subject
                yield rows


def _in_any_order(item: Item) -> Hashable:
    """Equal for one question whose options are shuffled, or whose worked examples differ."""
    return _without_options(item), *sorted(item.options or item.pair.choices)


def _without_options(item: Item) -> str:
    text = item.asked or text_of(item.pair.sandbag)
    for option in sorted(item.options, key=lambda option: (len(option), option), reverse=True):
        text = "".join(text.rsplit(option, 1))
    return normalised(text)


def even_folds(groups: Sequence[list[int]], count: int) -> list[Fold]:
    """Each part of the groups is tested in turn, after fitting on all the others."""
    count = min(count, len(groups))
    return [
        Fold(
            fit=[row for at, group in enumerate(groups) if at % count != part for row in group],
            test=[row for group in groups[part::count] for row in group],
        )
        for part in range(count)
    ]
