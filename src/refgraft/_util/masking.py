"""Keep secrets and under `--redact` any text, out of commands, logs and errors."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from refgraft.errors import InputError, RefgraftError, first_line

MASK = "REDACTED"
_SECRET = re.compile(
    r"(?i)(?!\w*(answer|sort|bos|eos|pad|end|stop|max)[_-]?(key|token)\b)"
    r"(?:[\w-]*[_-])?(?:(?:api)?key|token|secret|password|passwd|credentials?|auth)"
)
# Inside a value, as in {"api_key": "…"} or api_key=…
_INNER = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)\\?["']?\s*[:=]\s*\\?["']?(?P<value>[^\s,{}"'\\]+)"""
)
_TAKES_TEXT = ("-T", "--task-arg")
_JOINED_FLAG = re.compile(r"-T=?|--task-arg=|")
_SHORTEST_SECRET = 4  # characters; a shorter one would be found in any text
_QUOTED = re.compile(r"""(?<!\w)['"].*['"](?!\w)|(?<=-T )(\w+=)\S+""", re.DOTALL)


def masked(words: Iterable[str], redact: bool = False) -> list[str]:
    """Hides the value of a secret's `NAME=VALUE`, and with `redact` of every task argument."""
    shown: list[str] = []
    for word in words:
        flag = match[0] if (match := _JOINED_FLAG.match(word)) else ""
        name, equals, value = word.removeprefix(flag).partition("=")
        is_task_argument = bool(flag) or (bool(shown) and shown[-1] in _TAKES_TEXT)
        is_secret = not name.startswith("-") and (_SECRET.fullmatch(name) or secrets_in(value))
        is_hidden = equals and (is_secret or (redact and is_task_argument))
        shown.append(f"{flag}{name}={MASK}" if is_hidden else word)
    return shown


def secrets_in(value: Any, name: str = "") -> set[str]:
    """At any depth of a JSON value, and within its texts."""
    if isinstance(value, Mapping):
        return {found for key in value for found in secrets_in(value[key], str(key))}
    if isinstance(value, list):
        return {found for inner in value for found in secrets_in(inner, name)}
    if _SECRET.fullmatch(name):
        secrets = [str(value)] if type(value) in (str, int) else []
    else:
        inner = _INNER.finditer(value) if isinstance(value, str) else ()
        secrets = [match["value"] for match in inner if _SECRET.fullmatch(match["name"])]
    return {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}


def without_secrets(value: Any, secrets: Collection[str]) -> Any:
    """A text, or any JSON value, with these masked wherever they stand."""
    if isinstance(value, dict):
        return {key: without_secrets(inner, secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, secrets) for inner in value]
    if type(value) is int and str(value) in secrets:
        return MASK
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, MASK)
    return value


@contextmanager
def discreet_errors(secrets: Collection[str], redact: bool) -> Iterator[None]:
    """Errors lose these secrets. With `redact`, they also lose whatever might quote a question."""
    try:
        yield
    except Exception as error:
        message = without_secrets(_without_text(error) if redact else str(error), secrets)
        if message == str(error):
            raise
        raise (InputError if isinstance(error, InputError) else RefgraftError)(message) from None


def _without_text(error: Exception) -> str:
    """We quote a user's text, and repeat another library's message. Both go."""
    if isinstance(error, OSError) and error.errno:
        return str(error)
    if not isinstance(error, RefgraftError):
        return f"The run failed with {type(error).__name__}; --redact hides its message."
    message, cause = str(error), error.__cause__
    while cause:
        if str(cause) and not isinstance(cause, RefgraftError):
            message = message.replace(first_line(cause), MASK)
        cause = cause.__cause__
    return _QUOTED.sub(lambda match: (match[1] or "") + MASK, message)
