"""Renders the templates. A page extends `base.html`, which holds the frame and the style, and uses `parts.html`."""

from functools import cache
from typing import TYPE_CHECKING

from onnxproof.core.text import printable
from onnxproof.views.summary import number

if TYPE_CHECKING:
    from jinja2 import Environment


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
    environment.filters["number"] = number
    return environment


def _visible(value: object) -> object:
    """Applied to every value before it is escaped. What a macro returns has been through this already."""
    return value if hasattr(value, "__html__") else printable(str(value))
