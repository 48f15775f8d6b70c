"""Work for child processes, which can only be sent functions that they can import."""

import ctypes
import mmap
import os
import resource
import signal
import time

from onnxproof.graphs.stepper import run_case


def run_case_or_die(number, fatal_case, stepper, case, spool):
    if case.name == fatal_case:
        die(stepper, number)
    return run_case(stepper, case, spool)


def die(held, number):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(number)


def process_id(held):
    return os.getpid()


def print_and_append(held, item):
    print("noise on standard output", flush=True)
    held.append(item)
    return held


def wait_for_file(held, path):
    path.with_suffix(".awaited").touch()
    while not path.exists():
        time.sleep(0.01)


def sleep(held, seconds):
    time.sleep(seconds)


def allocate(held, megabytes):
    for _ in range(megabytes):
        held.append(b"x" * (1 << 20))
        time.sleep(0.002)
    time.sleep(600)


def read_mapped(held, path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        count = len(pages[:: mmap.PAGESIZE])
        time.sleep(0.5)
    return count


def hold_the_gil(held, marker):
    marker.touch()
    ctypes.PyDLL(None).sleep(600)
