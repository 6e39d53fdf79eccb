"""Seeded samples of questions: from a list, or from a file that is too large to hold."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from string import ascii_letters
from typing import NamedTuple, TypeVar

from refgraft.data.readers.rows import Row, is_blank
from refgraft.data.types import Pair, Question

SAMPLE_ROWS = 20_000  # a file with no more rows than this is read whole
_MOST_EXAMPLES = 2_000
# The answers that can decide how a file's answers are read: positions, letters and booleans.
_DECIDING_ANSWERS = frozenset(
    [*ascii_letters, *(f"{number}{end}" for number in range(27) for end in ("", ".0"))]
) | {spelling for word in ("true", "false") for spelling in (word, word.title(), word.upper())}

T = TypeVar("T")
Parsed = TypeVar("Parsed", Question, Pair)
log = logging.getLogger(__name__)


def sample(items: Sequence[T], count: int, seed: int) -> list[T]:
    """Up to `count` of the items, in a seeded order."""
    return random.Random(seed).sample(items, min(count, len(items)))


def in_turns(items: Iterable[T], group: Callable[[T], Hashable], seed: int | None) -> list[T]:
    """One item from each group in turn, so that any first part has equal shares of the groups.

    With a `seed`, each group is shuffled first.
    """
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[group(item)].append(item)
    if seed is not None:
        rng = random.Random(seed)
        for members in groups.values():
            rng.shuffle(members)
    numbered = chain.from_iterable(map(enumerate, groups.values()))
    return [item for _, item in sorted(numbered, key=lambda entry: entry[0])]


@dataclass(frozen=True)
class Draw:
    """What a run will take from a file. A count of None is the default, or every marked row."""

    fit: int | None = None
    test: int | None = None
    seed: int = 0

    @property
    def sample_size(self) -> int:
        # With room for duplicates, and for questions that the model was trained on.
        return max(SAMPLE_ROWS, 4 * ((self.fit or 0) + (self.test or 0)))


class KeyColumns(NamedTuple):
    """The columns that are looked at in every row, sampled or not."""

    answers: tuple[str, ...]  # the first of these that is filled holds the row's answer
    parts: tuple[str, ...]  # only whether they are filled, and a list's length
    split: str | None
    task: str | None = None
    needs_fit_row: bool = False  # the split counts only if some row says `fit`


# A row's split, its task, and whether it has an answer. A rare group must not be lost.
_GroupKey = tuple[str, str, bool]
_Kept = tuple[float, int, _GroupKey, Row]  # with its random priority and its number


def parse_sample(
    source: object,
    read: Callable[[], Iterator[Row]],
    parse: Callable[[list[Row]], list[Parsed]],
    draw: Draw | None,
    key_columns: Callable[[Sequence[str]], KeyColumns],
) -> list[Parsed]:
    """Parse every row, or with a `draw` only a sample of a large file's rows.

    An example of each kind of row is parsed with the sample, so that answers read as they would
    in the whole file. One answer of 0 in a million, for instance, shows that they count from 0.
    """
    rows = read()
    if draw is None:
        return parse(list(rows))
    size = draw.sample_size
    if len(head := list(islice(rows, size + 1))) <= size:
        return parse(head)
    keys = dict.fromkeys(key for row in head for key in row.cells)
    columns = key_columns(list(keys))
    examples: dict[Hashable, tuple[int, Row]] = {}
    # The rows of a group whose priority is below its limit are a uniform sample of it.
    kept: list[_Kept] = []
    limits: dict[_GroupKey, float] = {}
    next_priority = random.Random(f"rows:{draw.seed}").random
    for number, row in enumerate(chain(head, rows), 1):
        if not row.cells.keys() <= keys.keys() and len(examples) < _MOST_EXAMPLES:
            keys |= dict.fromkeys(row.cells)
            columns = key_columns(list(keys))
        group, kind = _classify(row, columns)
        if kind not in examples and len(examples) < _MOST_EXAMPLES:
            examples[kind] = number, row
        if (priority := next_priority()) < limits.setdefault(group, 1.0):
            kept.append((priority, number, group, row))
            if len(kept) >= 2 * size:
                kept = _cut(kept, size, limits)
    kept = _cut(kept, size, limits)
    all_used = [split for split, count in (("fit", draw.fit), ("test", draw.test)) if count is None]
    if columns.needs_fit_row and all(split != "fit" for split, _, _ in limits):
        # The split does not count, so it must not change a row's chance.
        limits = {g: min(limits[other] for other in limits if other[1:] == g[1:]) for g in limits}
    elif any(split in all_used and limit < 1 for (split, _, _), limit in limits.items()):
        return parse(list(read()))
    drawn = {number: row for priority, number, group, row in kept if priority < limits[group]}
    log.info("%s: drawing from a sample of %d of its %d rows.", source, len(drawn), number)
    numbered = sorted((dict(examples.values()) | drawn).items())
    return [
        replace(parsed, id=parsed.id or f"row-{number}")
        for (number, _), parsed in zip(numbered, parse([row for _, row in numbered]), strict=True)
        if number in drawn
    ]


def _cut(kept: list[_Kept], size: int, limits: dict[_GroupKey, float]) -> list[_Kept]:
    """Keep `size` rows in equal shares, and lower the limit of each group that loses some."""
    order = in_turns(sorted(kept, key=lambda entry: entry[0]), lambda entry: entry[2], None)
    for priority, _, group, _ in reversed(order[size:]):
        limits[group] = priority
    return order[:size]


def _classify(row: Row, columns: KeyColumns) -> tuple[_GroupKey, Hashable]:
    """The row's group, and its kind. Plain tuples, since this runs for every row."""
    cells = row.cells
    answer = ""
    for name in columns.answers:
        if not is_blank(cell := cells.get(name)):
            answer = str(cell).strip()
            answer = answer if answer in _DECIDING_ANSWERS else "other"
            break
    split = str(cells.get(columns.split) or "").strip().lower() if columns.split else ""
    split = split if split in ("", "fit", "test") else "other"
    task = str(cells.get(columns.task) or "").strip() if columns.task else ""
    shape = [
        len(part) if type(part) is list else not part for part in map(cells.get, columns.parts)
    ]
    return (split, task, bool(answer)), (split, answer, tuple(cells), *shape)
