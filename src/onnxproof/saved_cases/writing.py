"""Writes cases with the original's outputs, and the limits to which they are held."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from onnxproof.core.case import Case
from onnxproof.core.folders import sha256
from onnxproof.core.progress import Progress
from onnxproof.core.report import OriginalRecord, Untested
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.layout import Chain
from onnxproof.graphs.pipeline import feeds_for
from onnxproof.graphs.routes import BoundGraph
from onnxproof.processes.spool import Spooled
from onnxproof.saved_cases.manifest import Manifest, SavedCase, SavedChain, Tolerance, write_manifest
from onnxproof.saved_cases.tensor_files import write_tensor
from onnxproof.verifier.reference import NOISE_MULTIPLE, RejectedError
from onnxproof.verifier.suite import Suite


@dataclass(frozen=True)
class SoleGraph:
    """The one graph that runs a whole case in one call."""

    file: GraphFile
    bound: BoundGraph


@dataclass(frozen=True)
class Evidence:
    """What one verification leaves to be saved."""

    suite: Suite
    model: OriginalRecord
    name_map: Mapping[str, str]
    untested: Sequence[Untested]
    sole_graph: SoleGraph | None = None
    dropped_inputs: Sequence[str] = ()


def write_cases(
    folder: Path, evidence: Evidence, cases: Sequence[Case], graphs: Sequence[SavedChain], progress: Progress
) -> None:
    suite, saved = evidence.suite, []
    # ONNX's tools take every test_data_set folder, so a case without outputs must have another name.
    accepted, rejected = (map(f"{name}_{{}}".format, count()) for name in ("test_data_set", "rejected"))
    for done, case in enumerate(cases):
        progress("Saving cases", done, len(cases))
        try:
            result = suite.reference.result(case)
        except RejectedError as error:
            saved.append(_write_case(folder / next(rejected), evidence, case, Spooled(()), str(error)))
        else:
            saved.append(_write_case(folder / next(accepted), evidence, case, result, None))
    outputs = suite.signature.outputs
    tolerances = {each.name: pair for each in outputs if (pair := suite.options.tolerances.for_output(each.name))}
    manifest = Manifest(
        format_version=1,
        model=evidence.model,
        graphs=tuple(graphs),
        name_map=dict(evidence.name_map),
        signature=suite.signature,
        tolerances={name: Tolerance(atol=atol, rtol=rtol) for name, (atol, rtol) in tolerances.items()},
        least_limits={each.name: NOISE_MULTIPLE * suite.reference.noise_floor(each) for each in outputs},
        untested=tuple(evidence.untested),
        repeats=(suite.repeated.name, suite.repetition.name),
        cases=tuple(saved),
        files={_name(path): sha256(path) for path in sorted(folder.glob("*/*"))},
    )
    write_manifest(manifest, folder)


def relative_chains(chains: Sequence[Chain], root: Path, moved_to: Path, folder: Path) -> list[SavedChain]:
    """How the cases' `folder` will reach the graphs, once their `root` has moved."""

    def relative(path: Path) -> str:
        return Path(os.path.relpath(moved_to / path.relative_to(root), folder)).as_posix()

    with suppress(ValueError):  # no relative path leads to another drive
        return [SavedChain(**{part: relative(path) for part, path in vars(chain).items() if path}) for chain in chains]
    return []


def _write_case(folder: Path, evidence: Evidence, case: Case, result: Spooled, rejection: str | None) -> SavedCase:
    suite, graph = evidence.suite, None if rejection is not None else evidence.sole_graph
    folder.mkdir(parents=True)
    return SavedCase(
        name=case.name,
        inputs=_write_inputs(folder, case, graph),
        outputs=_write_outputs(folder, result, [output.name for output in suite.signature.outputs], graph),
        steps=case.steps,
        limits=_limits(suite, case, result),
        essential=any(each.name == case.name for each in suite.essential),
        required=case.name in suite.required,
        real=case.real,
        fresh=case.fresh,
        needs=tuple(name for name in evidence.dropped_inputs if result.steps and suite.reference.needs(case, name)),
        rejection=rejection,
    )


def _write_inputs(folder: Path, case: Case, graph: SoleGraph | None) -> dict[str, str]:
    """input_K is what the graph is fed. Where the original got something else, another graph will need that."""
    files = {}
    if graph:
        feeds, order = feeds_for(graph.bound, case.inputs), [port.name for port in graph.file.inputs]
        for name, port in graph.bound.inputs.items():
            path, fed = folder / f"input_{order.index(port.name)}.pb", feeds[port.name]
            write_tensor(path, port.name, fed)
            if name in case.inputs and name not in graph.bound.channels_last and fed.dtype == case.inputs[name].dtype:
                files[name] = _name(path)
    for index, (name, array) in enumerate(case.inputs.items()):
        if name not in files:
            path = folder / f"{'original_input' if graph else 'input'}_{index}.pb"
            write_tensor(path, name, array)
            files[name] = _name(path)
    return {name: files[name] for name in case.inputs}


def _write_outputs(
    folder: Path, result: Spooled, names: Sequence[str], graph: SoleGraph | None
) -> tuple[dict[str, str], ...]:
    numbers, steps = count(), []
    order = [port.name for port in graph.file.outputs] if graph else []
    for step in result.steps:
        files = {}
        for name in (name for name in names if name in step):
            label = graph.bound.outputs[name].name if graph else name
            path = folder / f"output_{order.index(label) if graph else next(numbers)}.pb"
            write_tensor(path, label, Spooled((step,)).output(name)[0])
            files[name] = _name(path)
        steps.append(files)
    return tuple(steps)


def _limits(suite: Suite, case: Case, result: Spooled) -> dict[str, tuple[float, ...]]:
    """Every estimate, also those that this graph did not need: another graph or machine rounds in another way."""
    return {
        output.name: tuple(NOISE_MULTIPLE * noise for noise in suite.reference.noise_estimates(case, output))
        for output in suite.signature.outputs
        for first in result.output(output.name)[:1]
        if first.dtype.kind != "f" or suite.options.tolerances.for_output(output.name) is None
    }


def _name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"
