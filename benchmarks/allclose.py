"""Time and extra memory of assert_allclose, ours against NumPy's in the same run.

Run: python benchmarks/allclose.py [--mib 256] [--repeats 3]
"""

import argparse
import contextlib
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxproof.comparison.closeness import assert_allclose

MIB = 2**20
COLUMNS = 4096

Array = NDArray[Any]


def scenarios(mib: int) -> Iterator[tuple[str, Array, Array]]:
    random = np.random.default_rng(0)
    desired = random.standard_normal((mib * MIB // 4 // COLUMNS, COLUMNS), dtype=np.float32)
    actual = desired * np.float32(1 + 1e-6)
    yield "float32, close", actual, desired
    yield "float32, identical", desired.copy(), desired
    yield "float32, both transposed", actual.T, desired.T
    yield "float32, C against Fortran order", actual, np.asfortranarray(desired)
    yield "float32, every other column", np.repeat(actual, 2, axis=1)[:, ::2], np.repeat(desired, 2, axis=1)[:, ::2]
    yield "float32, all wrong", desired + 1, desired
    half = len(desired) // 2
    yield "float64, close", actual[:half].astype(np.float64), desired[:half].astype(np.float64)
    yield "float16, close", np.tile((desired * 1.0003).astype(np.float16), 2), np.tile(desired.astype(np.float16), 2)
    actual[-1, -1] += 1
    yield "float32, one wrong", actual, desired
    actual[:, -1] = desired[:, -1] = -np.inf
    yield "float32, -inf in every row", actual, desired


def measure(function: Callable[..., None], actual: Array, desired: Array, repeats: int) -> tuple[float, float]:
    """The best time in seconds, and the peak of extra memory in MiB from a run of its own."""

    def run() -> float:
        start = time.perf_counter()
        with contextlib.suppress(AssertionError):
            function(actual, desired, rtol=1e-2 if actual.dtype == np.float16 else 1e-5, atol=1e-7)
        return time.perf_counter() - start

    seconds = min(run() for _ in range(repeats))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="size of each array")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"Two arrays of {options.mib} MiB, NumPy {np.__version__}")
    print(f"{'':34}{'NumPy s':>9}{'ours s':>9}{'ratio':>8}{'NumPy MiB':>11}{'ours MiB':>10}")
    for name, actual, desired in scenarios(options.mib):
        numpy_seconds, numpy_mib = measure(np.testing.assert_allclose, actual, desired, options.repeats)
        seconds, mib = measure(assert_allclose, actual, desired, options.repeats)
        ratio = numpy_seconds / seconds
        print(f"{name:34}{numpy_seconds:9.2f}{seconds:9.3f}{ratio:7.1f}x{numpy_mib:11.0f}{mib:10.1f}", flush=True)


if __name__ == "__main__":
    main()
