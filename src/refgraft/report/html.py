"""`report.html`: one file that opens offline."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files

import jinja2

from refgraft.report.content.kinds import document_of
from refgraft.report.document import (
    Block,
    Captioned,
    Chart,
    Command,
    Document,
    Excerpt,
    Finding,
    Note,
    Number,
    Table,
)
from refgraft.report.questions import Questions, questions_of
from refgraft.results.records import Outcome
from refgraft.results.samples import Sample


def page_of(result: Outcome, samples: Sequence[Sample] = ()) -> str:
    return render(document_of(result), questions_of(result, samples))


def render(document: Document, questions: Questions | None = None) -> str:
    digest = b64encode(sha256(_SCRIPT.encode()).digest()).decode()
    return _PAGE.render(document=document, questions=questions, script=_SCRIPT, digest=digest)


def notebook_view(result: Outcome) -> str:
    """A fragment with no script, whose styles reach nothing outside it."""
    return _BODY.render(document=document_of(result), questions=None, folded=True)


def _image(chart: Chart) -> str:
    """As an image, a chart shares no ids or styles with the page or the notebook."""
    from refgraft.report.drawing import picture  # a run that writes no page needs no matplotlib

    return "data:image/svg+xml;base64," + b64encode(picture(chart, "svg")).decode()


def _grouped(blocks: Sequence[Block]) -> list[Block | list[Block]]:
    """Charts that follow each other share a row."""
    groups: list[Block | list[Block]] = []
    for block in blocks:
        if not isinstance(block, Captioned):
            groups.append(block.text if isinstance(block, Note) else block)
        elif groups and isinstance(groups[-1], list):
            groups[-1].append(block)
        else:
            groups.append([block])
    return groups


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("refgraft.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"image": _image, "grouped": _grouped}
_TEMPLATES.tests["table"] = lambda block: isinstance(block, Table)
_TEMPLATES.tests["finding"] = lambda block: isinstance(block, Finding)
_TEMPLATES.tests["command"] = lambda block: isinstance(block, Command)
_TEMPLATES.tests["excerpt"] = lambda block: isinstance(block, Excerpt)
_TEMPLATES.tests["figure"] = lambda cell: isinstance(cell, Number)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
_PAGE, _BODY = map(_TEMPLATES.get_template, ("report.html", "body.html"))
_SCRIPT = files("refgraft.report").joinpath("templates/questions.js").read_text(encoding="utf-8")
