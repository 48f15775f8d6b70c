"""Where and how fast a check's graphs ran in a browser, in words for every format."""

from onnxproof.core.report import BrowserRun, Check, Placement
from onnxproof.core.text import some_of
from onnxproof.views.facts import timed_size

_OPERATORS_SHOWN = 8


def browser_lines(check: Check) -> list[str]:
    return [line for run in check.browsers for line in (_summary(run), *map(_placement, run.placements))]


def _summary(run: BrowserRun) -> str:
    where = f"{run.threads} thread{'s' * (run.threads > 1)}"
    if run.adapter:
        kind = ", a GPU in software whose speed says nothing of a real one" if run.adapter.is_software else ""
        where = f"the adapter {run.adapter.name}{kind}"
    latency = f" A run takes {run.latency_ms:.1f} ms for {timed_size(run.timing)}." if run.timing else ""
    return f"{run.runtime} in Chromium {run.browser}, on {where}.{latency}"


def _placement(placement: Placement) -> str:
    counts = some_of((f"{len(nodes)} {kind}" for kind, nodes in placement.cpu_nodes.items()), _OPERATORS_SHOWN)
    share = f"{placement.on_cpu} of {placement.on_cpu + placement.on_gpu} nodes"
    return f"In {placement.graph}, {share} fell back to the CPU{counts and ': '}{counts}."
