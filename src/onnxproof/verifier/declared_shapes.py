"""Outputs whose shape a graph declares falsely. A client that allocates them ahead, as IOBinding does, then fails."""

from collections.abc import Sequence

from onnxproof.core.case import Case
from onnxproof.core.report import Finding
from onnxproof.processes.spool import Misdeclared


def false_declaration(wrong: Sequence[Misdeclared], case: Case, route: str, runtime: str) -> Finding:
    first = wrong[0]
    others = len({(each.graph, each.output) for each in wrong}) - 1
    declared = ", ".join("?" if size is None else str(size) for size in first.declared)
    message = (
        f"{first.graph} declares {first.output} as [{declared}], "
        f"and gives {list(first.shape)} in the case {case.name}. "
        + (f"{others} more of the outputs are declared falsely too. " if others else "")
        + "A client that allocates outputs ahead, as with IOBinding, fails. Declare the true shape, with a name for "
        "each size that varies."
    )
    place = {"output": first.output, "graph": first.graph, "route": route, "runtime": runtime}
    return Finding.model_validate({"kind": "declared_shape", "message": message, "case": case.name, **place})
