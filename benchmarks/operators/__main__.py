"""python -m benchmarks.operators [ROW ...] [--keep-passes] [--write]"""

import argparse
import sys
from dataclasses import replace
from datetime import UTC, datetime

from benchmarks.operators.results import Result, load_results, publish, save_result, summary, target_is_met
from benchmarks.operators.trial import ROWS, try_apart, warm_up


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators")
    parser.add_argument("rows", nargs="*", metavar="ROW", help="only the rows whose names begin so")
    parser.add_argument("--keep-passes", action="store_true", help="do not redo the passes of earlier runs")
    parser.add_argument("--write", action="store_true", help="put the result into docs/")
    options = parser.parse_args()
    if unknown := [start for start in options.rows if not any(name.startswith(start) for name in ROWS)]:
        parser.error(f"no row begins with: {', '.join(unknown)}")
    kept = {name for name, result in load_results().items() if options.keep_passes and result.outcome == "pass"}
    _run([name for name in ROWS if name.startswith(tuple(options.rows) or "") and name not in kept])
    latest = load_results()
    results = {name: latest.get(name, Result("not run")) for name in ROWS}
    print(summary(results))
    if options.write:
        publish(results)
    return 0 if options.rows or target_is_met(results) else 1


def _run(names: list[str]) -> None:
    run = datetime.now(UTC).isoformat(timespec="seconds")
    warm_up()
    for name in names:
        save_result(name, result := replace(try_apart(name), run=run))
        print(f"{name:40} {result.outcome:12} {result.cpu_seconds:4.1f} s  {result.detail}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
