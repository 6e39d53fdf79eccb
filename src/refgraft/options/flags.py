"""How a flag is declared: as a field of a `Flags` dataclass, with its help text under it.

The command, the library and grid files all take their names, defaults and limits from there.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from os import PathLike
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from refgraft.errors import InputError

T = TypeVar("T")
FileKind = Literal["model", "graft", "data", "function"]
LARGEST_SEED = 2**32 - 1


class NamedFile(NamedTuple):
    """A flag's value that may be a path. It may also be a hub name, or a built-in task's."""

    flag: str
    kind: FileKind
    name: str


def flag(
    default: T,
    *,
    names: FileKind | None = None,
    least: int | None = None,
    most: int | None = None,
    only_for: str | tuple[str, ...] = (),
) -> T:
    """A flag that `names` a file, has limits, or is `only_for` some workflows."""
    only_for = (only_for,) if isinstance(only_for, str) else only_for
    rules = {"names": names, "least": least, "most": most, "only_for": only_for}
    return field(default=default, metadata=rules)


def required(*, names: FileKind | None = None) -> Any:
    return field(metadata={"names": names})


@dataclass(frozen=True, kw_only=True)
class Flags:
    """A group of flags. A program may give a loaded object where a flag names a file."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if get_origin(declared.type) is tuple:
                value = [value] if isinstance(value, str | PathLike | int | float) else value
                value = tuple(map(_as_text, value))
            elif declared.type in (str, str | None):
                value = _as_text(value)
            object.__setattr__(self, declared.name, value)
            is_checked = declared.type in (int, float) or get_origin(declared.type) is Literal
            if value is None and is_checked:
                raise InputError(f"{spelled(declared.name)} needs a value, not None.")
            for item in _items(value):
                _check_choice(declared.name, item, declared.type)
                rules = declared.metadata
                check_range(declared.name, item, rules.get("least"), rules.get("most"))

    def check_suits(self, workflow: str) -> None:
        """Refuse a flag that this workflow would ignore."""
        suited = {f.name: f.metadata.get("only_for") or (workflow,) for f in fields(self)}
        others = [name for name in suited if workflow not in suited[name]]
        if unused := changed_flags(self, others):
            raise InputError(f"{unused[0]} has no meaning for {workflow}.")

    def named_files(self) -> Iterator[NamedFile]:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if (kind := declared.metadata.get("names")) and value != declared.default:
                for item in _items(value):
                    name = split_function(item)[0] if kind == "function" else item
                    name = split_task(name)[0] if isinstance(name, str) else name
                    if name and isinstance(name, str | PathLike):
                        yield NamedFile(declared.name, kind, str(name))


def split_function(name: str) -> tuple[str, str]:
    """`FILE.py:FUNCTION` → its two parts. Any other text has no file, and gives `("", name)`."""
    file, _, function = name.rpartition(":")
    return (file, function) if file.endswith(".py") and function.isidentifier() else ("", name)


def split_task(name: str) -> tuple[str, str]:
    """`FILE.py@TASK` or `FILE.json@GROUP` → the file, and the rest. Otherwise `(name, "")`."""
    file, at, task = name.rpartition("@")
    return (file, at + task) if file.endswith((".py", ".json")) else (name, "")


def restored(group: type[T], stored: Any) -> T:
    """Flags from a stored result. They are not checked, because today's limits may be tighter."""
    if isinstance(stored, group):
        return stored
    if not isinstance(stored, dict):
        raise ValueError("expected an object of settings")
    flags = object.__new__(group)
    for declared in fields(group):  # type: ignore[arg-type]
        value = stored.get(declared.name, None if declared.default is MISSING else declared.default)
        object.__setattr__(flags, declared.name, tuple(value) if isinstance(value, list) else value)
    return flags


def changed_flags(options: object, names: Sequence[str]) -> list[str]:
    """The flags among `names` that differ from their defaults."""
    defaults = type(options)
    return [spelled(name) for name in names if getattr(options, name) != getattr(defaults, name)]


def check_range(name: str, value: Any, least: int | None, most: int | None) -> None:
    if least is not None and value < least:
        raise InputError(f"{spelled(name)} must be at least {least}, not {value}.")
    if most is not None and value > most:
        raise InputError(f"{spelled(name)} must be at most {most:,}, not {value:,}.")


def spelled(name: str) -> str:
    """`random_draws` → `--random-draws`."""
    return f"--{name.replace('_', '-')}"


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, PathLike) else value


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _check_choice(name: str, value: Any, annotation: Any) -> None:
    for part in (annotation, *get_args(annotation)):
        if get_origin(part) is Literal and value not in get_args(part):
            choices = ", ".join(get_args(part))
            raise InputError(f"{spelled(name)} must be one of {choices}, not {value!r}.")


MOST_SEEDS = 1000


def parse_seeds(given: tuple[str, ...], first: int) -> tuple[int, ...]:
    """One number is a count, from `first`; several, or a range, are the seeds themselves."""
    if len(given) == 1 and (count := given[0].strip()).isdecimal():
        if not 1 <= float(count) <= MOST_SEEDS:
            raise InputError(f"--seeds takes a count from 1 to {MOST_SEEDS}, or a list.")
        return tuple(range(first, first + int(count)))
    return parse_numbers("--seeds", ",".join(given)) if given else (first,)


def parse_numbers(flag: str, given: str | Iterable[int] | None) -> tuple[int, ...]:
    """`12,19-21` → (12, 19, 20, 21), in the order given and without repeats."""
    if not isinstance(given, str):
        return tuple(dict.fromkeys(given or ()))
    numbers: list[int] = []
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", given).strip(" ,")):
        span = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise InputError(f"{flag} takes numbers and ranges such as 12,19-21, not {given!r}.")
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return tuple(dict.fromkeys(numbers))
