"""Build a report again from run folders, with no model."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from refgraft.errors import InputError, first_fault
from refgraft.files import short_names, write_atomically
from refgraft.report.content.kinds import document_of
from refgraft.report.content.side_by_side import side_by_side
from refgraft.report.document import Document
from refgraft.report.export import files_of
from refgraft.report.html import render
from refgraft.report.questions import Questions, graft_conditions, questions_of
from refgraft.results.folder import RESULT, check_destination
from refgraft.results.kinds import Result, read_result
from refgraft.results.samples import Sample

log = logging.getLogger(__name__)

PAGE, SAMPLES = "report.html", "samples.jsonl"


def rebuild(
    runs: Sequence[Path], out: Path | None = None, export: Path | None = None, redact: bool = False
) -> tuple[Document, Path]:
    """Returns what the page says, and where it is. Bad input is refused before any writing."""
    if not runs:
        raise InputError("Give a run folder, as in: refgraft report runs/quiz")
    results = [read_result(run) for run in runs]
    folders = [run.parent if run.is_file() else run for run in runs]
    page = _page_for(folders, out)
    for folder in filter(None, (page.parent, export)):
        check_destination(folder, overwrite=True)
    if len(runs) == 1:
        document, questions = document_of(results[0]), _questions(results[0], folders[0], redact)
    else:
        document, questions = side_by_side(dict(zip(_names(folders), results, strict=True))), None
    write_atomically(page, render(document, questions))
    if export:
        for name, content in files_of(document, questions):
            write_atomically(export / name, content)
    return document, page


def _page_for(folders: Sequence[Path], out: Path | None) -> Path:
    if out is None and len(folders) > 1:
        raise InputError("Give --out, the page or folder to set these runs side by side in.")
    page = out if out and out.suffix.lower() in (".html", ".htm") else (out or folders[0]) / PAGE
    if page.is_dir():
        raise InputError(f"Cannot write the page to {page}, which is a folder.")
    is_its_own = [folder.resolve() for folder in folders] == [page.parent.resolve()]
    if page.name == PAGE and (page.parent / RESULT).exists() and not is_its_own:
        raise InputError(f"{page} is the report of the run beside it; choose another --out.")
    return page


def _names(folders: Sequence[Path]) -> list[str]:
    paths = [str(folder.resolve()) for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError(f"{max(paths, key=paths.count)} is given twice.")
    return list(short_names(paths).values())


def _questions(result: Result, folder: Path, redact: bool) -> Questions | None:
    if not graft_conditions(result):
        return None
    if not (path := folder / SAMPLES).is_file():
        log.warning("%s has no %s, so the page lists no questions.", folder, SAMPLES)
        return None
    samples: list[Sample] = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                samples += [Sample.model_validate_json(line)] if line.strip() else []
            except ValidationError as error:
                reason = first_fault(error)
                raise InputError(f"Line {number} of {path} cannot be read ({reason}).") from error
    if redact:
        samples = [sample.redacted(number) for number, sample in enumerate(samples, 1)]
    return questions_of(result, samples)
