"""Every kind of result, and reading one back."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from refgraft.errors import InputError, first_fault, first_line
from refgraft.results import (  # noqa: F401 (kinds)
    calibration,
    check,
    detection,
    grid,
    rival_scores,
    seeds,
)
from refgraft.results.migrations import migrated
from refgraft.results.records import Outcome

RESULT = "result.json"
Result = Outcome


def read_result(folder: str | Path) -> Any:
    """The result in a run folder. Its `kind` says which class it is of."""
    path = Path(folder) if Path(folder).is_file() else Path(folder, RESULT)
    try:
        return parse_result(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{folder} holds no finished run: it has no {RESULT}.") from error


def parse_result(content: bytes, source: object = RESULT) -> Any:
    try:
        stored = json.loads(content)
        if (version := stored["format_version"]) != 1:
            raise InputError(f"{source} has format {version}; upgrade refgraft to read it.")
        kinds = result_kinds()
        if stored["kind"] not in kinds:
            raise InputError(f"{source} cannot be read (its kind is unknown; try upgrading).")
        return migrated(kinds[stored["kind"]].model_validate_json(content), stored)
    except ValidationError as error:
        raise InputError(f"{source} cannot be read ({first_fault(error)}).") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not a refgraft result ({first_line(error)}).") from error


def result_kinds() -> dict[str, type[Outcome]]:
    """Every class of result, by its `kind`. Defining one is enough to list it here."""
    classes = {known.model_fields["kind"].default: known for known in _subclasses(Outcome)}
    return {kind: known for kind, known in classes.items() if isinstance(kind, str)}


def _subclasses(parent: type[Outcome]) -> Iterator[type[Outcome]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)
