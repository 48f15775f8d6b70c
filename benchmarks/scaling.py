"""How the cost of `onnxproof verify` grows with the graph: chains of N and of 10 N nodes, each against itself.

Exits with 1 if the longer chain costs over 12 times the processor time or the peak memory of the shorter one.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

OPERATORS = ("Add", "Relu", "MatMul")
GROWTH, MOST_RATIO = 10, 12
WIDTH = 8


def chain(operator: str, length: int) -> onnx.ModelProto:
    """Each Add and MatMul has a weight of its own. The matrices are rotations, so that values stay finite."""
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for index in range(length):
        inputs = [f"v{index}"]
        if operator != "Relu":
            values = random.normal(size=(WIDTH, WIDTH))
            values = np.linalg.qr(values).Q if operator == "MatMul" else values[0] / 100
            weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{index}"))
            inputs.append(f"w{index}")
        nodes.append(helper.make_node(operator, inputs, [f"v{index + 1}"], f"n{index}"))
    x, y = (helper.make_tensor_value_info(f"v{end}", onnx.TensorProto.FLOAT, ["batch", WIDTH]) for end in (0, length))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def cost_of_verifying(path: Path) -> tuple[float, int]:
    """The processor seconds and the peak resident bytes of the command and all its children."""
    before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    arguments = [sys.executable, "-m", "onnxproof", "verify", str(path), str(path)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as command:
        root = psutil.Process(command.pid)
        while command.poll() is None:
            with suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.2)
    if command.returncode:
        sys.exit(f"Verifying {path.name} against itself ended with exit code {command.returncode}.")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="N, the length of the shorter chain")
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=OPERATORS)
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for operator in options.operators:
            costs = []
            for length in (options.nodes, GROWTH * options.nodes):
                path = Path(folder, f"{operator}_{length}.onnx")
                onnx.save(chain(operator, length), path)
                seconds, peak = cost_of_verifying(path)
                costs.append((seconds, peak))
                print(f"{operator:6} {length:7,} nodes {seconds:7.1f} s {peak / 1e6:7.0f} MB", flush=True)
            ratios += [long / short for short, long in zip(*costs, strict=True)]
            print(f"{operator:6} {'ratio':>13} {ratios[-2]:7.1f}   {ratios[-1]:7.1f}", flush=True)
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
