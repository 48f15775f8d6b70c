"""Pages that need no network and no scripts. Each extends `base.html`, which holds the frame and the style."""

from collections import Counter
from functools import cache
from typing import TYPE_CHECKING

from onnxproof.core.report import Report
from onnxproof.core.text import printable
from onnxproof.views import charts, facts, tables

if TYPE_CHECKING:
    from jinja2 import Environment

_WORST_FIRST = ("fail", "inconclusive", "unverified", "pass")


def html_text(report: Report) -> str:
    numbered = sorted(enumerate(report.checks, 1), key=lambda pair: _WORST_FIRST.index(pair[1].verdict))
    return render_page("report.html", report=report, numbered_checks=numbered)


def render_page(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # most runs write no page

    environment = Environment(
        loader=PackageLoader("onnxproof.views"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=tables.number, counted=Counter)
    environment.globals.update(charts=charts, facts=facts, tables=tables)
    return environment


def _visible(value: object) -> object:
    """A value made printable, before it is escaped. What a macro returns has been through this already."""
    return value if hasattr(value, "__html__") else printable(str(value))
