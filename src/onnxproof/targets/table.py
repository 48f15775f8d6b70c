"""The layouts that `--layout` can name."""

from onnxproof.core.errors import OnnxproofError
from onnxproof.targets.hub import HUB
from onnxproof.targets.target import Target

OPTIMUM = Target("optimum")
TARGETS = {target.name: target for target in (OPTIMUM, HUB)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise OnnxproofError(f"Unknown layout '{name}'. Choose {' or '.join(TARGETS)}.")
    return TARGETS[name]
