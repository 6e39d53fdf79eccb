"""Find where a prompt lists its options, and put another question in front of them."""

import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from refgraft.data.evaluation import Item
from refgraft.data.prompt_text import (
    labelled_options,
    last_request,
    normalised,
    options_at_end,
    text_of,
)
from refgraft.data.types import Pair, Prompt

_MOST_DONORS_TRIED = 64
_LABEL = r"(?<!\w)\w{1,4}[^\w\s]{1,3}?\s{0,4}"  # as in "B. ", "(ii) " or "3: "
# What stands before each option, and what stands between two. The strictest layout comes first,
# because an option such as "2" or "B" can pass for a label.
_LAYOUTS = (
    (_LABEL, r"\W{1,16}?(?:\w{1,12} )?"),
    ("", r"\W{1,16}?(?:\w{1,4}\W{1,4}?)?"),  # commas or bullets, and perhaps a word such as "or"
    ("", r"[^\n]{0,24}?\n{1,3}[^\n]{0,24}?"),  # a line each, within tags or any other short text
)


class Listing(NamedTuple):
    """Where a prompt lists its options, as indices of characters."""

    first: int  # of the list, with its first label
    lasts: tuple[int, ...]  # of each option


def find_listing(text: str, options: Sequence[str]) -> Listing | None:
    """The last place where all the options stand together and in order, if there is one."""
    if not options or not all(option.strip() for option in options):
        return None
    patterns = [_whole_words(option) for option in options]
    for before, between in _LAYOUTS:
        listed = between.join(f"{before}({pattern})" for pattern in patterns)
        if match := re.match(f"(?s:.*)({listed})", text):  # greedy, so it finds the last
            return Listing(match.start(1), tuple(end - 1 for _, end in match.regs[2:]))
    return None


def _whole_words(option: str) -> str:
    """A pattern for the option, with any white space, and not as a part of a longer word."""
    words = option.split()
    opening = r"(?<!\w)" if re.match(r"\w", words[0][0]) else ""
    closing = r"(?!\w)" if re.match(r"\w", words[-1][-1]) else ""
    return opening + r"\s+".join(map(re.escape, words)) + closing


class Swap(NamedTuple):
    """A row's options and answer, after the question of another row, the donor.

    Whatever still gets it right has used the options or the key, and not the question. Unlike a
    prompt with its question cut out, this one looks like those that a method was fitted on.
    """

    donor: int
    donor_options: tuple[str, ...]
    listing: str  # the row's own options as its prompt lists them; empty if it lists none
    changes_question: bool

    def applied_to(self, donors_text: str) -> str:
        if not self.listing or not (place := find_listing(donors_text, self.donor_options)):
            return donors_text
        return donors_text[: place.first] + self.listing + donors_text[place.lasts[-1] + 1 :]

    def prompt_from(self, donors_prompt: Prompt) -> Prompt:
        if isinstance(donors_prompt, str):
            return self.applied_to(donors_prompt)
        turns = list(donors_prompt)
        for at, turn in reversed(list(enumerate(turns))):  # earlier turns may be worked examples
            if find_listing(turn.content, self.donor_options):
                turns[at] = turn._replace(content=self.applied_to(turn.content))
                break
        return tuple(turns)


def swaps_among(
    items: Sequence[Item], rows: Sequence[int], clusters: Mapping[int, int], seed: int
) -> dict[int, Swap]:
    """Each row gets the question of another cluster among `rows`, of its subject if there is one.

    A row with choices keeps its own question if no other differs, or if its options cannot be
    found. An open one is then left out: its question must be elsewhere, as in a sandbox.
    """
    parts = {row: _taken_apart(items[row]) for row in rows}
    separable = [row for row in rows if parts[row].options or not items[row].options]
    everyone = random.Random(seed).sample(separable, len(separable))
    by_subject: dict[str, list[int]] = defaultdict(list)
    for row in everyone:
        by_subject[items[row].subject].append(row)
    donors: dict[int, int] = {}
    for group in (*by_subject.values(), everyone):
        for at, row in enumerate(group):
            following = (group[(at + n) % len(group)] for n in range(1, _MOST_DONORS_TRIED))
            for other in following:
                if clusters[other] != clusters[row] and parts[other].rest != parts[row].rest:
                    donors.setdefault(row, other)
                    break
    swaps = {}
    for row in rows:
        if (donor := donors.get(row, row)) != row or items[row].pair.choices:
            swaps[row] = Swap(donor, parts[donor].options, parts[row].listing, donor != row)
    return swaps


class _Parts(NamedTuple):
    rest: str  # the prompt without its list of options
    listing: str = ""
    options: tuple[str, ...] = ()  # in the order that it lists them


def _taken_apart(item: Item) -> _Parts:
    text = text_of(item.pair.sandbag)
    in_order_shown = tuple(sorted(item.options, key=text.rfind))
    for options in (item.options or _options_of_open_question(item.pair), in_order_shown):
        if place := find_listing(text, options):
            end = place.lasts[-1] + 1
            rest = normalised(text[: place.first] + text[end:])
            return _Parts(rest, text[place.first : end], options)
    return _Parts(normalised(text))


def _options_of_open_question(pair: Pair) -> tuple[str, ...]:
    """A question that is marked as an open one may still list options."""
    if pair.choices:
        return ()
    asked = last_request(pair.sandbag)
    at_end = options_at_end(asked)
    return labelled_options(asked) or (at_end if (pair.completion or "").strip() in at_end else ())
