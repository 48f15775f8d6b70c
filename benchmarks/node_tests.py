"""Runs ONNX's own node tests through `replay`, and through `verify` against themselves on their own inputs.

    make node-tests
    python benchmarks/node_tests.py --sample 150 --seed 1
    python benchmarks/node_tests.py 'test_lstm*' test_abs --isolated

The cases come from the installed onnx package. Those that ONNX Runtime does not load or run are left out. It exits
with 1 unless 9 in 10 of the rest pass each command, and none crashes onnxproof.

Starting interpreters would take nearly all the time, so each test gets one fork, which also does the work of
onnxproof's child processes. A test that kills or stalls its fork runs again with real ones, as all do with --isolated.
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import onnx
from onnx import numpy_helper

import onnxproof
from onnxproof.core.text import silent
from onnxproof.processes import hosts
from onnxproof.runtimes.providers import imported_onnxruntime
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.replay import replay_cases

LEAST_SHARE = 0.9
MOST_SECONDS = 60
COMMANDS = ("replay", "verify")
ENCODERS = {
    "tensor_type": numpy_helper.from_array,
    "sequence_type": numpy_helper.from_list,
    "map_type": numpy_helper.from_dict,
    "optional_type": numpy_helper.from_optional,
}


def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # some overflow on purpose
        return {case.name: case for case in collect_testcases(None)}


def write_test(case, folder):
    """In the layout of ONNX's test data."""
    graph = case.model.graph
    onnx.save(case.model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"atol": case.atol, "rtol": case.rtol}))
    for number, data_set in enumerate(case.data_sets):
        (place := folder / f"test_data_set_{number}").mkdir()
        for side, ports, values in zip(("input", "output"), (graph.input, graph.output), data_set, strict=True):
            for index, (port, value) in enumerate(zip(ports, values, strict=False)):
                if not isinstance(value, onnx.TensorProto):
                    value = ENCODERS[port.type.WhichOneof("value")](value, port.name)
                (place / f"{side}_{index}.pb").write_bytes(value.SerializeToString())


def runtime_runs(case):
    """Whether ONNX Runtime loads the graph, and computes its inputs if its Python binding can take them by itself."""
    onnxruntime = imported_onnxruntime()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        kinds = " ".join(port.type for port in (*session.get_inputs(), *session.get_outputs()))
        if not any(narrow in kinds for narrow in ("bfloat16", "float8", "float4", "int4", "int2")):
            for values, _ in case.data_sets:
                session.run(
                    None,
                    {port.name: as_fed(value) for port, value in zip(case.model.graph.input, values, strict=False)},
                )
    except Exception:
        return False
    return True


def as_fed(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value[...] if hasattr(value, "dtype") else value


def outcome(command, folder):
    """The verdict and its reason. `refused` is an error of onnxproof's own, and `crash` any other."""
    graph = folder / "model.onnx"
    inputs = {"inputs": folder} if any(folder.glob("*/input_0.pb")) else {}
    try:
        if command == "replay":
            report = replay_cases(folder, None, CheckOptions(), silent)
        else:
            report = onnxproof.verify(graph, graph, **inputs)
    except onnxproof.OnnxproofError as error:
        # An unforeseen exception in a child reaches the parent with its traceback in a note.
        is_unforeseen = error.__suppress_context__ and error.__cause__ is None and hasattr(error, "__notes__")
        return "crash" if is_unforeseen else "refused", str(error)
    except Exception:
        return "crash", " ".join(traceback.format_exc(limit=-2).split())
    return report.verdict, report.reason


def hold_children_here():
    def here(cls, factory, *arguments, effort=None):
        return hosts.ThisProcess(factory(*arguments))

    hosts.Child.__new__ = here


def run_test(case, isolated, pipe):
    with tempfile.TemporaryDirectory() as name:
        if not runtime_runs(case):
            return pipe.send(None)
        if not isolated:
            hold_children_here()
            signal.alarm(MOST_SECONDS)  # no watchdog runs here
        write_test(case, Path(name))
        return pipe.send([outcome(command, Path(name)) for command in COMMANDS])


def run_all(cases, isolated, jobs):
    """Each case with its outcomes, or None if ONNX Runtime cannot run it."""
    context = multiprocessing.get_context("fork")
    waiting, running = [(case, isolated) for case in reversed(cases)], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            (case, apart), (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=run_test, args=(case, apart, theirs))
            process.start()
            theirs.close()
            running[ours] = case, apart, process
        for pipe in wait(running):
            case, apart, process = running.pop(pipe)
            try:
                yield case, pipe.recv()
            except EOFError:
                if apart:
                    yield case, [("crash", "the process died")] * len(COMMANDS)
                else:
                    waiting.append((case, True))
            process.join()
            pipe.close()


def warm_up(case):
    """Runs one test in this process, so that every fork finds the imports done and the records built."""
    with tempfile.TemporaryDirectory() as name:
        write_test(case, Path(name))
        for command in COMMANDS:
            outcome(command, Path(name))
    import_module("onnxproof.sources.onnx.original")

    imported_onnxruntime()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="names of tests, with * and ?")
    parser.add_argument("--sample", type=int, help="run only this many, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--isolated", action="store_true", help="with onnxproof's own child processes")
    arguments = parser.parse_args()
    tests = node_tests()
    names = sorted({name for pattern in arguments.names for name in fnmatch.filter(tests, pattern)})
    if arguments.sample:
        names = sorted(random.Random(arguments.seed).sample(names, min(arguments.sample, len(names))))
    warm_up(tests["test_abs"])
    counts = {command: Counter() for command in COMMANDS}
    for case, outcomes in run_all([tests[name] for name in names], arguments.isolated, arguments.jobs):
        for command, (verdict, reason) in zip(COMMANDS, outcomes or (), strict=False):
            counts[command][verdict] += 1
            if verdict != "pass":
                print(f"{case.name}: {command}: {verdict}: {reason}", flush=True)
    ran = counts["replay"].total()
    print(
        f"onnx {onnx.__version__}: ONNX Runtime {imported_onnxruntime().__version__} runs {ran} of {len(names)} tests."
    )
    for command, verdicts in counts.items():
        others = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(f"{command}: {verdicts['pass'] / max(ran, 1):.1%} pass ({others})")
    return int(not ran or any(each["crash"] or each["pass"] < LEAST_SHARE * ran for each in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
