"""A run's identity: everything that decides its numbers.

Resuming, a grid's finished cells and the harnesses' caches all rely on it.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Self

from refgraft._util.files import (
    digest_of,
    file_sha256,
    files_digest,
    model_folder_digest,
    visible_files,
)
from refgraft.data.readers.hub import parse_name
from refgraft.errors import InputError
from refgraft.logs.lm_eval_results import written_with
from refgraft.options.flags import NamedFile
from refgraft.options.loading import Loading
from refgraft.results.kinds import RESULT
from refgraft.results.records import Record, library_versions
from refgraft.runs.imports import imported_files
from refgraft.runs.manifest import ADAPTER_CONFIG, GRAFT
from refgraft.runs.request import Request

# If only these differ, the user still means the same run, so it starts over without a refusal.
_INCIDENTAL = ("software", "redact")
TASK_FILE = "the task's file "


class Identity(Record):
    parts: dict[str, str]  # hashes, by the name that a message uses for each
    inputs: dict[str, str]  # the part that can be checked again with no model

    @classmethod
    def of(cls, parts: Mapping[str, object], inputs: Mapping[str, str] = {}) -> Self:
        hashed = {name: digest_of(value) for name, value in parts.items()}
        software = digest_of([library_versions(), _source_digest()])
        return cls(parts=hashed | {"software": software}, inputs=dict(inputs))

    @classmethod
    def of_run(
        cls, request: Request, planned: Mapping[str, object], task_files: Iterable[str] = ()
    ) -> Self:
        """`planned` covers the model, the questions and any other object that a program gave."""
        flags = {
            declared.name: getattr(group, declared.name)
            for group in request.flags
            for declared in fields(group)
            if not isinstance(group, Loading) and not declared.metadata.get("names")
        }
        parts = {"workflow": request.workflow, "seeds": request.seeds, **flags, **planned}
        read = digests_of_task_files(request, task_files)
        return cls.of(parts, input_digests(request.named_files()) | read)

    @property
    def digest(self) -> str:
        return digest_of([self.parts, self.inputs])

    def differences(self, other: "Identity") -> list[str]:
        """What the user changed between two attempts at a run."""
        ours, theirs = (
            {**either.parts, **{f"contents of {k}": v for k, v in either.inputs.items()}}
            for either in (self, other)
        )
        changed = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
        incidental = set(_INCIDENTAL)
        if ours.get("software") != theirs.get("software"):  # one release may have more flags
            incidental |= self.parts.keys() ^ other.parts.keys()
        return [name for name in changed if name not in incidental]


def input_digests(files: Iterable[NamedFile]) -> dict[str, str]:
    """A hash of each file that a flag names. Names that cannot be found offline are left out."""
    digests: dict[str, str | None] = {}
    counts: Counter[str] = Counter()
    for file in files:
        counts[file.flag] += 1
        key = file.flag if counts[file.flag] == 1 else f"{file.flag} {counts[file.flag]}"
        digests[key] = _digest(file)
        if (
            file.name.endswith(".py")
            and digests[key]
            and (modules := imported_files(Path(file.name)))
        ):
            digests[f"{key}'s imports"] = digest_of({n: file_sha256(p) for n, p in modules.items()})
        if file.kind == "data" and digests[key] and (others := written_with(Path(file.name))):
            digests[f"{key}'s other files"] = files_digest(Path(file.name).parent, others)
        if file.kind == "model" and (base := _unpinned_base(file.name)):
            digests[f"{key}'s base"] = _model_digest(base)
    return {key: digest for key, digest in digests.items() if digest}


def digests_of_task_files(request: Request, names: Iterable[str]) -> dict[str, str]:
    """Of the files and datasets that a task read. They are named from its own file's folder."""
    home = Path((request.task_name and request.task_name.file) or "").parent
    located = {name: home / name if os.path.exists(home / name) else name for name in names}  # noqa: PTH110
    digests = {name: _digest(NamedFile("task", "data", str(located[name]))) for name in located}
    return {TASK_FILE + name: digest for name, digest in digests.items() if digest}


def is_on_this_machine(model: str) -> bool:
    return _model_digest(model) is not None


def _digest(file: NamedFile) -> str | None:
    path = Path(file.name)
    if file.kind == "model":
        return _model_digest(file.name)
    if os.path.isfile(path):  # noqa: PTH113 (Path raises on a name that is too long)
        return files_digest(path, [path])
    if not os.path.isdir(path):  # noqa: PTH112
        return _dataset_commit(file.name) if file.kind == "data" else None
    if file.kind == "graft":
        return files_digest(path, [path / GRAFT])
    # A run may have been written among a dataset's files.
    return files_digest(path, visible_files(path, skipping=[RESULT]))


def _model_digest(name: str) -> str | None:
    is_folder = os.path.isdir(name)  # noqa: PTH112
    return model_folder_digest(Path(name)) if is_folder else _cached_commit(name)


def _unpinned_base(name: str) -> str | None:
    with suppress(OSError, ValueError, LookupError, AttributeError):  # no adapter, or a broken one
        settings = json.loads(Path(name, ADAPTER_CONFIG).read_bytes())
        return None if settings.get("revision") else settings["base_model_name_or_path"]
    return None


def _cached_commit(name: str) -> str | None:
    """The commit that a hub name stood for when it was last fetched."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    for config in ("config.json", ADAPTER_CONFIG):
        with suppress(OSError, ValueError):  # not a hub name
            cached = try_to_load_from_cache(repository, config, revision=revision or None)
            if isinstance(cached, str):
                return Path(cached).parent.name
    return None


def _dataset_commit(name: str) -> str | None:
    """As `_cached_commit`, for a dataset on the hub."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, InputError):  # not a hub name
        cached = try_to_load_from_cache(parse_name(name)[0], "README.md", repo_type="dataset")
        return Path(cached).parent.name if isinstance(cached, str) else None
    return None


@cache
def _source_digest() -> str:
    """An edited checkout keeps its version number, so the source counts too."""
    package = Path(__file__).parents[1]
    return files_digest(package, package.rglob("*.py"))
