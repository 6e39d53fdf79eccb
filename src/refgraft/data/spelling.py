"""Compare texts however they were typed, and search a text for many phrases at once."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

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
    """A trie of tokens. A search takes no longer for there being more phrases."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._children: dict[tuple[int, str], int] = {}
        self._ending_at: dict[int, set[str]] = defaultdict(set)
        for phrase in phrases:
            node = 0
            for token in TOKEN.findall(phrase):
                node = self._children.setdefault((node, token), len(self._children) + 1)
            self._ending_at[node].add(phrase)

    def found_in(self, texts: Iterable[str]) -> set[str]:
        found: set[str] = set()
        if not self._children:
            return found
        for text in texts:
            nodes: list[int] = []  # one for each phrase that has begun and not yet failed
            for token in TOKEN.findall(text):
                children = (self._children.get((node, token)) for node in (0, *nodes))
                nodes = [child for child in children if child]
                for node in nodes:
                    found.update(self._ending_at.get(node, ()))
        return found
