"""python -m benchmarks.operators [ROW ... | --write]"""

import argparse
import sys

from benchmarks.operators.results import publish, summary, target_is_met
from benchmarks.operators.trial import ROWS, try_apart, warm_up


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("rows", nargs="*", default=[], metavar="ROW", help="only the rows whose names begin so")
    choice.add_argument("--write", action="store_true", help="put the result into docs/")
    options = parser.parse_args()
    if unknown := [start for start in options.rows if not any(name.startswith(start) for name in ROWS)]:
        parser.error(f"no row begins with: {', '.join(unknown)}")
    warm_up()
    results = {}
    for name in (name for name in ROWS if name.startswith(tuple(options.rows) or "")):
        results[name] = result = try_apart(name)
        print(f"{name:40} {result.outcome:12} {result.cpu_seconds:4.1f} s  {result.detail}", flush=True)
    print(summary(results))
    if options.write:
        publish(results)
    return 0 if target_is_met(results) else 1


if __name__ == "__main__":
    sys.exit(main())
