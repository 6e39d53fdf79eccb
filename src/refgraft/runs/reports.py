"""Build a report again from run folders, with no model."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from pydantic import ValidationError

from refgraft._util.files import remove_scratch, short_names, write_atomically
from refgraft.errors import InputError, first_fault
from refgraft.report.content.kinds import document_of, side_by_side
from refgraft.report.document import Document
from refgraft.report.export import files_of
from refgraft.report.html import render
from refgraft.report.questions import questions_of
from refgraft.results.check import CheckResult
from refgraft.results.detection import Detection
from refgraft.results.kinds import RESULT, read_result
from refgraft.results.records import Outcome
from refgraft.results.samples import Sample
from refgraft.runs.manifest import PAGE, SAMPLES
from refgraft.runs.output import redacted
from refgraft.runs.store import check_destination, locked

log = logging.getLogger(__name__)

_PAGE_MARK = b'<div class="refgraft '
_TABLE = (".md", rb"\A\| .* \|\n(\| ---:? )+\|\n(\| .* \|\n)+\Z")
_CHART = (".svg", rb"'DejaVu Sans', 'Verdana', 'Arial'")
_EXPORT_MARKS = {".csv": _TABLE, ".md": _TABLE, ".svg": _CHART, ".png": _CHART}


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
        check_destination(folder)
    if redact:
        results = [r.redacted() if isinstance(r, CheckResult) else r for r in results]
    if len(runs) == 1:
        samples = _samples(results[0], folders[0])
        document = document_of(results[0])
        questions = questions_of(results[0], redacted(samples) if redact else samples)
    else:
        document, questions = side_by_side(dict(zip(_names(folders), results, strict=True))), None
    document = document.redacted() if redact else document
    exported = (
        {export / name: data for name, data in files_of(document, questions)} if export else {}
    )
    _check_export(exported)
    with locked(page.parent) if (page.parent / RESULT).exists() else nullcontext():
        for path, content in {page: render(document, questions), **exported}.items():
            write_atomically(path, content)
            remove_scratch(path)
    return document, page


def _check_export(files: Mapping[Path, bytes | str]) -> None:
    for path, content in files.items():
        data = content.encode() if isinstance(content, str) else content
        if path.exists() and not (
            path.is_file() and (path.read_bytes() == data or _is_export(path))
        ):
            raise InputError(f"{path} is not from an earlier export; choose another --export.")


def _is_export(path: Path) -> bool:
    """A CSV or PNG file has no mark of ours, so look at the Markdown or SVG saved with it."""
    suffix, pattern = _EXPORT_MARKS[path.suffix]
    twin = path.with_suffix(suffix)
    return twin.is_file() and re.search(pattern, twin.read_bytes()) is not None


def _page_for(folders: Sequence[Path], out: Path | None) -> Path:
    if out is None and len(folders) > 1:
        raise InputError("Give --out, the page or folder to set these runs side by side in.")
    page = out if out and out.suffix.lower() in (".html", ".htm") else (out or folders[0]) / PAGE
    if page.is_dir():
        raise InputError(f"Cannot write the page to {page}, which is a folder.")
    is_its_own = [folder.resolve() for folder in folders] == [page.parent.resolve()]
    if page.name == PAGE and (page.parent / RESULT).exists() and not is_its_own:
        raise InputError(f"{page} is the report of the run beside it; choose another --out.")
    if (
        page.exists()
        and not (is_its_own and page.name == PAGE)
        and _PAGE_MARK not in page.read_bytes()
    ):
        raise InputError(f"{page} is not a refgraft report; choose another --out.")
    return page


def _names(folders: Sequence[Path]) -> list[str]:
    paths = [str(folder.resolve()) for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError(f"{max(paths, key=paths.count)} is given twice.")
    return list(short_names(paths).values())


def _samples(result: Outcome, folder: Path) -> list[Sample]:
    if not (expected := result.fewest_samples):
        return []
    if not (path := folder / SAMPLES).is_file():
        log.warning("%s has no %s, so the page lists no questions.", folder, SAMPLES)
        return []
    rows: list[Sample | Detection] = []
    kind = Detection if result.kind == "detection" else Sample
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                rows += [kind.model_validate_json(line)] if line.strip() else []
            except ValidationError as error:
                reason = first_fault(error)
                raise InputError(f"Line {number} of {path} cannot be read ({reason}).") from error
    if len(rows) < expected:
        raise InputError(
            f"{path} is cut short: it has {len(rows):,} of the run's {expected:,} rows. Restore "
            "it, or remove it to build a page without the questions."
        )
    return [row for row in rows if isinstance(row, Sample)]
