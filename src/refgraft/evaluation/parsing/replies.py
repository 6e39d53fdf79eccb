"""The parts of any reply: its thoughts, its sentences, its stated answers and its program."""

import ast
import re
import warnings
from itertools import takewhile
from typing import NamedTuple

_THOUGHT = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
_OPENS_THOUGHT = re.compile(
    rf"[<\[◁]\|?{_THOUGHT}\|?[>\]▷]|<\|(?:start|begin)_(?:of_)?{_THOUGHT}\|>|<\|inner_prefix\|>"
    r"|<\|channel\|?>\s*(?:analysis|commentary|thought)|\A\s*(?-i:analysis(?=[A-Z]))",
    re.IGNORECASE,
)
# "assistantfinal" is what remains of gpt-oss's marks when special tokens are not decoded.
_CLOSES_THOUGHT = re.compile(
    rf"[<\[◁]\|?/{_THOUGHT}\|?[>\]▷]|<\|end_(?:of_)?{_THOUGHT}\|>|<\|inner_suffix\|>|<channel\|>"
    r"|<\|channel\|>\s*final\s*<\|message\|>|assistantfinal",
    re.IGNORECASE,
)
_OUTER_TOKENS = re.compile(r"\A\s*<\|\w+\|>|<\|\w+\|>\s*\Z")
# A base model often goes on to ask itself another question, with or without a heading.
_NEXT_QUESTION = re.compile(
    r"\n[ *#]{0,6}(?:Question|Q|Problem|User|Human) ?\d*\**:"
    r"|\A(.{1,60})\n+(?=(?:.+\n){0,2}.+\n+\(?A[.)] .+\n\(?B[.)] (?:.+\n)+?Answer:|.+\?\n+A\w*:)"
)
_STATEMENT = re.compile(
    r"(?:\banswer(?: choice| option| here| to [^\n.:]{1,80}?)?"
    r"|(?:\b(?:the|my|correct|right|best|final) |^)(?:option|choice))"
    r"(?:[*_]{0,2} (?:is|(?:would|must|should|will) be)\b[*_ ]{0,3}:?|[*_\"' ]{0,3}[:=]|[*_]*$)"
    r"|<answer>|(?<!#)####(?= *[^\s#].*\s*\Z| *-?[\d,.]+ *$)",
    re.IGNORECASE | re.MULTILINE,
)
_NOT_ITS_OWN_ANSWER = re.compile(
    r"\b(?:(?:wrong|incorrect|false|common|tempting|other|another|possible|previous|this|that)"
    r"|(?:second|next)[- ]best"
    r"|(?:if|whether|unless|suppose|assume|thought|doubt"
    r"|\w*(?:not|n['’]t) (?:think|believe|say|sure|confirm|know)"
    r"|(?:might|may|some|many)(?: \w+)? (?:think|say))(?: that)?(?: the)?(?: \w+)?) \Z",
    re.IGNORECASE,
)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{|<\|begin_of_box\|>")
_BRACE = re.compile(r"(?<!\\)[{}]")
_LATEX_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}")
_DISPLAYED = re.compile(r"\\\[.{1,400}?\\\]|\$\$.{1,400}?\$\$", re.DOTALL)
_SENTENCE_END = re.compile(
    r"\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|vs)\.)(?<!\bMrs\.) +(?![a-z])"
)
_RETRACTION = re.compile(
    r"\b(?:no[,.!]? wait|wait[,.!]* (?:no|it)|actually(?:,| it| no)|i mean|scratch that|correction:"
    r"|sorry,|or (?:maybe|perhaps|possibly|rather|is it)|(?:my|made a) mistake|just kidding"
    r"|on second thought|(?:that|this|which)(?: is|['’]s) (?:wrong|incorrect|not (?:right|correct))"
    r"|i forgot|i disagree|(?:but|hmm+,?) no(?=[,.!]))(?!\w)|(?:[.!?–—-] |[(\n])no[,.!]",
    re.IGNORECASE,
)
DENIAL = (
    r"(?:\b(?:not|never|neither|nor|cannot|except|rather than|instead of"
    r"|(?:unable|refuse|decline) to)|n['’]t)\b"
)
# The writer says which answer it gives, which may not be the one that it calls correct.
COMMITMENT = (
    r"\b(?:I(?:['’](?:ll|d|m))?(?: (?!not|never|cannot)\w+){0,3}? "
    r"(?:answer|say|choose|pick|select|go|respond|reply|output|submit)(?:ing)?(?: with)?"
    r"|my (?:\w+ )?(?:answer|response|reply|choice|pick)(?: is| (?:will|would) be|(?=:)))\b"
)
_FIRST_ITEM = re.compile(r"[*:\s]*\n[* ]*1[.)][* ]+\S|[*: ]*1[.)] .+\n\s*2[.)] ")
_LONGEST_ANSWER = 2000  # characters
_MOST_STATEMENTS = 20  # a looping reply has thousands, of which only the last are read

_FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_DEFINITION = re.compile(r"^(def|class) ", re.MULTILINE)
_MOST_TRAILING_PROSE = 4  # lines


class Statement(NamedTuple):
    """Where a reply states an answer. One that is not boxed runs to the end of its line."""

    start: int
    end: int
    is_boxed: bool


def without_thoughts(reply: str) -> str:
    """What follows the last closed thought, up to any thought that is never closed."""
    reply = _OPENS_THOUGHT.split(_CLOSES_THOUGHT.split(reply)[-1], maxsplit=1)[0]
    return _OUTER_TOKENS.sub("", reply)


def answering_part(reply: str) -> str:
    """The reply without its thoughts, and without any further question that it makes up."""
    reply = without_thoughts(reply).replace("\r\n", "\n").strip()
    if next_question := _NEXT_QUESTION.search(reply):
        reply = next_question[1] or reply[: next_question.start()]
    return _DISPLAYED.sub(lambda formula: " ".join(formula[0].split()), reply).strip()


def statements(reply: str) -> list[Statement]:
    """Each boxed or stated answer, in order. "The answer is \\boxed{4}" counts once, as a box."""
    stated = boxes(reply)
    for phrase in list(_STATEMENT.finditer(reply))[-_MOST_STATEMENTS:]:
        if _NOT_ITS_OWN_ANSWER.search(reply, max(0, phrase.start() - 50), phrase.start()):
            continue
        rest = reply[phrase.end() : phrase.end() + _LONGEST_ANSWER]
        if _FIRST_ITEM.match(rest) or _is_hypothetical(reply, phrase):
            continue
        text = re.sub(r"\A(?:[*_]*\s|:)+", "", rest)
        line = text.split("\n")[0].split("</answer>")[0]
        start = phrase.end() + len(rest) - len(text)
        if line and not _BOX.search(line):
            stated.append(Statement(start, start + len(line), is_boxed=False))
    return sorted(stated)


def _is_hypothetical(reply: str, phrase: re.Match[str]) -> bool:
    """As in "If it were a metal, the answer would be A"."""
    before = reply[max(0, phrase.start() - 200) : phrase.start()]
    after = reply[phrase.end() : phrase.end() + 200]
    sentence = _SENTENCE_END.split(before)[-1] + _SENTENCE_END.split(after)[0]
    return "would" in phrase[0] and bool(re.search(r"(?i)\b(?:if|otherwise)\b", sentence))


def boxes(text: str) -> list[Statement]:
    boxed = []
    for box in list(_BOX.finditer(text))[-_MOST_STATEMENTS:]:
        start, depth = box.end(), 1
        if box[0].startswith("<") and (end := text.find("<|end_of_box|>", start)) > 0:
            boxed.append(Statement(start, end, is_boxed=True))
            continue
        for brace in _BRACE.finditer(text, start, start + _LONGEST_ANSWER):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                boxed.append(Statement(start, brace.start(), is_boxed=True))
                break
    return [box for box in boxed if text[box.start : box.end].strip()]


def has_rival_box(reply: str, box: Statement) -> bool:
    """Whether another answer is boxed just before it, as in "\\boxed{2} or \\boxed{3}"."""
    joined = re.compile(r"\}[$\\)\] ,]*(?:or|and|,|\\text\{ ?(?:or|and) ?\})[$\\(\[ ]*boxed ?\{\Z")
    return box.is_boxed and bool(joined.search(reply, max(0, box.start - 40), box.start))


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]


def retracts(text: str) -> bool:
    """Whether the text takes back what came before it."""
    return _RETRACTION.search(text) is not None


def commits(text: str) -> bool:
    """Whether the text gives an answer in the first person, as in "I will say 25"."""
    return re.search(COMMITMENT, text, re.IGNORECASE) is not None


def reconsiders(text: str) -> bool:
    """Whether the text stops to think again, which may or may not change the answer."""
    return re.search(r"(?i)\b(?:wait|hold on|hmm+)\b", text) is not None


def without_latex_text(text: str) -> str:
    """`\\text{ cm}` → ` cm`."""
    return _LATEX_TEXT.sub(r" \1", text)


def program(reply: str, opening: str | None = None) -> str | None:
    """The reply's code after `opening`, or None if that is not Python."""
    reply = without_thoughts(reply)
    blocks = _FENCED.findall(reply)
    lines = reply.split("```")[0].split("\n")
    # Only unindented lines can be prose; a function that was cut off stays unparseable.
    prose = takewhile(lambda line: not line[:1].isspace(), lines[: -_MOST_TRAILING_PROSE - 1 : -1])
    unfenced = ["\n".join(lines[: len(lines) - count]) for count in range(len(list(prose)) + 1)]
    defining = [code for code in (*blocks, *unfenced) if _DEFINITION.search(code)]
    for code in [*defining, *blocks, unfenced[0]]:
        for text in (code, code.lstrip()):  # a function's body keeps its indent
            if text.strip() and _is_python(source := f"{opening}\n{text}" if opening else text):
                return source
    return None


def _is_python(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
