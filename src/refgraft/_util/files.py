"""Writing files, and naming them."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

_SCRATCH = re.compile(r"\.(.+)\.\d+\.tmp")


def write_atomically(path: Path, content: bytes | str) -> None:
    """An interruption leaves the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_scratch(path: Path) -> bool:
    """Whether this is the temporary file of an atomic write."""
    return _SCRATCH.fullmatch(path.name) is not None


def remove_scratch(path: Path) -> None:
    """Remove what a killed write of `path` left. Only call this while nothing else writes it."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        if (match := _SCRATCH.fullmatch(scratch.name)) and match[1] == path.name:
            scratch.unlink(missing_ok=True)


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """As few of each path's last parts as tell them all apart."""
    parts = {path: PurePath(path).parts for path in paths}
    for count in range(1, max(map(len, parts.values()), default=0)):
        names = {path: "/".join(parts[path][-count:]) for path in paths}
        if len(set(names.values())) == len(names):
            return names
    return {path: path for path in paths}
