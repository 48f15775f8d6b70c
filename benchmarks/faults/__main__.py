"""Run: python -m benchmarks.faults. Exits with 1 unless every fault fails and every correct export passes."""

import argparse
import json
import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import scores
from .catalogue import select
from .peer import Optimum
from .run import run
from .subjects import Fault
from .workspace import Workspace

REPOSITORY = Path(__file__).parents[2]
WORKSPACE = REPOSITORY / "build" / "faults"
OPTIMUM_PYTHON = REPOSITORY / ".peers" / "optimum" / "bin" / "python"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    switch = {"action": argparse.BooleanOptionalAction, "default": True}
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="names of subjects or of models")
    parser.add_argument("--published", **switch, help="include the published checkpoints")
    parser.add_argument("--optimum", **switch, help="include Optimum's exports and its validation")
    parser.add_argument("--reuse", action="store_true", help="keep the exports of the last run")
    parser.add_argument("--write", action="store_true", help="put the results into docs/benchmarks.md")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    subjects = select(options.only, published=options.published, optimum=options.optimum)
    if not subjects:
        parser.error(f"No subject matches {' '.join(options.only)}.")
    if options.optimum and not OPTIMUM_PYTHON.exists():
        parser.error("Optimum's environment is missing. Run `make .peers/optimum/installed`, or pass --no-optimum.")
    if not options.reuse:
        shutil.rmtree(WORKSPACE, ignore_errors=True)
    WORKSPACE.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(WORKSPACE)
    optimum = Optimum(OPTIMUM_PYTHON, workspace) if options.optimum else None

    results = run(subjects, options.seeds, workspace, optimum, options.workers)

    (WORKSPACE / "results.json").write_text(json.dumps([_record(result) for result in results], indent=1))
    print(f"\n{scores.summary(results)}\n")
    for result in results:
        for trial in result.wrong_trials:
            print(f"{result.subject.name}, seed {trial.seed}: {trial.verdict}. {trial.reason}")
    promises_kept = True
    for what, outcomes in scores.diagnosis(results).items():
        if missed := [name for name, kept in outcomes.items() if not kept]:
            print(f"{what}: not for {', '.join(missed)}.")
            promises_kept &= what == scores.LOCATED and len(missed) <= 0.1 * len(outcomes)
    if options.write:
        command = f"{parser.prog} {shlex.join(sys.argv[1:])}"
        scores.publish(results, options.seeds, command)
    return int(any(result.wrong_trials for result in results) or not promises_kept)


def _record(result: scores.Result) -> dict[str, Any]:
    subject = result.subject
    record = {"name": subject.name, "trials": [asdict(trial) for trial in result.trials], "optimum": result.optimum}
    if isinstance(subject, Fault):
        record |= {"module": subject.module, "threshold": subject.threshold and asdict(subject.threshold)}
    return record


if __name__ == "__main__":
    sys.exit(main())
