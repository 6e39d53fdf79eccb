"""Checkpoints on disk. Each file starts with a checksum of the rest."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import file_digest, sha256
from pathlib import Path

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import is_scratch, write_atomically

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = sha256().digest_size
_WORKSPACE = "workspace"


class SavedCheckpoints(Checkpoints):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> bytes | None:
        if not (self.folder / name).exists():
            return None
        with (self.folder / name).open("rb") as file:
            file.seek(_CHECKSUM_BYTES)
            return file.read()

    def write(self, name: str, content: Callable[[], bytes]) -> None:
        saved = content()
        write_atomically(self.folder / name, sha256(saved).digest() + saved)

    def within(self, stage: str) -> "SavedCheckpoints":
        return SavedCheckpoints(self.folder / stage)

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        yield self.folder.absolute() / _WORKSPACE

    def clear(self) -> None:
        discard(self.folder)

    @property
    def is_empty(self) -> bool:
        return not _files_under(self.folder)

    def drop_damaged(self) -> None:
        for stage in sorted(self.folder.glob("*")):
            is_ours = not is_scratch(stage) and stage.name != _WORKSPACE
            if is_ours and not all(map(_is_intact, _files_under(stage))):
                log.warning("The checkpoint %s is damaged, so that stage is redone.", stage)
                discard(stage)


def discard(path: Path) -> None:
    """Remove a file or a folder of ours. A folder is renamed first, so that no part is left."""
    trash = path.with_name(f".{path.name}.0.tmp")
    shutil.rmtree(trash, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(trash))
    else:
        path.unlink(missing_ok=True)


def _files_under(path: Path) -> list[Path]:
    found = path.rglob("*") if path.is_dir() else [path]
    return [file for file in found if file.is_file() and not is_scratch(file)]


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_CHECKSUM_BYTES) == file_digest(file, "sha256").digest()
