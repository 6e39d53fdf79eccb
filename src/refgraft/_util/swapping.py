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
def logging_off() -> Iterator[None]:
    """A harness's log lines may quote a question, and Inspect keeps them in a trace file."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)
