"""Exits with 1 unless each client answered as PyTorch did. Usage: judge.py PYTORCH.json CLIENT.json..."""

import json
import sys
from itertools import zip_longest
from pathlib import Path
from typing import Any

# What a client cannot run.
_BEYOND = {"optimum": {"hybrid", "picture"}, "genai": {"classification", "translation", "speech", "picture"}}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _content(rows: list[Any], special_ids: list[int]) -> list[list[Any]]:
    """Clients differ in the start, end and padding tokens that they leave around a result."""
    return [[row] if isinstance(row, str) else [token for token in row if token not in special_ids] for row in rows]


def _agrees(label: str, answer: dict[str, Any], original: dict[str, Any]) -> bool:
    actual, desired = (_content(each["rows"], original["special_ids"]) for each in (answer, original))
    if actual == desired and all(desired):
        unit = "labels" if isinstance(original["rows"][0], str) else "tokens"
        print(f"same    {label}: {sum(map(len, desired))} {unit} in {len(desired)} rows")
        return True
    print(f"DIFFERS {label}")
    for ours, theirs in zip_longest(actual, desired):
        print(f"    client  {ours}\n    PyTorch {theirs}")
    return False


def main(reference: Path, *clients: Path) -> int:
    originals, results = _read(reference), []
    for client in clients:
        answers = _read(client)
        results += [_agrees(label, answer, originals[answer["task"]]) for label, answer in answers.items()]
        asked = originals.keys() - _BEYOND.get(client.stem, set())
        for task in asked - {answer["task"] for answer in answers.values()}:
            print(f"MISSING {client.stem}: {task}")
            results.append(False)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
