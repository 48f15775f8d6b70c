"""Reads from ONNX Runtime's log which nodes of a graph its WebGPU provider has left to the CPU."""

import re
from collections.abc import Sequence

from onnxproof.core.report import Placement

_CPU = "CPUExecutionProvider"
_HEADING = re.compile(r"(?:All nodes|Node\(s\)) placed on \[(\w+)\]\. Number of nodes: (\d+)")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] {2,}(\w+) \((.*)\)")


def placement_in(log: Sequence[str], graph: str) -> Placement | None:
    """None if the log does not say. Nodes are counted after the runtime's own fusions."""
    counts, names, provider = dict[str, int](), dict[str, list[str]](), ""
    for line in log:
        if heading := _HEADING.search(line):
            provider = heading[1]
            counts[provider] = int(heading[2])
        elif provider == _CPU and (node := _NODE.search(line)):
            names.setdefault(node[1], []).append(node[2])
    if not counts:
        return None
    on_cpu = counts.pop(_CPU, 0)
    cpu_nodes = {operator: tuple(nodes) for operator, nodes in sorted(names.items(), key=lambda each: -len(each[1]))}
    return Placement(graph=graph, on_gpu=sum(counts.values()), on_cpu=on_cpu, cpu_nodes=cpu_nodes)
