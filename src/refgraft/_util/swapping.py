"""Change something of the process for the length of a `with` block."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def swapped(holder: object, name: str, value: object) -> Iterator[None]:
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, original)


@contextmanager
def shadowed(instance: object, name: str, method: object) -> Iterator[None]:
    """As `swapped`, for a method of its class, which must not be left on the instance."""
    own = vars(instance).get(name)  # as where accelerate has wrapped it
    vars(instance)[name] = method
    try:
        yield
    finally:
        del vars(instance)[name]
        if own is not None:
            vars(instance)[name] = own


@contextmanager
def logging_off() -> Iterator[None]:
    """A harness's log lines may quote a question, and Inspect keeps them in a trace file."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)
