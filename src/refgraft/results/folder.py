"""The run folder: never overwritten unasked, never half-written, and resumable after a kill."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from refgraft.errors import InputError
from refgraft.files import write_atomically

log = logging.getLogger(__name__)
T = TypeVar("T")

RESULT = "result.json"
RUN_FILES = (RESULT, "graft.safetensors", "samples.jsonl", "report.html", "seed-[0-9]*")
_UNFINISHED = ".unfinished"


class Checkpoints:
    """Finished stages of a run. Without a folder, it remembers nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def read(self, name: str) -> bytes | None:
        if self.folder and (self.folder / name).exists():
            return (self.folder / name).read_bytes()
        return None

    def write(self, name: str, content: Callable[[], bytes]) -> None:
        if self.folder:
            write_atomically(self.folder / name, content())

    def recall(self, name: str, kind: type[T]) -> T | None:
        saved = self.read(f"{name}.json")
        return None if saved is None else TypeAdapter(kind).validate_json(saved)

    def note(self, name: str, kind: type[T], value: T) -> None:
        self.write(f"{name}.json", lambda: TypeAdapter(kind).dump_json(value))


class RunFolder:
    """Making one checks that a run with these arguments may go there, and writes nothing.

    `files` are patterns for all that such a run may write. The first marks it as finished.
    """

    def __init__(
        self,
        path: str | Path,
        arguments: Mapping[str, Any],
        *,
        overwrite: bool = False,
        files: tuple[str, ...] = RUN_FILES,
    ) -> None:
        self.path = Path(path)
        self._marker, self._patterns = files[0], files
        self._arguments = json.loads(json.dumps(arguments, default=str))
        self._unfinished = self.path / _UNFINISHED
        self._arguments_file = self._unfinished / "arguments.json"
        check_destination(self.path, overwrite=overwrite, files=files)
        self.resumes = False
        if self._arguments_file.exists():
            earlier = json.loads(self._arguments_file.read_bytes())
            changed = [key for key, value in self._arguments.items() if earlier.get(key) != value]
            if changed and not overwrite:
                raise InputError(
                    f"{self.path} holds an unfinished run with other arguments "
                    f"({', '.join(changed)}). Repeat those, change --out, or add --overwrite."
                )
            self.resumes = not changed

    def begin(self) -> Checkpoints:
        if self.resumes:
            log.info("Resuming the unfinished run in %s.", self.path)
        else:
            shutil.rmtree(self._unfinished, ignore_errors=True)
            write_atomically(self._arguments_file, json.dumps(self._arguments))
        return Checkpoints(self._unfinished)

    def remove_finished(self) -> None:
        """Remove the run that this one replaces: its marker first, and nothing of the user's."""
        if (self.path / self._marker).exists():
            for path in [found for pattern in self._patterns for found in self.path.glob(pattern)]:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def finish(self, files: Mapping[str, bytes | str]) -> None:
        """The marker is written last, so it never stands beside another run's files."""
        self.remove_finished()
        for name in sorted(files, key=lambda name: name == self._marker):
            write_atomically(self.path / name, files[name])
        shutil.rmtree(self._unfinished, ignore_errors=True)


def check_destination(path: Path, *, overwrite: bool, files: tuple[str, ...] = RUN_FILES) -> None:
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {path}: {nearest} is not a writable folder.")
    ours_if_present = () if (path / _UNFINISHED).exists() else files[1:]
    held = (found for pattern in (files[0], *ours_if_present) for found in path.glob(pattern))
    if not overwrite and (first := next(held, None)):
        raise InputError(
            f"{path} already holds {first.name}. Choose another --out, or add --overwrite."
        )
