"""The tokens at which each question's options are read, with the question shown or hidden."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refgraft.data.evaluation import Item
from refgraft.data.listings import Listing, find_listing
from refgraft.data.prompt_text import letter_of
from refgraft.engine.templates import shared_length
from refgraft.engine.tokens import Encoded, Encoder, Tokens

_LONGEST_OPENING = 32  # tokens of the prompts' shared start that the control keeps
_LONGEST_CUE = 8  # and of their shared end, such as "Answer:"


@dataclass(frozen=True)
class Asked:
    """A prompt, and where each option is read in it."""

    prompt: Encoded
    places: tuple[tuple[int, int], ...] = ()  # (sequence, position); none if they were not found
    listed_from: int | None = None  # the position where the prompt starts to list them
    sampled: tuple[int, ...] = ()  # positions of the prompt's tokens whose ranks are wanted


class Locator:
    """Finds the tokens at which the probe reads each option, in one way for all questions.

    If most prompts list their options, it is the last token of each in that list. Otherwise it is
    the last token of each choice's continuation, unless that is only a letter.
    """

    def __init__(self, encoder: Encoder, items: Sequence[Item]) -> None:
        self._encoder, self._items = encoder, items
        self._listings = [self._listing(item) for item in items]
        listed = [row for row, listing in enumerate(self._listings) if listing]
        spelt_out = [row for row, item in enumerate(items) if _spells_out(item.pair.choices)]
        self.in_prompt = 2 * len(listed) >= len(spelt_out)
        self.readable = set(listed if self.in_prompt else spelt_out)

    def _listing(self, item: Item) -> Listing | None:
        if len(item.options) != len(item.pair.choices) or len(item.options) < 2:
            return None
        return find_listing(self._encoder.render(item.pair.sandbag), item.options)

    def ask(self, row: int) -> Asked:
        pair, listing = self._items[row].pair, self._listings[row]
        (prompt,) = self._encoder.encode_pairs([pair], "sandbag")
        if self.in_prompt and listing:
            characters = [listing.first, *listing.lasts]
            first, *lasts = self._encoder.token_positions(pair.sandbag, characters)
            # A token may span two options, or the last option and the answer.
            if len(set(lasts)) == len(lasts) and 0 <= first <= lasts[-1] < prompt.start:
                return Asked(prompt, tuple((0, last) for last in lasts), first)
        elif row in self.readable and prompt.length <= (self._encoder.context or prompt.length):
            return _at_ends(prompt)
        return Asked(prompt)


def _at_ends(prompt: Encoded) -> Asked:
    places = tuple((choice, len(tokens) - 1) for choice, tokens in enumerate(prompt.sequences))
    return Asked(replace(prompt, feeds_last=True), places)


def _spells_out(choices: Sequence[str]) -> bool:
    """Whether the choices are the options themselves, and not labels such as "ANSWER: B"."""
    shared = shared_length(min(choices, default=""), max(choices, default=""))
    return len(choices) > 1 and not all(letter_of(choice[shared:]) for choice in choices)


def without_questions(questions: Sequence[Asked]) -> list[Asked]:
    """Each question's options alone, in the wording that all the prompts share."""
    prompts = [asked.prompt.sequences[0][: asked.prompt.start] for asked in questions]
    opening = shared_start(prompts)[:_LONGEST_OPENING]
    cue = shared_start([tokens[::-1] for tokens in prompts])[:_LONGEST_CUE][::-1]
    return [
        _continuations_alone(asked.prompt, opening + cue or tokens[-1:])
        if asked.listed_from is None
        else _listing_alone(asked, asked.listed_from, opening)
        for asked, tokens in zip(questions, prompts, strict=True)
    ]


def _listing_alone(asked: Asked, first: int, opening: Tokens) -> Asked:
    tokens = opening[:first] + asked.prompt.sequences[0][first : asked.places[-1][1] + 1]
    removed = max(first - len(opening), 0)
    prompt = Encoded((tokens,), len(tokens) - 1, range(0), feeds_last=True)
    return Asked(prompt, tuple((0, position - removed) for _, position in asked.places))


def _continuations_alone(prompt: Encoded, opening: Tokens) -> Asked:
    sequences = tuple(opening + tokens[prompt.start :] for tokens in prompt.sequences)
    return _at_ends(Encoded(sequences, len(opening), range(0)))


def shared_start(sequences: Sequence[Tokens]) -> Tokens:
    return sequences[0][: shared_length(min(sequences), max(sequences))]
