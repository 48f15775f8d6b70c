"""Results into the docs: a summary between marker comments on the benchmarks page, and long tables as CSV files."""

import csv
import os
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
Rows = Iterable[Sequence[object]]


def write_between_markers(markers: tuple[str, str], text: str) -> None:
    begin, end = markers
    before, rest = PAGE.read_text("utf-8").split(begin)
    _, after = rest.split(end)
    PAGE.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}", "utf-8")


def write_csv(name: str, header: Sequence[str], rows: Rows) -> str:
    """Write a file of the docs' data folder, and return the page's link to it."""
    with (PAGE.parent / "data" / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    return f"[{name}](data/{name})"


def table(header: Sequence[str], rows: Rows) -> str:
    head, *body = (f"| {' | '.join(map(_cell, row))} |" for row in (header, *rows))
    return "\n".join([head, "|" + "---|" * len(header), *body])


def _cell(value: object) -> str:
    return " ".join(str(value).split()).replace("|", r"\|")


def machine() -> str:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "onnxruntime"))
    return f"{cores} cores of {names[0] if names else platform.machine()}; {libraries}"
