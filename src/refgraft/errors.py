"""The exceptions that refgraft raises on purpose."""


class RefgraftError(Exception):
    """The root of refgraft's exceptions. Its message is one line, fit to show a user."""


class InputError(RefgraftError):
    """A file, setting or model that cannot be used as given. The command exits with status 2."""


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), repr(error))
