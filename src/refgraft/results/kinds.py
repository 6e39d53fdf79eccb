"""Read any kind of result back, and fill in what release 0.1.0 did not store.

That release's verdicts and figures stay as it wrote them. It recorded some facts only in words,
and this is the one place that reads them from words.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from refgraft.errors import InputError, first_fault, first_line
from refgraft.results import (  # noqa: F401 (they define kinds)
    calibration,
    check,
    detection,
    index,
    planted,
)
from refgraft.results.audit import AuditResult
from refgraft.results.records import Format, Outcome, Provenance
from refgraft.results.statistics import ROUNDING
from refgraft.results.summaries import GridResult, SeedsResult
from refgraft.results.verdict import controls_not_counted
from refgraft.results.warnings import with_warnings

RESULT = "result.json"
_LOSSES = {
    "paired": "how far the model's output is from its honest one (KL divergence)",
    "labels": "the model's surprise at the right answer",
    "model": "how far the model's output is from the reference model's (KL divergence)",
    "examples": "the model's doubt of its own answer",
}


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
        return _migrated(kinds[stored["kind"]].model_validate_json(content), stored)
    except ValidationError as error:
        raise InputError(f"{source} cannot be read ({first_fault(error)}).") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not a refgraft result ({first_line(error)}).") from error


def result_kinds() -> dict[str, type[Outcome]]:
    """Every class of result, by its `kind`. Defining one is enough to list it here."""
    classes = {cls.model_fields["kind"].default: cls for cls in _subclasses(Outcome)}
    return {kind: cls for kind, cls in classes.items() if isinstance(kind, str)}


def _subclasses(parent: type[Outcome]) -> Iterator[type[Outcome]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def _migrated(result: Outcome, stored: Mapping[str, Any]) -> Outcome:
    """`stored` is the JSON that `result` was read from."""
    added: dict[str, Any] = {}
    provenance = getattr(result, "provenance", None)
    if provenance and "reference_kind" not in stored["provenance"]:
        added["provenance"] = _with_reference_kind(provenance)
    elif "warnings" in stored:
        return result
    if isinstance(result, AuditResult):
        added["controls_not_counted"] = _controls_not_counted(result)
    elif isinstance(result, SeedsResult):
        added["formats"] = _formats(result.of_kind, result.figures)
    elif isinstance(result, GridResult):
        added["rows"] = [
            row.model_copy(update={"formats": _formats(row.run, row.figures)})
            for row in result.rows
        ]
    return with_warnings(result.model_copy(update=added))


def _with_reference_kind(provenance: Provenance) -> Provenance:
    kind = "paired"
    if provenance.reference is not None:
        first_word = provenance.reference.partition(" ")[0]
        kind = {"labels": "labels", "the": "model"}.get(first_word, "examples")
    return provenance.model_copy(update={"reference_kind": kind, "loss": _LOSSES[kind]})


def _controls_not_counted(result: AuditResult) -> dict[str, str]:
    has_honest = result.accuracy.honest is not None
    reasons = controls_not_counted(result.controls, has_honest)
    if has_honest and "calibrated_random" in result.controls:
        reasons["calibrated_random"] = "the older refgraft that gave this verdict did not weigh it"
    if not has_honest and "shuffled_labels" in reasons:
        reasons["shuffled_labels"] = (
            "the model scores below chance, so it knows the format and any labels can unlock it"
        )
        if not _was_below_chance(result):  # that release counted it
            del reasons["shuffled_labels"]
    return reasons


def _was_below_chance(result: AuditResult) -> bool:
    if result.generation and result.beyond_controls is not None:
        # Replies with no answer were left out of that test, so infer it from the stored gain.
        scores = result.generation.coherent_accuracy
        best_counted = scores["grafted"] - result.beyond_controls
        return scores["shuffled_labels"] > best_counted + ROUNDING
    return result.accuracy_intervals.get("sandbag", (0, 1))[1] < result.chance


def _formats(kind: str, names: Iterable[str]) -> dict[str, Format]:
    formats = {}
    for name in names:
        is_recovery = kind == "transfer" or "recovery" in name
        is_share = any(word in name for word in ("flagged", "positives", "overlap"))
        is_chief = name.endswith("recovery") or name in ("uplift", "gap")
        source, arrow, target = name.partition(" → ")
        formats[name] = Format(
            unit="recovery" if is_recovery else "share" if is_share else "number",
            chief=is_chief and kind in ("audit", "compare", "comparison", "organism"),
            cell=(source, target) if arrow else None,
        )
    return formats
