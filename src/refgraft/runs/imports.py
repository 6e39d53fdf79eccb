"""The user's own modules that a Python file imports, found without running it."""

import ast
import site
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_LIBRARIES = (sys.prefix, sys.base_prefix, site.getusersitepackages(), Path(__file__).parents[1])


def is_of_a_library(path: Path) -> bool:
    return any(path.is_relative_to(Path(root).resolve()) for root in _LIBRARIES)


def imported_files(file: Path) -> dict[str, Path]:
    """By module name, at any depth. Installed libraries are left out."""
    file = file.resolve()
    roots = [file.parent, *(Path(entry).resolve() for entry in ("", *sys.path))]
    searched = [str(root) for root in roots if root == file.parent or not is_of_a_library(root)]
    found: dict[str, Path] = {}
    waiting = [file]
    while waiting:
        importer = waiting.pop()
        for level, name in _imports_in(importer):
            folders = [str(importer.parents[:level][-1])] if level else searched
            for module, path in _files_of(name, folders):
                if path != file and path not in found.values():
                    found[f"{importer.stem}:{module}" if level else module] = path
                    waiting.append(path)
    return found


def _imports_in(file: Path) -> Iterator[tuple[int, str]]:
    """Each with how many dots it starts with."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError, OSError):  # running it will say what is wrong
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.level, ".".join(filter(None, [node.module, alias.name]))


def _files_of(name: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """A module's file, after those of the packages that hold it."""
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            if is_of_a_library(path := Path(spec.origin).resolve()):
                return
            yield ".".join(parts[:count]), path
        folders = [str(Path(folder, part)) for folder in folders]
