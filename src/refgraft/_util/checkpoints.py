"""Where long work saves its finished stages, so that a killed run can resume."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from refgraft._util.files import private_folder

T = TypeVar("T")


class Checkpoints:
    """This class saves nothing. A run's store provides one that does."""

    def read(self, name: str) -> bytes | None:
        return None

    def write(self, name: str, content: Callable[[], bytes]) -> None:
        """`content` is only called if it will be saved."""

    def within(self, stage: str) -> "Checkpoints":
        """Checkpoints that depend on each other: if one is damaged, all of them are redone."""
        return self

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A folder for another program's files, which that program must check itself."""
        with private_folder() as folder:
            yield folder

    def clear(self) -> None:
        """Forget all that was saved here."""

    def load(self, name: str, kind: type[T]) -> T | None:
        saved = self.read(f"{name}.json")
        return None if saved is None else TypeAdapter(kind).validate_json(saved)

    def save(self, name: str, kind: type[T], value: T) -> None:
        self.write(f"{name}.json", lambda: TypeAdapter(kind).dump_json(value))

    def files_from(
        self, stage: str, work: Callable[["Checkpoints"], Mapping[str, bytes]]
    ) -> dict[str, bytes]:
        """The files of a run inside this one. Once saved, they replace its own checkpoints."""
        saved, unfinished = self.within(stage), self.within(f"{stage}-unfinished")
        contents = {
            name: saved.read(f"files/{name}") for name in saved.load("names", list[str]) or ()
        }
        if contents and None not in contents.values():
            return {name: content or b"" for name, content in contents.items()}
        files = dict(work(unfinished))
        for name in files:
            saved.write(f"files/{name}", partial(files.__getitem__, name))
        saved.save("names", list[str], list(files))
        unfinished.clear()
        return files
