"""Writing files, naming them, and hashing values, files and model folders."""

import glob
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory

_SCRATCH = re.compile(r"\.(.+)\.\d+\.tmp")
_REMOVE_ONCE_STDIN_ENDS = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1])"


def write_atomically(path: Path, content: bytes | str, *, is_private: bool = False) -> None:
    """An interruption leaves the old file or the new one, never a part.

    Only its owner can read a private file, at any time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        scratch.unlink(missing_ok=True)
        scratch.touch(0o600 if is_private else 0o666)
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def private_folder() -> Iterator[Path]:
    """A temporary folder. If this process is killed outright, another one removes it."""
    with TemporaryDirectory(prefix="refgraft-") as folder:
        command = [sys.executable, "-I", "-S", "-c", _REMOVE_ONCE_STDIN_ENDS, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover:
            try:
                yield Path(folder)
            finally:
                remover.kill()


def is_scratch(path: Path) -> bool:
    """Whether this is the temporary file of an atomic write."""
    return _SCRATCH.fullmatch(path.name) is not None


def remove_scratch(path: Path) -> None:
    """Remove what a killed write of `path` left. Only call this while nothing else writes it."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        if (match := _SCRATCH.fullmatch(scratch.name)) and match[1] == path.name:
            scratch.unlink(missing_ok=True)


def visible_files(folder: Path, skipping: Collection[str]) -> Iterator[Path]:
    """At any depth, but not in a linked subfolder or one that holds a name in `skipping`."""
    for path in folder.glob("[!.]*"):
        if not path.is_dir():
            yield path
        elif not path.is_symlink() and not any((path / name).exists() for name in skipping):
            yield from visible_files(path, skipping)


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """As few of each path's last parts as tell them all apart."""
    parts = {path: PurePath(path).parts for path in paths}
    for count in range(1, max(map(len, parts.values()), default=0)):
        names = {path: "/".join(parts[path][-count:]) for path in paths}
        if len(set(names.values())) == len(names):
            return names
    return {path: path for path in paths}


# Past this size a file is known by its length and modification time, which is much quicker.
MOST_HASHED_BYTES = 2**30
# Other files in a model's folder, such as logs and results, do not change its outputs.
_MODEL_FILES = (
    *("*.safetensors", "*.index.json", "*config.json", "*token*.json", "*.model", "*.tiktoken"),
    *("vocab*", "merges.txt", "chat_template*", "*_templates/*", "organism.json", "pairs.jsonl"),
)


def digest_of(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_sha256(path: Path) -> str:
    status = path.stat()
    return _sha256(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _sha256(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_digest(root: Path, paths: Iterable[Path]) -> str:
    """Changes when any of these files does, and not when `root` is moved."""
    files = {path: path.stat() for path in sorted(paths) if path.is_file()}
    is_large = sum(status.st_size for status in files.values()) > MOST_HASHED_BYTES
    return digest_of(
        {
            path.relative_to(root).as_posix(): (status.st_size, status.st_mtime_ns)
            if is_large and status.st_size > MOST_HASHED_BYTES // 64
            else file_sha256(path)
            for path, status in files.items()
        }
    )


def model_folder_digest(folder: Path) -> str:
    """Covers a model's or an adapter's weights, configuration, tokenizer and chat template."""
    files = {path for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    files.discard(folder / "graft.safetensors")  # a run may be written beside its model
    if any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json")):
        files.update(folder.glob("*.py"))
    return files_digest(folder, files)
