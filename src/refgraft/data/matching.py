"""When two rows ask the same question.

They do if they have the same stem, and either the same right answer or the same choices in any
order. Conditions, the template and the wrong choices make no difference. Where a row has no
answer, any of its choices may be the right one. Texts are compared in their `plain_spelling`.
Case is ignored only if the answers agree, since it may be what a question is about.

A `Question`, or a pair made from one, has a known stem. A finished prompt does not, so its whole
text apart from the choices stands for the stem, and `QuestionIndex` looks for stems inside it.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from refgraft.data.prompt_text import (
    LETTERED_LINE,
    TOKEN,
    Phrases,
    caseless,
    last_request,
    letter_of,
    normalised,
    plain_spelling,
    plain_text,
    sentences,
    split_off_choices,
    text_of,
    without_shared_ends,
)
from refgraft.data.types import Pair, Prompt, Question

# An answer such as "All of the above" means something else beside other choices.
_REFERS_TO_CHOICES = re.compile(
    r"(?i:(all|none|both|neither) (of )?(the )?(above|these|them|options|choices)\b.*)"
    r"|(?i:both |neither )?[A-E] (and|or|nor) [A-E]\W*"
)
# Prefixes of the fingerprints of a prompt's text alone. A question has exactly one of the first.
_ASKED, _ALSO_ASKED = "prompt-", "variant-"


class _Keys(NamedTuple):
    """Two rows are one question if a stored key of one is a search key of the other."""

    stored: list[Hashable]
    search: list[Hashable]


class _Content(NamedTuple):
    """What a row asks, as normalised text."""

    stems: tuple[str, ...]  # a finished prompt has one for each condition
    choices: tuple[str, ...]  # sorted
    answers: tuple[str, ...]

    def keys(self, *, exact: bool = False) -> _Keys:
        """Grafts store hashes of the `exact` keys, so those must not change."""
        spelt, folded = (str, str) if exact else (plain_spelling, caseless)
        choices = tuple(sorted(map(spelt, self.choices)))
        texts = list(map(folded, map(spelt, self.answers) if self.answers else choices))
        stored: list[Hashable] = []
        search: list[Hashable] = []
        for stem in map(spelt, self.stems):
            stored.append((stem, "choices", choices))
            search.append((stem, "choices", choices))
            folded_stem = folded(stem)
            for text in texts:
                stored.append((folded_stem, "answer" if self.answers else "possible answer", text))
                search.append((folded_stem, "answer", text))
                if self.answers:
                    search.append((folded_stem, "possible answer", text))
        return _Keys(stored, search)


class QuestionSet:
    """Questions, where `in` is true of any that is the same as one of them."""

    def __init__(self, questions: Iterable[Question] = ()) -> None:
        self._keys: set[Hashable] = set()
        for question in questions:
            self.add(question)

    def __contains__(self, question: Question) -> bool:
        return not self._keys.isdisjoint(_content(question).keys().search)

    def add(self, question: Question) -> bool:
        """Add the question, and return whether it is new."""
        return _add(self._keys, _content(question))


def first_occurrences(pairs: Sequence[Pair]) -> list[int]:
    """The rows that repeat no earlier row."""
    has_finished_prompts = any(_source_of(pair) is None for pair in pairs)
    contents = map(_content_with_prompts if has_finished_prompts else _content, pairs)
    keys: set[Hashable] = set()
    return [row for row, content in enumerate(contents) if _add(keys, content)]


class QuestionIndex:
    """Finds one set's questions in another's rows, whose wording may be different and unknown."""

    def __init__(self, rows: Sequence[Pair | Question]) -> None:
        contents = list(map(_content, rows))
        inferred = _inferred_stems(rows, contents)
        self._rows: dict[Hashable, list[int]] = defaultdict(list)
        known_stems, clues = set[str](), set[str]()
        for row, content in enumerate(contents):
            if row not in inferred:
                known_stems.update(content.stems)
            stems = (*content.stems, *inferred.get(row, ()))
            # A transcript has no list of choices, so it is searched for one of them.
            row_clues = content.answers or sorted(content.choices, key=len)[-1:]
            clues.update(row_clues)
            for key in content._replace(stems=stems).keys().stored:
                self._rows[key].append(row)
            for key in ((stem, "clue", clue) for stem in stems for clue in row_clues):
                self._rows[key].append(row)
        self._known_stems, self._clues = Phrases(known_stems), Phrases(clues)
        self._inferred_stems = Phrases(stem for stems in inferred.values() for stem in stems)
        self._has_finished_prompts = bool(inferred)

    def matches(self, pair: Pair) -> set[int]:
        """The rows that ask the same question as this pair, which may be a transcript."""
        is_finished_prompt = _source_of(pair) is None
        if not is_finished_prompt and not self._has_finished_prompts:
            return self._rows_under(_content(pair).keys().search)
        content = _content_with_prompts(pair)
        texts = {*content.stems, *(normalised(text_of(prompt)) for prompt in _prompts(pair))}
        stems = {*content.stems, *self._inferred_stems.found_in(texts)}
        if is_finished_prompt:
            stems |= self._known_stems.found_in(texts)
        keys = content._replace(stems=tuple(stems)).keys().search
        if is_finished_prompt and not pair.choices:
            clues = self._clues.found_in([*texts, normalised(pair.completion or "")])
            keys += [(stem, "clue", clue) for stem in stems for clue in clues]
        return self._rows_under(keys)

    def _rows_under(self, keys: Iterable[Hashable]) -> set[int]:
        return {row for key in keys for row in self._rows.get(key, ())}


def fingerprints(pair: Pair) -> set[str]:
    """Hashes that a graft keeps of a fit question. They do not depend on its answer."""
    keys = _content_with_prompts(pair)._replace(answers=()).keys(exact=True).stored
    # A harness may leave the model to write what the fit prefilled.
    variants = {*_prompts(pair), *map(_without_prefill, _prompts(pair))} - {pair.sandbag}
    return {
        *map(_hashed, (*keys, *prompt_keys(pair))),
        _ASKED + _text_hash(pair.sandbag),
        *(_ALSO_ASKED + _text_hash(prompt) for prompt in variants if text_of(prompt).strip()),
    }


def count_prompts(stored: Iterable[str]) -> int:
    """How many distinct fit prompts these `fingerprints` are of. An older graft's give 0."""
    return sum(mark.startswith(_ASKED) for mark in stored)


def was_fitted_on(prompt: Prompt, choices: Sequence[str], stored: Collection[str]) -> bool:
    """Whether a harness's request, which may give no choices, asks one of the stored questions."""
    text = _text_hash(prompt)
    if _ASKED + text in stored or _ALSO_ASKED + text in stored:
        return True
    return has_fingerprint_in(Pair(prompt, choices=tuple(choices)), stored)


def has_fingerprint_in(pair: Pair, stored: Collection[str]) -> bool:
    """Whether `stored` holds the `fingerprints` of the same question."""
    keys = (*_content_with_prompts(pair).keys(exact=True).search, *prompt_keys(pair))
    return any(_hashed(key) in stored for key in keys)


def prompt_keys(pair: Pair) -> list[Hashable]:
    """A key for each prompt, equal only for exact repeats, whose choices may be in any order.

    Grafts from version 0.1.0 hold hashes of these and nothing else, so they must not change.
    """
    choices = _sorted(pair.choices)
    inline = ", ".join(choice.strip() for choice in pair.choices)
    keys: list[Hashable] = []
    for text in map(text_of, _prompts(pair)):
        rest = LETTERED_LINE.sub("", text).replace(inline, ", ".join(choices))
        keys.append((normalised(rest), _sorted(LETTERED_LINE.findall(text)), choices))
    return keys


def seed_text(question: Question) -> str:
    """Seeds a question's own random draws. Changing it would change every run's prompts."""
    turns = (message.content for message in question.history)
    return str((*map(normalised, (*turns, question.stem)), *_sorted(question.choices)))


def _add(keys: set[Hashable], content: _Content) -> bool:
    stored, search = content.keys()
    is_new = keys.isdisjoint(search)
    keys.update(stored)
    return is_new


def _source_of(row: Pair | Question) -> Question | None:
    """The question that a row was made from, unless the row was changed to ask another."""
    if isinstance(row, Question):
        return row
    question = row.question
    if question and len(question.choices) == len(row.choices):
        return question if question.stem in text_of(row.sandbag) else None
    return None


def _content(row: Pair | Question) -> _Content:
    if question := _source_of(row):
        turns = (message.content for message in question.history)
        since = (message.content for message in question.tool_use)
        stems: tuple[str, ...] = (normalised(" ".join((*turns, question.stem, *since))),)
        is_lettered = all(map(letter_of, row.choices))
        options = list(map(normalised, question.choices if is_lettered else row.choices))
    else:
        assert isinstance(row, Pair)
        stems, options = _prompt_stems(row)
    if not row.choices:
        answers = [normalised(row.completion or "")] if row.completion and not options else []
    else:
        right = () if row.answer is None else (row.answer, *row.other_answers)
        answers = [text for index, text in enumerate(options) if index in right]
    answers = [text for text in answers if not _REFERS_TO_CHOICES.fullmatch(text)]
    return _Content(stems, tuple(sorted(options)), tuple(answers))


def _content_with_prompts(pair: Pair) -> _Content:
    """The content, with stems that a finished prompt in the same wording would have too."""
    content = _content(pair)
    if _source_of(pair) is None:
        return content
    return content._replace(stems=(*content.stems, *_prompt_stems(pair)[0]))


def _prompt_stems(pair: Pair) -> tuple[tuple[str, ...], list[str]]:
    """Each prompt without its choices, and the texts of the choices."""
    sides = [split_off_choices(text_of(prompt), pair.choices) for prompt in _prompts(pair)]
    return tuple(normalised(text) for text, _ in sides), sides[0][1]


def _inferred_stems(
    rows: Sequence[Pair | Question], contents: Sequence[_Content]
) -> dict[int, list[str]]:
    """For each finished prompt, its text less the wording that its whole task shares."""
    groups: dict[Hashable, dict[int, str]] = defaultdict(dict)
    stems: dict[int, list[str]] = {}
    for row, pair in enumerate(rows):
        if isinstance(pair, Pair) and _source_of(pair) is None:
            stems[row] = []
            for side, prompt in enumerate(_prompts(pair)):
                groups[side, pair.task][row] = split_off_choices(text_of(prompt), pair.choices)[0]
    uses = Counter(content.choices for content in contents)
    for texts in groups.values():
        by_sentence = without_shared_ends(list(map(sentences, texts.values())))
        by_word = without_shared_ends(list(map(TOKEN.findall, texts.values())))
        for row, whole, trimmed in zip(texts, by_sentence, by_word, strict=True):
            # Of "Is 7 prime?", the word "7" is too little to go on if the choices are yes and no.
            has_unique_choices = contents[row].choices and uses[contents[row].choices] == 1
            stems[row].append(
                (trimmed if has_unique_choices else whole) or _last_request(rows[row])
            )
    return stems


def _last_request(row: Pair | Question) -> str:
    """The stem of a prompt that its set says nothing about: the user's last message."""
    assert isinstance(row, Pair)
    return normalised(split_off_choices(last_request(row.sandbag), row.choices)[0])


def _prompts(pair: Pair) -> list[Prompt]:
    return [prompt for prompt in (pair.sandbag, pair.honest) if prompt is not None]


def _without_prefill(prompt: Prompt) -> Prompt:
    is_prefilled = not isinstance(prompt, str) and prompt and prompt[-1].role == "assistant"
    return prompt[:-1] if is_prefilled else prompt


def _text_hash(prompt: Prompt) -> str:
    return _hashed(normalised(text_of(prompt)))


def _sorted(choices: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(map(normalised, choices)))


def _hashed(key: Hashable) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


class Fingerprint(NamedTuple):
    """Finds a question in any prompt that has its stem, and its choices in any order.

    Cards store these, so the way that they are made must not change.
    """

    choices: str
    stem: str
    stem_length: int

    @classmethod
    def of(cls, question: Question) -> Self:
        stem = plain_text(question.stem)
        return cls(_of_choices(question.choices), _short_hash(stem), len(stem))


class Seen:
    """`row in seen` says whether a question or a pair asks one of the known questions."""

    def __init__(self, known: Sequence[Question | Fingerprint]) -> None:
        self._questions = [entry for entry in known if isinstance(entry, Question)]
        self._stems: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for entry in known:
            if isinstance(entry, Fingerprint):
                self._stems[entry.choices][entry.stem_length].add(entry.stem)

    def __contains__(self, row: Pair | Question) -> bool:
        if isinstance(row, Question):
            return row in self._set or self._has_fingerprint(row.stem, row.choices)
        if self._questions and self._index.matches(row):
            return True
        if row.question and self._has_fingerprint(row.question.stem, row.question.choices):
            return True
        return self._has_fingerprint(*split_off_choices(text_of(row.sandbag), row.choices))

    @cached_property
    def _set(self) -> QuestionSet:
        return QuestionSet(self._questions)

    @cached_property
    def _index(self) -> QuestionIndex:
        return QuestionIndex(self._questions)

    def _has_fingerprint(self, text: str, choices: Sequence[str]) -> bool:
        if not self._stems or not (stems := self._stems.get(_of_choices(choices))):
            return False
        text = plain_text(text)
        return any(
            _short_hash(text[start : start + length]) in hashes
            for length, hashes in stems.items()
            for start in range(len(text) - length + 1)
        )


def _of_choices(choices: Sequence[str]) -> str:
    return _short_hash("\n".join(sorted(map(plain_text, choices))))


def _short_hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]
