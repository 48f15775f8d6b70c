"""Run: python -m benchmarks.faults.real. Exits with 1 unless every fault fails and every sound twin passes."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from . import scores
from .planted import select
from .run import run

PROGRAM = "python -m benchmarks.faults.real"
CACHE = os.environ.get("FAULT_CACHE", Path(__file__).parents[3] / "build" / "real-size")


def main() -> int:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="names of faults, exports or originals")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where exports are kept; or set FAULT_CACHE")
    parser.add_argument("--witnesses", action="store_true", help="build and confirm the pairs, and verify nothing")
    parser.add_argument("--write", action="store_true", help="put the results into docs/benchmarks.md")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    if options.write and (options.only or options.witnesses):
        parser.error("--write publishes the whole benchmark's score. Leave out --only and --witnesses.")
    if unknown := [pattern for pattern in options.only or () if not select([pattern])]:
        parser.error(f"No pair matches {' '.join(unknown)}.")
    cache = options.cache.absolute()
    cache.mkdir(parents=True, exist_ok=True)

    results = run(select(options.only or ["*"]), cache, options.workers, verify=not options.witnesses)

    if options.witnesses:
        return int(not all(result.errors for result in results))
    (cache / "results.json").write_text(json.dumps([asdict(result) for result in results], indent=1))
    print(f"\n{scores.summary(results)}")
    if options.write:
        scores.publish(results, f"{PROGRAM} --write")
    return int(not all(result.caught for result in results))


if __name__ == "__main__":
    sys.exit(main())
