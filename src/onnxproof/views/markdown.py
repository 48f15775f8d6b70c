"""A report as Markdown, short enough for a CI summary or a model card."""

import re
from collections.abc import Sequence

from onnxproof.core.report import Check, Finding, Report
from onnxproof.core.text import printable
from onnxproof.views import facts
from onnxproof.views.browser import browser_lines
from onnxproof.views.compression import compression_lines
from onnxproof.views.facts import Row, agreement_lines, columns, output_rows, overview_rows

_MOST_FINDINGS = 10
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word means nothing
_LIST_MARKER_END = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")
# GitHub makes links and mentions of these even where they are escaped.
_LINKED = re.compile(r"//|www\.|@|#\d", re.IGNORECASE)


def markdown_text(report: Report) -> str:
    if len(report.checks) == 1:
        evidence = _sections(_evidence(report.checks[0], report.findings))
    else:
        others = facts.first_entries([each.message for each in report.findings[1:]], _MOST_FINDINGS)
        evidence = _sections({"Checks": _figures(overview_rows(report.checks))})
        evidence += [*map(_prose, facts.timing_lines(report.checks)), *_sections({"Other findings": _bullets(others)})]
        for check in report.checks:
            evidence += [f"### {_code(check.name)}: {check.verdict.upper()}", _prose(check.reason)]
            evidence += _sections(_evidence(check, check.findings), heading="####")
    sections = {
        "Not tested": _bullets([f"{facts.shortened(each.what)}: {each.why}" for each in report.untested]),
        "Notes": _bullets(report.notes),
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
        *evidence,
        *_sections(sections),
    ]
    return "\n\n".join(blocks) + "\n"


def _sections(sections: dict[str, list[str]], heading: str = "###") -> list[str]:
    return [f"{heading} {title}\n\n" + "\n".join(lines) for title, lines in sections.items() if lines]


def _evidence(check: Check, findings: tuple[Finding, ...]) -> dict[str, list[str]]:
    return {
        "Findings": _findings(findings),
        "Outputs": _figures(output_rows(check)),
        "On the real samples": _bullets(agreement_lines(check)),
        "Compression": _bullets(compression_lines(check)),
        "Weights": _bullets(facts.audit_lines(check)),
        "In the browser": _bullets(browser_lines(check)),
    }


def _bullets(entries: Sequence[str]) -> list[str]:
    return [f"- {_prose(entry)}" for entry in entries]


def _findings(findings: tuple[Finding, ...]) -> list[str]:
    lines = []
    for finding in findings[:_MOST_FINDINGS]:
        lines.append(f"- **{finding.kind}**: {_prose(finding.message)}")
        lines += [f"  - {label}: {_prose(text)}" for label, text in facts.details(finding).items()]
    hidden = len(findings) - _MOST_FINDINGS
    return [*lines, f"- and {hidden} more"] if hidden > 0 else lines


def _figures(rows: list[Row]) -> list[str]:
    alignments = {title: "--:" if is_numeric else "---" for title, is_numeric in columns(rows).items()}
    cells = [row.cells.values() for row in rows]
    return _table(alignments, [[_cell(name), *map(_inline, rest)] for name, *rest in cells])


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
    """Escaped text that may start a line."""
    return _LIST_MARKER_END.sub(r"\1\\", _inline(text))


def _inline(text: str) -> str:
    words = printable(text).split()
    return " ".join(_code(word) if _LINKED.search(word) else _MARKUP.sub(r"\\\g<0>", word) for word in words)


def _code(text: str) -> str:
    fence, padding = _backticks(text, least=1), " " if "`" in text or not text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def _cell(text: str) -> str:
    """Code in a table, which is cut at its pipes before code is recognised."""
    return _code(text).replace("|", r"\|")


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
