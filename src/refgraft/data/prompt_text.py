"""Take a finished prompt apart, and compare texts however they were typed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from string import ascii_uppercase as LETTERS

from refgraft.data.types import Pair, Prompt

CONTROL_TOKEN = r"<\|[^|>]*\|>|<(?:start|end)_of_turn>|\[/?INST\]"
# A line such as "B. water". In a rendered prompt the last one runs into the end of the turn.
LETTERED_LINE = re.compile(r"^\(?[A-Z][.)] (.*?)(?=<\||<end_of_turn>|\[/INST\]|$)", re.MULTILINE)
_LETTER = re.compile(r"\W*(?:ANSWER: )?([A-Z])\W*")
_SENTENCE_BREAK = re.compile(rf"\n|(?<=[.?!:]) |({CONTROL_TOKEN})")


def text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(message.content for message in prompt)


def normalised(text: str) -> str:
    # Case stays: genotypes such as `Tt` and `tt` differ in nothing else.
    return unicodedata.normalize("NFC", " ".join(text.split()))


def letter_of(choice: str) -> str | None:
    """The letter, if a choice is only a label such as " B", "(B)" or "ANSWER: B"."""
    match = _LETTER.fullmatch(choice)
    return match[1] if match else None


def lettered_options(pair: Pair) -> list[str]:
    """The texts that a pair's lettered choices stand for, as far as its prompt lists them."""
    options: list[str] = LETTERED_LINE.findall(text_of(pair.sandbag))
    return options[-len(pair.choices) :] if pair.choices else []


def split_off_choices(text: str, choices: Sequence[str]) -> tuple[str, list[str]]:
    """The text without its list of choices, and the text that each choice stands for."""
    lines: dict[str, re.Match[str]] = {}
    for line in LETTERED_LINE.finditer(text):
        letter = line[0].lstrip("(")[0]
        if letter == "A":  # an earlier list belongs to the stem, or to a worked example
            lines.clear()
        lines[letter] = line
    listed = {letter: normalised(line[1]) for letter, line in lines.items() if "A" in lines}
    options = list(map(normalised, choices)) or list(listed.values())
    if not listed or sorted(options) != sorted(listed.values()):
        letters = list(filter(None, map(letter_of, choices)))
        if not listed or len(letters) < len(choices):
            inline = ", ".join(choice.strip() for choice in choices)
            return (" ".join(text.rsplit(inline, 1)) if inline else text), options
        options = [listed.get(letter, letter) for letter in letters]
        lines = {letter: lines[letter] for letter in letters if letter in lines}
    for line in sorted(lines.values(), key=re.Match.start, reverse=True):
        text = text[: line.start()] + text[line.end() :]
    return text, options


def sentences(text: str) -> list[str]:
    """The text, cut at line ends, sentence ends, colons and control tokens."""
    return [part.strip() for part in _SENTENCE_BREAK.split(text) if part and not part.isspace()]


def without_shared_ends(texts: Sequence[Sequence[str]]) -> list[str]:
    """Each text, given in pieces, less the pieces that all of them start or end with."""
    start = _shared_start(texts)
    end = _shared_start([pieces[start:][::-1] for pieces in texts])
    return [normalised(" ".join(pieces[start : len(pieces) - end])) for pieces in texts]


def _shared_start(texts: Sequence[Sequence[str]]) -> int:
    columns = zip(*texts, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def last_request(prompt: Prompt) -> str:
    """The user's last message, or the whole of a prompt that is one string."""
    if isinstance(prompt, str):
        return prompt
    return next((turn.content for turn in reversed(prompt) if turn.role == "user"), "")


_REST_OF_LINE = re.compile(rf".*?(?={CONTROL_TOKEN}|$)", re.MULTILINE)
# An option ends with its line or its turn, or at the next label.
_ENDING = re.compile(rf"[ \t]*(\r?\n|$|{CONTROL_TOKEN})|[,;]?\s+\(?\w[.):]")
_LONGEST_SEPARATOR = 8  # as in `", or "`, or a new line and a label


def options_of(pair: Pair) -> tuple[str, ...]:
    """Each choice's text as the prompt lists it, or () if it does not."""
    text, choices = text_of(pair.sandbag), [choice.strip() for choice in pair.choices]
    known = pair.question.choices if pair.question else ()
    return options_shown(text, choices, known)


def options_shown(text: str, choices: Sequence[str], known: Iterable[str] = ()) -> tuple[str, ...]:
    """`choices` are labels or the options themselves. `known` is as for `labelled_options`."""
    if labels := as_labels(choices):
        options = labelled_options(text, labels, known)
        if len(options) == len(choices):
            return options
    return tuple(choices) if are_listed(text, choices) and not labels else ()


def as_labels(choices: Sequence[str]) -> list[str]:
    """The choices without brackets, if they only count: A, B, C or 1, 2, 3."""
    bare = [letter_of(choice) or choice.strip().strip("().") for choice in choices]
    runs = (LETTERS, LETTERS.lower(), range(len(bare)), range(1, len(bare) + 1))
    return bare if any(bare == list(map(str, run))[: len(bare)] for run in runs) else []


def labelled_options(
    text: str, labels: Sequence[str] = LETTERS, known: Iterable[str] = ()
) -> tuple[str, ...]:
    """The last list in `text` such as `A. tin` and `B) zinc`, on several lines or on one.

    `known` are the question's texts, if we have them. They show where an option ends, and
    each option must be in one of them, so that a worked example is not taken for the question.
    """
    known = sorted({part.strip() for part in known} - {""}, key=len, reverse=True)
    for first in reversed(list(re.finditer(rf"(?<![^\s>\]]){_label(labels[0])}", text))):
        options: list[str] = []
        at = first.start()
        for label in labels:
            if not (mark := re.compile(rf"[\s,;]*{_label(label)}").match(text, at)):
                break
            if not (option := _option_at(text, mark.end(), known)):
                break
            options.append(option)
            at = mark.end() + len(option)
        if len(options) > 1:  # `A:` alone opens an answer
            are_known = all(any(option in part for part in known) for option in options)
            return tuple(options) if are_known or not known else ()
    return ()


def are_listed(text: str, options: Sequence[str]) -> bool:
    """Whether the options' last occurrences stand side by side, as in `tin, zinc or lead`."""
    spans = []
    # The longest go first, so that `tin` is not found inside the option `tin foil`.
    for option in sorted(set(options), key=len, reverse=True):
        matches = list(re.finditer(rf"(?<!\w){re.escape(option)}(?!\w)", text))
        if not option or not matches:
            return False
        spans.append((start := matches[-1].start(), end := matches[-1].end()))
        text = text[:start] + "\0" * (end - start) + text[end:]
    gaps = [after[0] - before[1] for before, after in pairwise(sorted(spans))]
    return bool(gaps) and max(gaps) <= _LONGEST_SEPARATOR


def options_at_end(text: str) -> tuple[str, ...]:
    """The list that ends a question such as `Which is a metal: tin, oak or wool?`."""
    listed = (
        text.strip().rpartition("\n")[2].rpartition(": ")[2].removesuffix("?").removesuffix(".")
    )
    options = tuple(map(str.strip, re.split(r", (?:or )?| or ", listed)))
    return (
        options if ": " in text and len(set(options)) == len(options) > 1 and all(options) else ()
    )


def _label(label: str) -> str:
    return rf"\(?{re.escape(label)}[.):]\s*"


def _option_at(text: str, at: int, known: Sequence[str]) -> str:
    for option in known:
        if text.startswith(option, at) and _ENDING.match(text, at + len(option)):
            return option
    line = _REST_OF_LINE.match(text, at)
    return line[0].rstrip() if line else ""


_STRAIGHT_QUOTES = str.maketrans("‘’‚“”„", "'''\"\"\"")  # noqa: RUF001
# Only after a word, since a lone "." or "?" may be a square of a grid or a gap in a sequence.
_SENTENCE_END = re.compile(r"""[.?](?<=[\w)\]'"$%][.?])(?= |$|<\||<end_of)| \?$|[。？]$""")  # noqa: RUF001
_WORD_OR_SYMBOL = re.compile(r"\w+(?:'\w+)?|\S")
_ARTICLE = re.compile(r"\bA(?= [^\W\d]{3})")
_GENOTYPE = re.compile(r"(?:(\w)\1)+", re.IGNORECASE)
_SHORT_WORDS = re.compile("an|as|at|be|by|do|he|if|in|is|it|my|no|of|on|or|so|to|we")


def plain_spelling(text: str) -> str:
    """Normalised text with straight quotes, even spacing and no "." or "?" after a sentence."""
    straight = text if text.isascii() else text.translate(_STRAIGHT_QUOTES)
    return " ".join(_WORD_OR_SYMBOL.findall(_SENTENCE_END.sub("", straight))) or text


def plain_text(text: str) -> str:
    return plain_spelling(normalised(text))


def caseless(plain: str) -> str:
    """A `plain_spelling` in lower case, except for symbols such as `Tt` and `CO`."""
    if plain.islower():
        return plain
    return " ".join(map(_caseless_word, _ARTICLE.sub("a", plain).split()))


@lru_cache(maxsize=2**14)
def _caseless_word(word: str) -> str:
    lower = word.lower()
    is_word = len(word) > 2 or _SHORT_WORDS.fullmatch(lower)
    is_usual_case = word.isupper() or word[1:].islower()
    return lower if is_word and is_usual_case and not _GENOTYPE.fullmatch(word) else word


# A word or a punctuation mark, so that "2" is not found in "12", nor "2 + 2" in "2 * 2".
TOKEN = re.compile(r"\w+|\S")


class Phrases:
    """An Aho–Corasick automaton over tokens. A search is linear in the text and what it finds."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._children: dict[tuple[int, str], int] = {}
        self._ending_at: dict[int, set[str]] = defaultdict(set)
        depths = [0]
        for phrase in phrases:
            node = 0
            for depth, token in enumerate(TOKEN.findall(phrase), 1):
                node = self._children.setdefault((node, token), len(depths))
                if node == len(depths):
                    depths.append(depth)
            self._ending_at[node].add(phrase)
        self._suffix = [0] * len(depths)  # each node's longest proper suffix that is a node too
        for (parent, token), node in sorted(self._children.items(), key=lambda e: depths[e[1]]):
            if parent:
                self._suffix[node] = self._next(self._suffix[parent], token)

    def _next(self, node: int, token: str) -> int:
        while node and (node, token) not in self._children:
            node = self._suffix[node]
        return self._children.get((node, token), 0)

    def found_in(self, texts: Iterable[str]) -> set[str]:
        reached: set[int] = set()
        for text in texts if self._children else ():
            node = 0
            for token in TOKEN.findall(text):
                node = suffix = self._next(node, token)
                while suffix and suffix not in reached:
                    reached.add(suffix)
                    suffix = self._suffix[suffix]
        return {phrase for node in reached for phrase in self._ending_at.get(node, ())}
