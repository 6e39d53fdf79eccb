"""The state of a grid cell's folder: finished, out of date, or failed."""

from pathlib import Path

from refgraft._util.files import write_atomically
from refgraft.errors import InputError
from refgraft.results.kinds import read_result
from refgraft.results.records import ModelRecord
from refgraft.runs.identity import TASK_FILE, digests_of_task_files, input_digests
from refgraft.runs.manifest import SAMPLES, read_manifest
from refgraft.runs.request import Request


def is_up_to_date(marker: Path, request: Request) -> bool:
    """Whether the run has finished, and nothing that it read has changed since.

    An upgrade of refgraft does not count, and nor does an input that has been removed.
    """
    if (manifest := read_manifest(marker)) is None:
        return False
    if request.workflow == "check" and not _has_all_samples(marker.parent):
        return False
    if not manifest.inputs:
        return True
    read = (key.removeprefix(TASK_FILE) for key in manifest.inputs if key.startswith(TASK_FILE))
    current = input_digests(request.named_files()) | digests_of_task_files(request, read)
    return all(current.get(flag, digest) == digest for flag, digest in manifest.inputs.items())


def _has_all_samples(folder: Path) -> bool:
    try:
        return bool(
            (folder / SAMPLES).read_bytes().count(b"\n") >= read_result(folder).fewest_samples
        )
    except (OSError, InputError):
        return False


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
