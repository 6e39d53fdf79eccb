"""Find the program in a reply."""

import ast
import re
import warnings
from itertools import takewhile

from refgraft.evaluation.parsing.replies import without_thoughts

_FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_DEFINITION = re.compile(r"^(def|class) ", re.MULTILINE)
_MOST_TRAILING_PROSE = 4  # lines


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
