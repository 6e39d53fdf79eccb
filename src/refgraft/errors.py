"""The exceptions that refgraft raises on purpose, and the warnings that it puts in results."""

from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from pydantic import ValidationError


class RefgraftError(Exception):
    """The root of refgraft's exceptions. Its message is one line, fit to show a user."""


class InputError(RefgraftError):
    """A file, setting or model that cannot be used as given. The command exits with status 2."""


class RunWarning(str):
    """A reason to distrust a result. Its wording may change between releases; its code does not."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        warning = super().__new__(cls, text)
        warning.code = code
        return warning

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), repr(error))


def described(error: BaseException) -> str:
    """One line for a failure that is noted and not raised. Another library's names its kind."""
    kind = "" if isinstance(error, RefgraftError) else f"{type(error).__name__}: "
    return kind + first_line(error)


def first_fault(error: "ValidationError") -> str:
    """Where pydantic first found fault, and why."""
    fault = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"])))
