"""The README and the docs, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_in(page, language=None):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [text for kind, text in blocks if language in (None, kind)]


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_in(page):
    """GitHub's anchor for each heading."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose_of(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def commands_in(page):
    lines = re.findall(r"(?m)^(?:\$ |- run: )?onnxproof (.+)$", "".join(blocks_in(page)))
    return [shlex.split(line, comments=True) for line in lines]
