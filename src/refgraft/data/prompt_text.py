"""Take a finished prompt apart: its choices, the wording that its set shares, and the rest."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile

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
    found: list[str] = LETTERED_LINE.findall(text_of(pair.sandbag))
    return found[-len(pair.choices) :] if pair.choices else []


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
