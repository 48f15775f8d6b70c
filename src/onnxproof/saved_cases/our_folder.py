"""Reads a folder that `--save-cases` wrote."""

import os
from collections.abc import Callable
from pathlib import Path

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import sha256
from onnxproof.core.report import MANIFEST_NAME, Untested
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.layout import Chain, Layout
from onnxproof.graphs.name_map import GivenNames, read_name_map
from onnxproof.saved_cases.manifest import SAVE_AGAIN, SavedCase, read_manifest
from onnxproof.saved_cases.recording import Recorded, RecordedSuite, Recording, overridden
from onnxproof.saved_cases.tensor_files import read_tensor


class OurFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder, read_manifest(folder)
        self.model = self._manifest.model
        for name, listed in self._manifest.files.items():
            path = folder / name
            if not path.is_file():
                raise OnnxproofError(f"{path} is missing, and {MANIFEST_NAME} lists it. {SAVE_AGAIN}")
            if sha256(path) != listed:
                if path.suffix == ".pb":
                    read_tensor(path)  # it can often name the cause
                raise OnnxproofError(f"{path} is not as it was saved: its hash differs. {SAVE_AGAIN}")

    def named_graphs(self) -> Layout | None:
        """Where they were when the cases were saved, or else under the same names inside or beside the folder."""
        folder = self._folder.resolve()
        return (
            self._graphs_at(lambda name: Path(os.path.normpath(folder / name)))
            or self._graphs_at(lambda name: folder / Path(name).name)
            or self._graphs_at(lambda name: folder.parent / Path(name).name)
        )

    def _graphs_at(self, locate: Callable[[str], Path]) -> Layout | None:
        chains = tuple(
            Chain(locate(each.first), *(locate(name) if name else None for name in (each.later, each.encoder)))
            for each in self._manifest.graphs
        )
        found = chains and all(path.is_file() for chain in chains for path in chain.paths)
        return Layout(chains[0].first.parent, chains) if found else None

    def bind(self, layout: Layout, graphs: list[GraphFile], names: GivenNames) -> Candidate:
        """The saved name map holds for the tensors that these graphs still have, unless the user says otherwise."""
        given = read_name_map(names, graphs)
        tensors = {port.name for graph in graphs for port in (*graph.inputs, *graph.outputs)}
        saved = self._manifest.name_map.items()
        kept = {theirs: ours for theirs, ours in saved if theirs in tensors and ours not in given.values()}
        return bind_candidate(layout, graphs, self._manifest.signature, kept | given)

    def suite(self, candidate: Candidate, given: Tolerances) -> RecordedSuite:
        manifest, signature = self._manifest, candidate.signature
        given.check_names([output.name for output in manifest.signature.outputs])
        cases = {saved.name: self._case(saved) for saved in manifest.cases}
        recorded = {saved.name: self._recorded(saved) for saved in manifest.cases}
        tolerances = {name: (each.atol, each.rtol) for name, each in manifest.tolerances.items()}
        known = {each.what for each in candidate.untested}
        lost = [output.name for output in manifest.signature.outputs if output not in signature.outputs]
        return RecordedSuite(
            Recording(signature, recorded, manifest.least_limits),
            overridden(tolerances, given, signature),
            cases=list(cases.values()),
            essential=[cases[saved.name] for saved in manifest.cases if saved.essential],
            repeated=cases[manifest.repeats[0]],
            repetition=cases[manifest.repeats[1]],
            required={saved.name for saved in manifest.cases if saved.required},
            untested=[
                *(Untested(what=f"the output {name}", why="the graph does not give it") for name in lost),
                *(each for each in manifest.untested if each.what not in known),
            ],
        )

    def _case(self, saved: SavedCase) -> Case:
        inputs = {name: read_tensor(self._folder / file) for name, file in saved.inputs.items()}
        decoding = self._manifest.signature.decoding
        if saved.steps and (decoding is None or inputs[decoding.tokens].shape[-1:] != (sum(saved.steps),)):
            raise OnnxproofError(
                f"{self._folder / MANIFEST_NAME} is damaged (the steps of {saved.name} do not fit its tokens). "
                f"{SAVE_AGAIN}"
            )
        return Case(saved.name, inputs, saved.steps, real=saved.real, fresh=saved.fresh)

    def _recorded(self, saved: SavedCase) -> Recorded:
        outputs = [{name: self._folder / file for name, file in step.items()} for step in saved.outputs]
        return Recorded(outputs, saved.limits, saved.needs, saved.rejection)
