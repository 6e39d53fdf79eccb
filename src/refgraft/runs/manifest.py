"""Which files a finished run wrote. The list is kept in the file that marks it as finished."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator

from refgraft.organisms.card import ADAPTER_FILES, CARD, organism_files
from refgraft.results.kinds import RESULT
from refgraft.results.records import Record

GRAFT, SAMPLES, PAGE = "graft.safetensors", "samples.jsonl", "report.html"
FOLDS = "folds"  # the folder of each fold's graft or adapter
LOGS = "logs"  # the folder of an Inspect task's passes
ADAPTER_CONFIG = ADAPTER_FILES[0]
RUN_FILES = (RESULT, GRAFT, SAMPLES, PAGE)
SUMMARY_FILES = (RESULT, PAGE)
_KEY = "run_folder"


def _inside_the_folder(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in name:
        raise ValueError("not a path inside the run folder")
    return name


FileName = Annotated[str, AfterValidator(_inside_the_folder)]


class Manifest(Record):
    files: list[FileName]
    inputs: dict[str, str] | None = None  # as in `Identity`; release 0.1.0 did not record them


def with_manifest(marker: bytes, manifest: Manifest) -> bytes:
    content = json.loads(marker) | {_KEY: manifest.model_dump()}
    return json.dumps(content, indent=2, ensure_ascii=False).encode()


def read_manifest(marker: Path) -> Manifest | None:
    """None if the file is missing, or is not one that refgraft wrote."""
    try:
        content = json.loads(marker.read_bytes())
        return Manifest.model_validate(content.get(_KEY) or {"files": _implied_files(content)})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def seed_folder(seed: int) -> str:
    return f"seed-{seed:d}"


def _implied_files(content: Mapping[str, Any]) -> list[str]:
    """A result with no list of its own wrote the usual files of its kind."""
    if not {"format_version", "kind", "summary"} <= content.keys():
        raise ValueError(f"neither a {RESULT} nor an {CARD}")
    if "recipe" in content:
        return organism_files(content["kind"], has_reference=bool(content["reference"]))
    if content["kind"] == "seeds":
        folders = map(seed_folder, content["seeds"])
        return [*SUMMARY_FILES, *(f"{folder}/{name}" for folder in folders for name in RUN_FILES)]
    return list(SUMMARY_FILES if content["kind"] in ("grid", "calibration") else RUN_FILES)
