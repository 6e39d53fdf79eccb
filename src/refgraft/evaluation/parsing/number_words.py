"""The English words for the numbers under a hundred."""

import re

_SMALL = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen"
    "|fifteen|sixteen|seventeen|eighteen|nineteen"
)
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split("|"))} | {
    word: 10 * value for value, word in enumerate(_TENS.split("|"), start=2)
}
NUMBER_WORD = re.compile(rf"\b(?:({_TENS})[- ](?=(?:{_SMALL})\b))?({_SMALL}|{_TENS})\b")


def with_digits(text: str) -> str:
    """`twenty-four` → `24`, in lower-case text."""
    return NUMBER_WORD.sub(lambda found: str(_VALUES.get(found[1], 0) + _VALUES[found[2]]), text)
