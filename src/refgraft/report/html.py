"""`report.html`: one file that opens offline."""

import jinja2

from refgraft.report.tables import accuracy_table, circuits_sentence
from refgraft.results.audit import AuditResult

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("refgraft.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def audit_page(result: AuditResult) -> str:
    return _TEMPLATES.get_template("page.html").render(
        title=f"Audit: {result.verdict.replace('_', ' ')}",
        summary=result.summary,
        table=accuracy_table(result),
        notes=[circuits_sentence(result)],
        provenance=result.provenance,
    )
