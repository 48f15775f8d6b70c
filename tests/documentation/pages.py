"""The README and the docs, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_in(page, language=None):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [text for kind, text in blocks if language in (None, kind)]


def commands_in(page):
    lines = re.findall(r"(?m)^(?:\$ |- run: )?onnxproof (.+)$", "".join(blocks_in(page)))
    return [shlex.split(line, comments=True) for line in lines]
