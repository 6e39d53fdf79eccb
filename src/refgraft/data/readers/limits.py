"""The largest inputs that are read."""

import zipfile
from typing import IO

from refgraft.errors import InputError

MAX_FILE_BYTES = 2 * 2**30
MAX_ROWS = 2_000_000
MAX_PROMPT_CHARACTERS = 1_000_000


def check_limit(where: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"{where}: over the limit of {limit:,} {unit}.")


def check_uncompressed_size(where: object, size: int) -> None:
    check_limit(where, size, MAX_FILE_BYTES, "bytes in a file, once uncompressed")


def check_archive_size(where: object, file: IO[bytes]) -> None:
    """For a zip archive, such as a workbook or an `.eval` log."""
    with zipfile.ZipFile(file) as archive:
        check_uncompressed_size(where, sum(part.file_size for part in archive.infolist()))
