"""Open a file, compressed or not, and read its rows in the format that its extension names."""

import io
import json
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from refgraft.data.readers import limits
from refgraft.data.readers.rows import SURROGATE, Row
from refgraft.data.readers.tables import HeaderFinder, read_table
from refgraft.data.readers.workbooks import read_workbook
from refgraft.errors import InputError, first_line

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
SUFFIXES = JSON_SUFFIXES + TABLE_SUFFIXES + WORKBOOK_SUFFIXES + ARROW_SUFFIXES
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
BATCH_ROWS = 2048

# A choice such as 2.50 stays as written; NaN is how data frames write an empty cell.
JSON = json.JSONDecoder(
    parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
)


def read_rows(path: Path, find_header: HeaderFinder, *, trim: bool) -> Iterator[Row]:
    """Yields at least one row. Lines and Arrow batches are read only as they are needed."""
    check_file(path)
    suffix = format_of(path)
    if suffix in JSON_SUFFIXES:
        rows = _read_json(path)
    elif suffix in TABLE_SUFFIXES:
        rows = read_table(path, text_lines(path), find_header, trim=trim)
    elif suffix in WORKBOOK_SUFFIXES:
        with open_bytes(path) as file:
            rows = read_workbook(path, file, find_header)
    elif suffix in ARROW_SUFFIXES:
        rows = numbered_rows(path, _read_arrow(path))
    else:
        raise InputError(f"{path}: unknown file type; save it as one of {', '.join(SUFFIXES)}.")
    count = 0
    for count, row in enumerate(rows, 1):
        limits.check_limit(path, count, limits.MAX_ROWS, "rows")
        yield row
    if not count:
        raise InputError(f"{path}: the file has no rows.")


def read_text(path: Path) -> str:
    return "".join(text_lines(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except RecursionError as error:
        raise InputError(f"{path}: not valid TOML (it is nested too deeply).") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML ({first_line(error)}).") from error


def numbered_rows(source: object, records: Iterable[object]) -> Iterator[Row]:
    place = f"{source}, row"
    return (Row.of(f"{place} {number}", record) for number, record in enumerate(records, 1))


def _read_json(path: Path) -> Iterator[Row]:
    """JSON Lines, an array of rows, or an object that holds one such array."""
    lines = text_lines(path)
    head: list[str] = []
    filled: list[str] = []
    while len(filled) < 2 and (line := next(lines, "")):
        head.append(line)
        filled += filter(None, [line.strip()])
    if not filled:
        return
    one_document = filled[0].startswith("[") or filled[0] == "{"
    if format_of(path) == ".json":
        one_document |= len(filled) == 1 or not filled[0].endswith("}")
    if one_document:
        document = _decode(path, "".join(chain(head, lines)), line=1)
        yield from numbered_rows(path, _records_in(document))
        return
    place = f"{path}, line"
    for number, line in enumerate(chain(head, lines), 1):
        if not line.isspace():
            yield Row.of(f"{place} {number}", _decode(path, line.rstrip("\n"), number))


def _records_in(document: Any) -> list[Any]:
    if isinstance(document, dict):
        for name in ("data", "questions", "rows", "items", "examples", "samples", "pairs"):
            if isinstance(document.get(name), list):
                return list(document[name])
    return document if isinstance(document, list) else [document]


def _decode(path: Path, text: str, line: int) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON "
            f"({error.msg}: column {error.colno})."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: unreadable JSON ({first_line(error)}).") from error


def _read_arrow(path: Path) -> Iterator[object]:
    import pyarrow
    from pyarrow import ipc, parquet

    with open_bytes(path) as file:
        try:
            if format_of(path) == ".parquet":
                reader = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
                limits.check_limit(path, reader.metadata.num_rows, limits.MAX_ROWS, "rows")
                batches = reader.iter_batches(BATCH_ROWS, use_threads=False)
            else:  # `datasets` writes Arrow's stream format, and pandas its file format
                is_file_format = file.read(6) == b"ARROW1"
                file.seek(0)
                reader = ipc.open_file(file) if is_file_format else ipc.open_stream(file)
                batches = reader
                if is_file_format:
                    batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                for start in range(0, len(batch), BATCH_ROWS):
                    yield from batch.slice(start, BATCH_ROWS).to_pylist()
        except pyarrow.ArrowException as error:
            raise _unreadable(path, error) from error


def format_of(path: Path) -> str:
    """The extension that names the format: `.csv` for both `quiz.CSV` and `quiz.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def check_file(path: Path) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.") from error
    except OSError as error:
        raise _unreadable(path, error) from error
    if path.is_dir():
        raise InputError(f"{path}: this is a folder, not a file.")
    limits.check_limit(path, size, limits.MAX_FILE_BYTES, "bytes in a file")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A compressed file is unpacked first, so that its size is known and readers can seek."""
    check_file(path)
    try:
        with _unpacked(path) if path.suffix.lower() in _COMPRESSED else path.open("rb") as file:
            yield file
    except OSError as error:
        raise _unreadable(path, error) from error


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    # Not `fsspec.open`, which could take the path for a URL or a pattern.
    from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

    with TemporaryFile() as copy:
        try:
            with LocalFileSystem().open(str(path.absolute()), compression="infer") as stream:
                while copy.tell() <= limits.MAX_FILE_BYTES and (chunk := stream.read(2**20)):
                    copy.write(chunk)
        except Exception as error:  # each format has errors of its own
            raise _unreadable(path, error) from error
        limits.check_uncompressed_size(path, copy.tell())
        copy.seek(0)
        yield copy


def _unreadable(path: Path, error: Exception) -> InputError:
    reason = getattr(error, "strerror", None) or first_line(error)
    return InputError(f"{path}: cannot be read ({reason}).")


def text_lines(path: Path) -> Iterator[str]:
    with (
        open_bytes(path) as file,
        io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text,
    ):
        for number, line in enumerate(text, 1):
            if not line.isascii() and SURROGATE.search(line):  # where a byte did not decode
                raise InputError(
                    f"{path}, line {number}: not UTF-8 text; "
                    "save it as UTF-8 (in Excel, 'CSV UTF-8')."
                )
            yield line
