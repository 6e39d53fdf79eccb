"""The store: one run's exclusive use of its folder, and its checkpoints there.

Until the run ends, all that it writes goes under `.unfinished/`:

    lock            held by the operating system, so a killed run releases it
    identity.json   the run that the checkpoints belong to
    checkpoints/    its finished stages
    staged/         its output, before that is moved into place
    commit.json     written once `staged/` is whole; from then on, whoever opens the folder
                    completes the move
"""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Literal, TypeVar

from filelock import FileLock, Timeout

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import is_scratch, remove_scratch, write_atomically
from refgraft.errors import InputError
from refgraft.options.flags import NamedFile
from refgraft.organisms.card import organism_files
from refgraft.results.records import Record
from refgraft.runs.identity import Identity
from refgraft.runs.manifest import (
    ADAPTER_CONFIG,
    FOLDS,
    GRAFT,
    FileName,
    Manifest,
    read_manifest,
    with_manifest,
)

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
        write_atomically(self.folder / name, sha256(saved).digest() + saved, is_private=True)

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
    paths = path.rglob("*") if path.is_dir() else [path]
    return [file for file in paths if file.is_file() and not is_scratch(file)]


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_CHECKSUM_BYTES) == file_digest(file, "sha256").digest()


R = TypeVar("R", bound=Record)

UNFINISHED = ".unfinished"
_IDENTITY, _CHECKPOINTS, _STAGED, _COMMIT = "identity.json", "checkpoints", "staged", "commit.json"
_OLD_ARGUMENTS = "arguments.json"  # release 0.1.0 kept this, and its checkpoints beside it

# What to do about a run that is already there. `overwrite` starts over. `refresh` also replaces a
# finished run, but resumes an unfinished one that has the same identity. `claim` is `refresh` for a
# folder that refgraft made and named, where any file with one of the run's names is ours.
IfPresent = Literal["refuse", "overwrite", "refresh", "claim"]


class _Commit(Record):
    identity: Identity
    files: dict[FileName, str]  # each staged file's SHA-256. The marker is last
    old_files: list[FileName]


def check_destination(folder: Path, marker: str | None = None) -> None:
    """A quick check, before slow imports. With `marker`, a finished run is refused too."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a writable folder.")
    if marker and not (folder / UNFINISHED).exists() and read_manifest(folder / marker):
        raise _already_finished(folder, marker)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. If it was made for this and is still empty, it goes."""
    work = folder / UNFINISHED
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another run is using {folder}. Wait for it, or choose another --out."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            (work / "lock").unlink()
        lock.release()
        _remove_if_empty([work, *made])


@contextmanager
def open_store(
    folder: Path,
    identity: Identity,
    files: Sequence[str],
    *,
    if_present: IfPresent,
    inputs: Iterable[NamedFile] = (),
) -> Iterator["Store"]:
    """`files` are all that the run will write. The first marks it as finished."""
    with locked(folder):
        store = Store(folder, identity, files, if_present, inputs)
        try:
            store.begin()
            yield store
        finally:
            store.tidy()


class Store:
    def __init__(
        self,
        folder: Path,
        identity: Identity,
        files: Sequence[str],
        if_present: IfPresent,
        inputs: Iterable[NamedFile],
    ) -> None:
        self.folder, self._work = folder, folder / UNFINISHED
        self._identity, self._files, self._if_present = identity, files, if_present
        self._marker = files[0]
        self._inputs = {path.resolve() for file in inputs for path in _files_read(file)}
        self.checkpoints = SavedCheckpoints(self._work / _CHECKPOINTS)
        self._commit: _Commit | None = None
        self._is_published = False

    def begin(self) -> None:
        """Finish what a killed run left half done, and refuse or clear whatever is in the way."""
        self._commit = self._read(_COMMIT, _Commit)
        is_complete = self._commit and self._complete(self._commit)
        # A run that was killed in its last steps may be repeated without --overwrite.
        is_repeat = self._commit and not self._identity.differences(self._commit.identity)
        if is_complete and not is_repeat:
            self._discard_work()
        # One that was started with --overwrite may resume without it.
        may_replace = is_repeat or self._if_present != "refuse" or self._is_unfinished_here()
        if not may_replace and read_manifest(self.folder / self._marker):
            raise _already_finished(self.folder, self._marker)
        self._check_room(self._files)
        self._discard_old_release()
        if self._resumes():
            log.info("Resuming the unfinished run in %s.", self.folder)
            self.checkpoints.drop_damaged()
        else:
            self.checkpoints.clear()
            write_atomically(self._work / _IDENTITY, self._identity.model_dump_json())
        discard(self._work / _STAGED)

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Replace the folder's run with these files, once every one of them is on disk."""
        old_files = sorted(self._check_room(files))
        manifest = Manifest(files=list(files), inputs=self._identity.inputs)
        staged = {name: content for name, content in files.items() if name != self._marker}
        staged[self._marker] = with_manifest(files[self._marker], manifest)
        for name, content in staged.items():
            opens_a_lock = Path(name).name == GRAFT or FOLDS in Path(name).parts
            write_atomically(self._work / _STAGED / name, content, is_private=opens_a_lock)
        hashes = {name: sha256(content).hexdigest() for name, content in staged.items()}
        commit = _Commit(identity=self._identity, files=hashes, old_files=old_files)
        write_atomically(self._work / _COMMIT, commit.model_dump_json())
        self._is_published = self._complete(commit)

    def tidy(self) -> None:
        """Keep only what a rerun can use."""
        if self._is_published:
            self._discard_work()
        elif not (self._work / _COMMIT).exists():
            discard(self._work / _STAGED)
            if self.checkpoints.is_empty and not (self._work / _OLD_ARGUMENTS).exists():
                self._discard_work()

    def _is_unfinished_here(self) -> bool:
        return not self.checkpoints.is_empty and self._read(_IDENTITY, Identity) == self._identity

    def _resumes(self) -> bool:
        if self._if_present == "overwrite" or self.checkpoints.is_empty:
            return False
        if (earlier := self._read(_IDENTITY, Identity)) is None:
            return False
        if self._if_present == "refuse" and (changed := self._identity.differences(earlier)):
            raise InputError(
                f"{self.folder} holds an unfinished run with other arguments "
                f"({', '.join(changed)}). Repeat those, change --out, or add --overwrite."
            )
        if earlier != self._identity:
            log.warning("The unfinished run in %s is out of date; starting over.", self.folder)
        return earlier == self._identity

    def _check_room(self, files: Collection[str]) -> set[str]:
        """Refuse to touch an input, or a file that no run wrote. Returns the old run's files."""
        ours = self._old_files(files)
        if ADAPTER_CONFIG in files and _holds_a_model(self.folder):
            raise InputError(
                f"{self.folder} holds a model, which an adapter there would change. "
                "Choose another --out."
            )
        for name in sorted({*files, *ours}):
            path = self.folder / name
            if path.resolve() in self._inputs:
                raise InputError(f"{path} is an input of this run. Choose another --out.")
            if name in files and (blocker := self._in_the_way(path, name in ours)):
                raise self._refusal(blocker)
        return {name for name in ours if not self._in_the_way(self.folder / name, is_ours=True)}

    def _refusal(self, blocker: Path) -> InputError:
        return InputError(
            f"{self.folder} already holds {blocker.relative_to(self.folder)}, which is no part of "
            "a finished run there. Move it, or choose another --out."
        )

    def _in_the_way(self, path: Path, is_ours: bool) -> Path | None:
        for parent in reversed(path.relative_to(self.folder).parents[:-1]):
            inner = self.folder / parent
            if inner.is_symlink() or inner.is_file():
                return inner
        return path if os.path.lexists(path) and (path.is_dir() or not is_ours) else None

    def _old_files(self, files: Collection[str]) -> set[str]:
        names = {*self._commit.files, *self._commit.old_files} if self._commit else set()
        # Release 0.1.0 wrote its files in place, so a killed run of it may have left any of them.
        if self._if_present == "claim" or (self._work / _OLD_ARGUMENTS).exists():
            names.update(files)
        manifest = read_manifest(self.folder / self._marker)
        return names.union(manifest.files if manifest else ())

    def _complete(self, commit: _Commit) -> bool:
        """Move the staged files into place. This can be killed and repeated at any point."""
        staged, marker = self._work / _STAGED, list(commit.files)[-1]
        waiting = [name for name in commit.files if (staged / name).exists()]
        if marker not in waiting:
            return (self.folder / marker).exists()
        if any(sha256((staged / n).read_bytes()).hexdigest() != commit.files[n] for n in waiting):
            log.warning("The output in %s is damaged, so it is written again.", staged)
            return False
        for name in waiting:
            if blocker := self._in_the_way(self.folder / name, name in commit.old_files):
                raise self._refusal(blocker)
        # The old marker goes first and the new one comes last, so neither stands beside a mixture.
        for name in (marker, *set(commit.old_files).difference(commit.files)):
            (self.folder / name).unlink(missing_ok=True)
            _remove_if_empty(self.folder / parent for parent in Path(name).parents[:-1])
        for name in waiting:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            remove_scratch(self.folder / name)
            (staged / name).replace(self.folder / name)
        return True

    def _read(self, name: str, kind: type[R]) -> R | None:
        path = self._work / name
        try:
            return kind.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError:
            log.warning("%s is damaged, so the work that it recorded is redone.", path)
            path.unlink()
            return None

    def _discard_work(self) -> None:
        for name in (_CHECKPOINTS, _STAGED, _OLD_ARGUMENTS, _IDENTITY, _COMMIT):
            discard(self._work / name)
            remove_scratch(self._work / name)

    def _discard_old_release(self) -> None:
        """Its checkpoints have no identity that we could check."""
        if (self._work / _OLD_ARGUMENTS).exists() and not (self._work / _IDENTITY).exists():
            log.warning("An older refgraft left the run in %s; starting over.", self.folder)
            stale = [path for path in self._work.iterdir() if path.name != "lock"]
            stale += self.folder.glob(f"seed-[0-9]*/{UNFINISHED}")
            for path in stale:
                if path.name != _OLD_ARGUMENTS:
                    discard(path)


def _already_finished(folder: Path, marker: str) -> InputError:
    return InputError(f"{folder} already holds {marker}. Choose another --out, or add --overwrite.")


def _holds_a_model(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and b'"model_type"' in config.read_bytes()


def _files_read(file: NamedFile) -> list[Path]:
    path = Path(file.name)
    if not os.path.isdir(path):  # noqa: PTH112 (Path raises on a name that is too long)
        return [path] if os.path.isfile(path) else []  # noqa: PTH113
    names = {"graft": [GRAFT], "model": organism_files("password", has_reference=False)}
    return [path / name for name in names.get(file.kind, ()) if (path / name).exists()]


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
