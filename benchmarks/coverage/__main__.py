"""python -m benchmarks.coverage [TYPE ...] [--only plain|fused] [--keep passes|all] [--write]"""

import argparse
import sys
from datetime import UTC, datetime

from benchmarks.coverage.catalogue import ENTRIES, FUSED, Entry
from benchmarks.coverage.results import FOLDER, load_result
from benchmarks.coverage.table import summary, target_is_met, write_table


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage")
    parser.add_argument("types", nargs="*", metavar="TYPE", help="only these model types")
    parser.add_argument("--only", choices=("plain", "fused"), help="fused: only the decoders, with --fuse")
    parser.add_argument("--keep", choices=("passes", "all"), help="do not redo these results of earlier runs")
    parser.add_argument("--write", action="store_true", help="put the results into docs/benchmarks.md")
    options = parser.parse_args()
    by_type = {entry.model_type: entry for entry in ENTRIES}
    if unknown := set(options.types) - set(by_type):
        parser.error(f"not in the catalogue: {', '.join(sorted(unknown))}")
    plain = [by_type[name] for name in options.types or by_type]
    fused = [FUSED[entry] for entry in plain if entry in FUSED]
    chosen = {"plain": plain, "fused": fused}.get(options.only, plain + fused)
    if wanted := [entry for entry in chosen if not _is_kept(entry, options.keep)]:
        _run(wanted)
    print(summary())
    if options.write:
        write_table()
    return 0 if options.types or target_is_met() else 1


def _is_kept(entry: Entry, keep: str | None) -> bool:
    result = load_result(entry.name)
    return result is not None and (keep == "all" or (keep == "passes" and result.outcome == "pass"))


def _run(entries: list[Entry]) -> None:
    from benchmarks.coverage.trial import try_apart, warm_up

    FOLDER.mkdir(parents=True, exist_ok=True)
    run = datetime.now(UTC).isoformat(timespec="seconds")
    warm_up()
    for entry in entries:
        result = try_apart(entry, run)
        print(f"{entry.name:24} {result.outcome:12} {result.cpu_seconds:5.1f} s  {result.detail[:300]}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
