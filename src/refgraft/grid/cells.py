"""Expand a grid file into cells, each keyed by its settings and by those of the cells it needs."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from itertools import islice, product
from pathlib import Path
from typing import Any, get_origin

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from refgraft._util.files import file_sha256
from refgraft._util.masking import masked
from refgraft.data.readers.files import read_toml
from refgraft.data.readers.limits import check_limit
from refgraft.errors import InputError, first_fault
from refgraft.options.flags import split_function, split_task
from refgraft.options.recipe import OVER_A_LOCK
from refgraft.runs.cells import is_up_to_date
from refgraft.runs.request import Request, grouped
from refgraft.workflows.table import WORKFLOWS

MOST_CELLS = 20_000
# As in @lock, @lock/reference and @lock[seed=1].
_REFERENCE = re.compile(r"@([\w-]+)(?:\[(.*)\])?(/.+)?")
_FLAGS_NAMING_FILES = frozenset(
    declared.name
    for workflow in WORKFLOWS.values()
    for group in workflow.flags
    for declared in fields(group)
    if declared.metadata.get("names")
) | {"model"}


class GridStep(BaseModel):
    """A table of the file. Its other keys are settings."""

    model_config = ConfigDict(extra="allow")

    run: str
    vary: dict[str, list[Any]] = {}
    paper: dict[str, str | float] = {}
    cpus: float = Field(1, gt=0)
    gpus: float = Field(0, ge=0)


@dataclass(frozen=True, eq=False)
class Cell:
    step_name: str
    step: GridStep
    varied: dict[str, Any]  # its own varied settings, and those of the cells it needs
    needs: tuple["Cell", ...]
    request: Request
    folder: Path
    stage: int  # it needs only cells of earlier stages

    @property
    def name(self) -> str:
        return " ".join([self.step_name, *(f"{k}={shown(v)}" for k, v in self.varied.items())])

    @property
    def is_finished(self) -> bool:
        return is_up_to_date(self.folder / WORKFLOWS[self.step.run].marker, self.request)


def shown(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(shown, value))
    return str(value).lower() if isinstance(value, bool) else masked([str(value)])[0]


def read_grid(path: Path, out: Path) -> list[Cell]:
    """The cells, in an order in which they can run. Nothing is loaded or downloaded."""
    try:
        return expand(read_toml(path), path.absolute().parent, out)
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error


def expand(tables: Mapping[str, Any], home: Path, out: Path) -> list[Cell]:
    """`home` is where relative paths start."""
    for name, table in tables.items():
        if not isinstance(table, dict) or not re.fullmatch(r"[\w-]{1,80}", name):
            raise InputError(f"`{name}` must be a table with a plain name, as in [lock].")
    defaults = _spelled(tables.get("defaults", {}))
    for reference in _references(defaults):
        raise InputError(f"[defaults]: {reference[0]} names a table, which only another table can.")
    shared = {key: defaults.pop(key) for key in ("cpus", "gpus") if key in defaults}
    steps = {
        name: _step(name, shared | table) for name, table in tables.items() if name != "defaults"
    }
    if not steps:
        raise InputError("there is no table to run.")
    expander = _Expander(home, out.absolute(), defaults)
    for name in _in_order(steps):
        try:
            expander.add(name, steps[name])
        except InputError as error:
            raise InputError(f"[{name}]: {error}") from error
    for unused in defaults.keys() - expander.taken:
        raise InputError(f"[defaults]: no table has a setting `{unused}`.")
    return sorted((c for name in steps for c in expander.cells[name]), key=lambda cell: cell.stage)


def _spelled(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be written as the flags are, with hyphens."""
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def _step(name: str, table: Mapping[str, Any]) -> GridStep:
    try:
        step = GridStep.model_validate(_spelled(table))
    except ValidationError as error:
        raise InputError(f"[{name}]: cannot use {first_fault(error)}.") from error
    step.vary = _spelled(step.vary)
    for key, values in step.vary.items():
        if (
            key in (step.model_extra or {})
            or not values
            or len(set(map(shown, values))) < len(values)
        ):
            raise InputError(
                f"[{name}]: `vary.{key}` must list distinct values, and not also be set."
            )
        if any(_references({key: value}) for value in values):
            raise InputError(
                f"[{name}]: `vary.{key}` cannot name another table; add a table instead."
            )
    return step


def _references(settings: Mapping[str, Any]) -> list[re.Match[str]]:
    values = (settings[key] for key in settings if key in _FLAGS_NAMING_FILES)
    texts = (text for value in values for text in (value if isinstance(value, list) else [value]))
    return [reference for text in texts if (reference := _REFERENCE.fullmatch(str(text)))]


def _in_order(steps: Mapping[str, GridStep]) -> list[str]:
    needs = {
        n: [reference[1] for reference in _references(s.model_extra or {})]
        for n, s in steps.items()
    }
    for name, needed in needs.items():
        for missing in set(needed) - steps.keys():
            raise InputError(f"[{name}]: there is no table [{missing}].")
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise InputError(
            f"these tables need each other: {', '.join(error.args[1][1:])}."
        ) from error


class _Expander:
    def __init__(self, home: Path, out: Path, defaults: Mapping[str, Any]) -> None:
        self.home, self.out, self.defaults = home, out, defaults
        self.cells: dict[str, list[Cell]] = {}
        self.taken: set[str] = set()
        self._digests: dict[str, str] = {}

    def add(self, name: str, step: GridStep) -> None:
        room = MOST_CELLS - sum(map(len, self.cells.values()))
        combinations = list(islice(self._combinations(step), room + 1))
        check_limit("the grid", len(combinations) + MOST_CELLS - room, MOST_CELLS, "cells")
        if not combinations:
            raise InputError("no cell matches: the tables that it names share no varied values.")
        self.cells[name] = [self._cell(name, step, *combination) for combination in combinations]

    def _combinations(self, step: GridStep) -> Iterator[tuple[dict[str, Any], dict[str, Cell]]]:
        """One for each cell of the tables named, matched on the settings that they all vary."""
        joined: list[tuple[dict[str, Any], dict[str, Cell]]] = [({}, {})]
        for reference in {
            match[0]: match for match in _references(step.model_extra or {})
        }.values():
            matches = (
                (varied | free, needs | {reference[0]: cell})
                for varied, needs in joined
                for cell, free in self._selected(reference)
                if _agree(varied, free)
            )
            joined = list(islice(matches, MOST_CELLS + 1))
        for varied, needs in joined:
            inherited = {f"of_{k}" if k in step.vary else k: value for k, value in varied.items()}
            for values in product(*step.vary.values()):
                yield inherited | dict(zip(step.vary, values, strict=True)), needs

    def _selected(self, reference: re.Match[str]) -> Iterator[tuple[Cell, dict[str, Any]]]:
        parts = (part.partition("=") for part in (reference[2] or "").split(",") if part.strip())
        wanted = _spelled({key.strip(): value.strip() for key, _, value in parts})
        for cell in self.cells[reference[1]]:
            if all(shown(cell.varied.get(key)) == value for key, value in wanted.items()):
                yield cell, {key: value for key, value in cell.varied.items() if key not in wanted}

    def _cell(
        self, name: str, step: GridStep, varied: dict[str, Any], needs: dict[str, Cell]
    ) -> Cell:
        settings = {key: varied[key] for key in step.vary} | (step.model_extra or {})
        defaults = {**self.defaults}
        if step.run != "compare":  # most methods suit only a comparison, so a check names its own
            defaults.pop("methods", None)
        # A cell inherits the seed of the cells that it needs. One trained over a lock reads its
        # seed from that lock.
        if "seed" in varied and settings.get("kind") not in OVER_A_LOCK:
            settings.setdefault("seed", varied["seed"])
        request, taken = _request_of(
            step.run, self._located(settings, needs), self._located(defaults, {})
        )
        self.taken |= taken
        # Released grids are found by these folder names, so the recipe for them must not change.
        identity = self._identity({key: (defaults | settings)[key] for key in taken}, needs)
        key = hashlib.sha256(json.dumps([step.run, identity], sort_keys=True).encode()).hexdigest()
        stage = max((cell.stage + 1 for cell in needs.values()), default=0)
        folder = self.out / "cells" / f"{name}-{key[:12]}"
        return Cell(
            name, step, varied, tuple(dict.fromkeys(needs.values())), request, folder, stage
        )

    def _located(self, settings: Mapping[str, Any], needs: Mapping[str, Cell]) -> dict[str, Any]:
        def locate(text: str) -> str:
            if reference := _REFERENCE.fullmatch(text):
                return f"{needs[text].folder}{reference[3] or ''}" if text in needs else text
            return self._under_home(text)

        return _mapped(settings, locate)

    def _under_home(self, text: str) -> str:
        return str(self.home / text) if os.path.exists(self.home / text) else text  # noqa: PTH110

    def _identity(self, settings: Mapping[str, Any], needs: Mapping[str, Cell]) -> dict[str, Any]:
        """The settings to hash. They survive moving the folder, but not changing an input."""

        def identify(text: str) -> str:
            if text in needs:
                return f"{text} {needs[text].folder.name}"
            if text not in self._digests:
                self._digests[text] = _digest(Path(self._under_home(text)))
            return f"{text} {self._digests[text]}"

        return _mapped(settings, identify)


def _digest(path: Path) -> str:
    """Of a file, or of the graft or adapter in a folder. `Cell.is_finished` checks the rest."""
    for file in (path, path / "graft.safetensors", path / "adapter_model.safetensors"):
        if os.path.isfile(file):  # noqa: PTH113 (Path raises on a name that is too long)
            return file_sha256(file)
    return ""


def _mapped(settings: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        if not isinstance(value, str):
            return value
        file, task = split_task(value)
        return change(file) + task

    def changed_file(value: Any) -> Any:
        file, function = split_function(str(value))
        return f"{change(file)}:{function}" if file else value

    changes = dict.fromkeys(_FLAGS_NAMING_FILES, changed) | {"mark": changed_file}
    return {
        key: changes[key](value) if key in changes else value for key, value in settings.items()
    }


def _agree(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _request_of(
    run: str, settings: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[Request, set[str]]:
    """The request, and the names that it took. Defaults that it has no use for are ignored."""
    if run not in WORKFLOWS:
        raise InputError(f"`run` must be one of {', '.join(WORKFLOWS)}, not {run!r}.")
    groups, given = WORKFLOWS[run].flags, {**defaults, **settings}
    declared = [flag for group in groups for flag in fields(group)]
    types = {"model": str} | {flag.name: flag.type for flag in declared}
    for name in ("model", *(flag.name for flag in declared if flag.default is MISSING)):
        if name not in given:
            raise InputError(f"`{name}` is missing.")
    for unknown in settings.keys() - types.keys():
        advice = "".join(f" Did you mean `{n}`?" for n in get_close_matches(unknown, types, n=1))
        raise InputError(f"{run} has no setting `{unknown}`.{advice}")
    values = {name: _checked(name, types[name], given[name]) for name in types if name in given}
    taken = set(values)
    return Request(run, values.pop("model"), grouped(groups, values)), taken


def _checked(flag: str, annotation: Any, value: Any) -> Any:
    is_one_layer = flag in ("layers", "band") and isinstance(value, int)
    if is_one_layer or (get_origin(annotation) is tuple and not isinstance(value, list)):
        value = [value]
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(f"cannot use `{flag}` ({error.errors()[0]['msg']}).") from error
