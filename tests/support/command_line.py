"""Runs onnxproof as a user's shell would."""

import subprocess
import sys


def command(*arguments):
    return [sys.executable, "-m", "onnxproof", *map(str, arguments)]


def run_onnxproof(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, check=False, **options)
