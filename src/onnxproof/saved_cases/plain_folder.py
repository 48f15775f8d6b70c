"""Reads ONNX's own test data: `test_data_set_N` folders without a manifest, matched to a graph by position."""

import re
from dataclasses import replace
from pathlib import Path

import onnx

from onnxproof.cases.probes import REPEAT
from onnxproof.comparison.container_files import as_declared
from onnxproof.core.case import Array, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object
from onnxproof.core.report import MANIFEST_NAME, Finding, Kind, OriginalRecord
from onnxproof.core.signature import Input, Output, Signature
from onnxproof.core.values import is_container
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import GivenNames
from onnxproof.graphs.program import BoundGraph, CaseInput, Program, Stage
from onnxproof.saved_cases.manifest import SAVE_AGAIN, is_marked_as_ours, read_tensor
from onnxproof.saved_cases.recorded import Recorded, SavedExpectations, SavedFolder
from onnxproof.verifier.suite import Suite

_ONNX_TOLERANCES = {"atol": 1e-7, "rtol": 1e-3}
_COPY_AGAIN = "Copy the folder again."


def data_sets(folder: Path) -> list[Path]:
    return list(_numbered(folder, r"test_data_set_(\d+)").values())


def _numbered(folder: Path, pattern: str) -> dict[tuple[int, str], Path]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.iterdir())
    return dict(sorted(((int(match[1]), path.name), path) for match, path in matches if match))


def _tensor_files(data_set: Path, side: str) -> list[Path]:
    found = _numbered(data_set, side + r"_(\d+)\.pb")
    for index, (number, _) in enumerate(found):
        if number != index:
            raise OnnxproofError(f"{data_set / f'{side}_{index}.pb'} is missing. {_COPY_AGAIN}")
    return list(found.values())


class PlainFolder(SavedFolder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model = OriginalRecord(source=str(folder), framework="onnx", library="onnx", reference="ONNX test data")
        self._files = {
            side: {each: _tensor_files(each, side) for each in data_sets(folder)} for side in ("input", "output")
        }
        for data_set, outputs in self._files["output"].items():
            if not outputs:
                raise OnnxproofError(f"{data_set / 'output_0.pb'} is missing. {_COPY_AGAIN}")
            read_tensor(outputs[0])
            if is_marked_as_ours(outputs[0]):  # ONNX's default limits would pass what ours failed
                raise OnnxproofError(f"{folder / MANIFEST_NAME} is missing, with the cases' limits. {SAVE_AGAIN}")
        self._tolerance = _read_tolerance(folder / "data.json")

    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate:
        if names:
            raise OnnxproofError(f"{self.folder} is plain ONNX test data, which is matched by position. Drop --map.")
        if len(bundle.graphs) > 1:
            raise OnnxproofError(f"{self.folder} is test data for one graph, and {bundle.root} has several. Give one.")
        (graph,) = bundle.graphs
        self._types = graph.types
        inputs = tuple(Input(port.name, port.dtype, "values", ()) for port in graph.inputs)
        signature = Signature(None, inputs, tuple(Output(port.name) for port in graph.outputs))
        taken, given = ({port.name: port for port in ports} for ports in (graph.inputs, graph.outputs))
        feeds = {name: CaseInput(name) for name in taken}
        stage = Stage(BoundGraph(graph.path, taken, given), "every", feeds, {name: name for name in given})
        program = Program(graph.path.name, (stage,))
        findings = [
            *self._count_faults(graph, "input", len(graph.inputs), "input_count"),
            *self._count_faults(graph, "output", len(graph.outputs), "output_count"),
        ]
        return Candidate(signature, bundle, [program], findings, notes=list(bundle.notes))

    def _count_faults(self, graph: GraphFile, side: str, declared: int, kind: Kind) -> list[Finding]:
        for data_set, files in self._files[side].items():
            if len(files) < declared:
                raise OnnxproofError(
                    f"{data_set / f'{side}_{len(files)}.pb'} is missing: {graph.path.name} has {declared} {side}s. "
                    "Copy the folder again, or give the graph that it was made for."
                )
            if len(files) > declared:
                message = f"{data_set.name} has {len(files)} {side}s, and {graph.path.name} has {declared}."
                return [Finding(kind=kind, message=message)]
        return []

    def suite(self, signature: Signature) -> Suite:
        ports = signature.inputs
        names = [output.name for output in signature.outputs]
        self._given.check_names(names)
        cases = [
            Case(
                data_set.name,
                {
                    port.name: _input(path, port, self._types[port.name])
                    for port, path in zip(ports, files, strict=True)
                },
            )
            for data_set, files in self._files["input"].items()
        ]
        recorded = {
            data_set.name: Recorded([dict(zip(names, files, strict=True))], types=self._types)
            for data_set, files in self._files["output"].items()
        }
        repetition = replace(cases[0], name=REPEAT, fresh=True)
        return Suite(
            SavedExpectations(signature, recorded | {REPEAT: recorded[cases[0].name]}, {}),
            self._tolerances(dict.fromkeys(names, self._tolerance), signature),
            cases=[*cases, repetition],
            essential=cases,
            repeated=cases[0],
            repetition=repetition,
            required={case.name for case in cases},
            notes=["This is plain ONNX test data: it is matched by position, and no limit is calibrated."],
        )


def _input(path: Path, port: Input, declared: onnx.TypeProto) -> Array:
    array = as_declared(read_tensor(path), declared)
    held = "a container" if is_container(array) else array.dtype.name
    taken = port.dtype if declared.HasField("tensor_type") else "a container"
    if held != taken and not (declared.HasField("optional_type") and held == port.dtype):
        raise OnnxproofError(
            f"{path} holds {held}, and the graph's input {port.name} at that position takes {taken}. "
            "Give the graph that the data was made for."
        )
    return array


def _read_tolerance(path: Path) -> tuple[float, float]:
    content = _ONNX_TOLERANCES | (read_json_object(path) if path.exists() else {})
    for name in _ONNX_TOLERANCES:
        value = content[name]
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
            raise OnnxproofError(f"{path} gives {name} as {value!r}. Make it a number, 0 or more.")
    return float(content["atol"]), float(content["rtol"])
