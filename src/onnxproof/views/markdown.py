"""A report as Markdown, short enough for a CI summary or a model card."""

import re

from onnxproof.core.report import Finding, Report
from onnxproof.core.text import printable
from onnxproof.views import facts
from onnxproof.views.summary import output_rows
from onnxproof.views.variants import VARIANT_COLUMNS, agreement_lines, variant_rows

_MOST_FINDINGS = 10
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word means nothing
_LIST_MARKER_END = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")
# GitHub makes links and mentions of these even where they are escaped.
_LINKED = re.compile(r"//|www\.|@|#\d", re.IGNORECASE)


def markdown_text(report: Report) -> str:
    sections = {
        "Findings": _findings(report.findings),
        "Outputs": _outputs(report),
        "Variants": _table(
            {title: "--:" if is_number else "---" for title, is_number in VARIANT_COLUMNS.items()},
            [list(map(_prose, row)) for row in variant_rows(report)],
        ),
        "On the real samples": [f"- {_prose(line)}" for line in agreement_lines(report)],
        "Not tested": [f"- {_prose(f'{facts.shortened(each.what)}: {each.why}')}" for each in report.untested],
        "Notes": [f"- {_prose(note)}" for note in report.notes],
        "Files": _table(
            {"File": "---", "Bytes": "--:", "SHA-256": "---"},
            [[_cell(each.path), f"{each.bytes:,}", _cell(each.sha256)] for each in report.files],
        ),
        "Run": _run(report),
    }
    blocks = [
        f"## ONNX verification: {report.verdict.upper()}",
        f"Held against {_code(report.model.source)} ({_prose(facts.kind_of_model(report))}).",
        _prose(report.reason),
        *(f"### {title}\n\n" + "\n".join(lines) for title, lines in sections.items() if lines),
    ]
    return "\n\n".join(blocks) + "\n"


def _findings(findings: tuple[Finding, ...]) -> list[str]:
    lines = []
    for finding in findings[:_MOST_FINDINGS]:
        lines.append(f"- **{finding.kind}**: {_prose(finding.message)}")
        details = facts.diagnosis(finding) | facts.sighting(finding)
        lines += [f"  - {label}: {_prose(text)}" for label, text in details.items()]
    hidden = len(findings) - _MOST_FINDINGS
    return [*lines, f"- and {hidden} more"] if hidden > 0 else lines


def _outputs(report: Report) -> list[str]:
    return _table(
        {"Output": "---", "Worst error": "--:", "Limit": "--:", "Cases that agree": "--:", "Agreement": "---"},
        [[_cell(row.output), row.error, row.limit, row.cases, _prose(row.agreement)] for row in output_rows(report)],
    )


def _run(report: Report) -> list[str]:
    environment = ", ".join(f"{name} {value}" for name, value in facts.settings(report.environment).items())
    known = facts.subject(report) | {"Environment": environment}
    known.pop("Folder", None)  # a model card travels
    lines = [f"- {label}: {_prose(text)}" for label, text in known.items() if text]
    if report.command:
        fence = _backticks(report.command, least=3)
        lines += ["", f"{fence}sh", printable(report.command), fence]
    return lines


def _table(alignments: dict[str, str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (list(alignments), list(alignments.values()), *rows)] if rows else []


def _prose(text: str) -> str:
    words = printable(text).split()
    line = " ".join(_code(word) if _LINKED.search(word) else _MARKUP.sub(r"\\\g<0>", word) for word in words)
    return _LIST_MARKER_END.sub(r"\1\\", line)


def _code(text: str) -> str:
    fence, padding = _backticks(text, least=1), " " if "`" in text or not text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def _cell(text: str) -> str:
    """A table is cut at its pipes before code is recognised."""
    return _code(text).replace("|", r"\|")


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
