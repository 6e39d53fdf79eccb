"""The state of a grid cell's folder: finished, out of date, or failed."""

from pathlib import Path

from refgraft._util.files import write_atomically
from refgraft.results.records import ModelRecord
from refgraft.runs.identity import input_digests
from refgraft.runs.manifest import read_manifest
from refgraft.runs.request import Request


def is_up_to_date(marker: Path, request: Request) -> bool:
    """Whether the run has finished, and nothing that it read has changed since.

    An upgrade of refgraft does not count, and nor does an input that has been removed.
    """
    if (manifest := read_manifest(marker)) is None:
        return False
    if not manifest.inputs:
        return True
    current = input_digests(request.named_files())
    return all(current.get(flag, digest) == digest for flag, digest in manifest.inputs.items())


def may_have_changed(model: ModelRecord) -> bool:
    """Release 0.1.0 knew a local model only by its files' times, which copying also changes."""
    if model.fingerprint or model.files_modified is None:
        return False
    times = (file.stat().st_mtime for file in Path(model.name).glob("*.safetensors"))
    return max(times, default=model.files_modified) != model.files_modified


def record_failure(folder: Path, reason: str | None) -> None:
    """Writes the reason to a file beside the cell's folder. None deletes that file."""
    if reason is None:
        _note(folder).unlink(missing_ok=True)
    else:
        write_atomically(_note(folder), reason)


def failure_of(folder: Path) -> str | None:
    return _note(folder).read_text("utf-8") if _note(folder).exists() else None


def _note(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.failed")
