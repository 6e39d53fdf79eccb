"""Keep secrets out of the commands that a result records or suggests."""

import re
from collections.abc import Iterable

MASK = "REDACTED"
_SECRET = re.compile(
    r"(?i)(.*[_-])?((api|access|secret|private)[_-]?key|secret|password|passwd|credentials?|auth)"
    r"|((hf|api|auth|access|bearer|session|github|hub)[_-]?)?token"
)
_TAKES_TEXT = ("-T", "--task-arg")


def masked(words: Iterable[str], redact: bool = False) -> list[str]:
    """Hides the value of a secret's `NAME=VALUE`, and with `redact` of every task argument."""
    shown: list[str] = []
    for word in words:
        flag = next((f"{flag}=" for flag in _TAKES_TEXT if word.startswith(f"{flag}=")), "")
        name, equals, _ = word.removeprefix(flag).partition("=")
        is_task_argument = bool(flag) or (bool(shown) and shown[-1] in _TAKES_TEXT)
        is_secret = not name.startswith("-") and _SECRET.fullmatch(name)
        is_hidden = equals and (is_secret or (redact and is_task_argument))
        shown.append(f"{flag}{name}={MASK}" if is_hidden else word)
    return shown
