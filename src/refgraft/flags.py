"""Checks on dataclasses whose fields are flags of the command."""

from collections.abc import Sequence

from refgraft.errors import InputError


def changed_flags(options: object, names: Sequence[str]) -> list[str]:
    """The flags among `names` that differ from their defaults."""
    return [_flag(name) for name in names if getattr(options, name) != getattr(type(options), name)]


def check_counts(options: object, names: Sequence[str]) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value < 1:
            raise InputError(f"{_flag(name)} must be at least 1, not {value}.")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
