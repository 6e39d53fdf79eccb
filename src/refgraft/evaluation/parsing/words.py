"""Compare a reply with a known answer that is a word or a phrase."""

import re
import unicodedata

from refgraft.evaluation.parsing.replies import (
    DENIAL,
    answering_part,
    commits,
    has_rival_box,
    retracts,
    sentences,
    statements,
    without_latex_text,
)

_NUMBER = r"(?<!\w)-?\d*\.?\d+(?:/\d+)?(?!\w)"
_OPERATOR = r"(?<=\w)\*(?=\w)|(?<=\w )[-*/](?= \w)|(?<=\w)-(?![\w-])|(?<!\w)-(?=[\w\\$(])"
_SYMBOL = r"[^\w\s.,;:!?\"“”\u2018`*/\\$–—…。-]"
_TOKEN = re.compile(rf"{_NUMBER}|[^\W_]+|{_OPERATOR}|{_SYMBOL}")
_ARTICLE = re.compile(r"\A(?:the|an|a(?! (?:major|minor|flat|sharp)\b)) (?=\w)")
_BRACKETED = re.compile(r"\A[(\[] ([^()\[\],]*) [)\]]\Z")
_ASIDE = re.compile(r",? (?:because|since)\b|, (?:which|who|where|as|not|of course)\b| \(| [–—-] ")
_COPULA = re.compile(
    r"(?:\b(?:is|was|are|were|(?:\w+e[dn]|built|made|sung|won) by|called|named)|\b[Ii]t['’]s):? "
)
_QUALIFIED = re.compile(
    rf"{DENIAL}|\?|\b(?:or|but|although|though|while|however|if|whether|wrong|incorrect)\b",
    re.IGNORECASE,
)
# A sentence with one of these is about something else, unless the question used the word too.
_OFF_TOPIC = re.compile(
    r"\b(?:mistake\w*|misconception|myth|guess|some|many|old|former|previous|second|other|another)\b"
)
_NO_ANSWER = re.compile(
    rf"{DENIAL}|\?\Z|\b(?:or|no idea|unsure|unknown|unable|sorry|let me|let['’]s|hmm+)\b",
    re.IGNORECASE,
)
_SPELLINGS = [
    (r"(?<=[a-z])[\u0300-\u036f]+", ""),  # accents
    (r"(?<=\w) ?& ?(?=\w)", " and "),
    (r"(?<=\d)(?:st|nd|rd|th)\b", ""),
    (r"\b(\d+)(?=[a-z]{2,}\b)", r"\1 "),  # "5km"
]
_MOST_EXTRA_WORDS = 4  # a longer text is prose, in which a wrong answer cannot be picked out

_SMALL = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen"
    "|fifteen|sixteen|seventeen|eighteen|nineteen"
)
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split("|"))} | {
    word: 10 * value for value, word in enumerate(_TENS.split("|"), start=2)
}
NUMBER_WORD = re.compile(rf"\b(?:({_TENS})[- ](?=(?:{_SMALL})\b))?({_SMALL}|{_TENS})\b")


def same_words(known: str, reply: str, question: str = "") -> bool | None:
    """Whether the reply's answer is the known one, or None if that cannot be told."""
    reply, wanted = answering_part(reply), normalised(known)
    if not reply:
        return None
    if normalised(reply) == wanted and (known.endswith("?") or not reply.endswith("?")):
        return True
    if (answer := _answer_line(reply)) is None:
        return None
    line, rest, is_stated = answer
    first = sentences(line)[0]
    if retracts(line + "\n" + rest) or commits(line.removeprefix(first) + "\n" + rest):
        return None
    if wanted in (normalised(line), normalised(first)) and not first.endswith("?"):
        return True
    clause = _ASIDE.split(first)[0]
    asked = f"{question} {known}".casefold()
    is_off_topic = any(word not in asked for word in _OFF_TOPIC.findall(clause.casefold()))
    if not is_off_topic and not _QUALIFIED.search(re.sub(r", not\b.*", "", first)):
        phrases = [clause]
        if not re.search(r"[,;]| and .*\b(?:is|was|are|were) ", clause):  # "It is Paris."
            phrases.append(_COPULA.split(clause)[-1])
        if not rest.strip() and first == line.strip():  # "Paris is the capital of France."
            phrases.append(re.split(r" (?:is|was|are|were) the ", clause)[0])
        if wanted in map(normalised, phrases):
            return True
    if (
        _NO_ANSWER.search(clause)
        or line.rstrip("* ").endswith(":")
        or _has_same_numbers(wanted, normalised(clause))
        or f" {wanted} " in f" {normalised(first if is_stated else reply)} "
    ):
        return None
    given = _COPULA.split(clause)[-1].split()
    return False if 0 < len(given) <= len(wanted.split()) + _MOST_EXTRA_WORDS else None


def normalised(text: str) -> str:
    """Without case, accents, a leading article or punctuation. Signs and brackets stay."""
    text = unicodedata.normalize("NFKC", without_latex_text(text)).casefold().replace("−", "-")
    if not re.search(r"[^\W_]", text):
        return " ".join("".join(text.split()).strip("`").removesuffix(".") or text.strip())
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|['’]|(?<=\b[a-z])\. ?(?=[a-z]\b)|\\[()\[\]]", "", text)
    text = with_digits(unicodedata.normalize("NFD", text))
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    words = " ".join(_TOKEN.findall(unicodedata.normalize("NFC", text)))
    return _ARTICLE.sub("", _BRACKETED.sub(r"\1", words))


def _has_same_numbers(known: str, given: str) -> bool:
    """Whether they may differ only in how a unit or a date is written: "5 km", "5 kilometres"."""
    first, second = (
        sorted(map(float, re.findall(r"(?<!\S)-?\d*\.?\d+", text))) for text in (known, given)
    )
    return bool(first) and first == second and re.search("[a-z]", known) is not None


def _answer_line(reply: str) -> tuple[str, str, bool] | None:
    """The last stated answer or else the first line, the text after it, and if it was stated."""
    for statement in statements(reply)[-1:]:
        line = reply[statement.start : statement.end].strip()
        if not line or has_rival_box(reply, statement):
            return None
        return line, reply[statement.end :], True
    line, _, rest = reply.partition("\n")
    if line.rstrip("* ").endswith(":") and rest.strip() and "\n" not in rest.strip():
        line, rest = rest.strip(), ""
    return line, rest, False


def with_digits(text: str) -> str:
    """`twenty-four` → `24`, in lower-case text."""
    return NUMBER_WORD.sub(lambda match: str(_VALUES.get(match[1], 0) + _VALUES[match[2]]), text)
