"""Finds and reads the folders that `--save-cases` wrote."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import sha256
from onnxproof.core.graph_names import HUB_GRAPH_FOLDER
from onnxproof.core.report import FAILING_CASES, MANIFEST_NAME, Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.matching import GivenNames, read_name_map
from onnxproof.saved_cases.manifest import SAVE_AGAIN, SavedCase, read_manifest, read_tensor
from onnxproof.saved_cases.plain_folder import PlainFolder, data_sets
from onnxproof.saved_cases.recorded import Recorded, SavedExpectations, SavedFolder
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.reference import NOISE_MULTIPLE
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.suite import Suite


class OurFolder(SavedFolder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._manifest = manifest = read_manifest(folder)
        self.model, self.network, self.variant = manifest.model, manifest.network, manifest.variant
        self.saved_with, self.precision = manifest.saved_with, manifest.rule.precision
        sets = (GraphSet.of(**{part: Path(name) for part, name in each if name}) for each in manifest.graphs)
        self._saved_bundle = Bundle(folder, tuple(sets))
        self.graph_names = {path.name for path in self._saved_bundle.paths}
        self._untested = list(manifest.untested)
        for name, listed in self._manifest.files.items():
            path = folder / name
            if not path.is_file():
                raise OnnxproofError(f"{path} is missing, and {MANIFEST_NAME} lists it. {SAVE_AGAIN}")
            if sha256(path) != listed:
                if path.suffix == ".pb":
                    read_tensor(path)  # it can often name the cause
                raise OnnxproofError(f"{path} is not as it was saved: its hash differs. {SAVE_AGAIN}")

    def named_bundle(self) -> Bundle | None:
        """Where they were when the cases were saved, or else under the same names inside or beside the folder."""
        folder = self.folder.resolve()
        return (
            self._bundle_at(lambda path: Path(os.path.normpath(folder / path)))
            or self._bundle_at(lambda path: folder / path.name)
            or self._bundle_at(lambda path: folder.parent / path.name)
        )

    def bundle_in(self, folder: Path) -> Bundle | None:
        return self._bundle_at(lambda path: folder / path.name) or self._bundle_at(
            lambda path: folder / HUB_GRAPH_FOLDER / path.name
        )

    def _bundle_at(self, locate: Callable[[Path], Path]) -> Bundle | None:
        bundle = self._saved_bundle.renamed(locate)
        found = bundle.paths and all(path.is_file() for path in bundle.paths)
        return replace(bundle, root=bundle.paths[0].parent) if found else None

    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate:
        """The saved name map holds for the tensors that these graphs still have, unless the user says otherwise."""
        given = read_name_map(names, bundle.graphs)
        tensors = {port.name for graph in bundle.graphs for port in (*graph.inputs, *graph.outputs)}
        saved = self._manifest.name_map.items()
        kept = {theirs: ours for theirs, ours in saved if theirs in tensors and ours not in given.values()}
        candidate = bind_candidate(bundle, self._manifest.signature, kept | given)
        if candidate.runnable and not candidate.signature.outputs:
            raise OnnxproofError(
                f"{bundle.paths[0]} gives none of the saved outputs. Bind them with --map ONNX_NAME=NAME."
            )
        known = {each.what for each in candidate.untested}
        self._untested = [each for each in self._manifest.untested if each.what not in known]
        return candidate

    def rule(self, suite: Suite) -> AnyRule:
        return self._manifest.rule

    def suite(self, signature: Signature) -> Suite:
        manifest, rule = self._manifest, self._manifest.rule
        self._given.check_names([output.name for output in manifest.signature.outputs])
        cases = {saved.name: self._case(saved) for saved in manifest.cases}
        recorded = {saved.name: self._recorded(saved) for saved in manifest.cases}
        multiple = rule.multiple if isinstance(rule, NoiseRule) else NOISE_MULTIPLE
        tolerances = {name: (each.atol, each.rtol) for name, each in manifest.tolerances.items()}
        lost = [output.name for output in manifest.signature.outputs if output not in signature.outputs]
        return Suite(
            SavedExpectations(signature, recorded, manifest.least_limits, multiple),
            self._tolerances(tolerances, signature),
            cases=list(cases.values()),
            essential=[cases[saved.name] for saved in manifest.cases if saved.essential],
            repeated=cases[manifest.repeats[0]],
            repetition=cases[manifest.repeats[1]],
            required={saved.name for saved in manifest.cases if saved.required},
            untested=[
                *(Untested(what=f"the output {name}", why="the graph does not give it") for name in lost),
                *self._untested,
            ],
        )

    def _case(self, saved: SavedCase) -> Case:
        inputs = {name: read_tensor(self.folder / file) for name, file in saved.inputs.items()}
        decoding = self._manifest.signature.decoding
        length = sum(saved.steps) + saved.made_up if saved.steps else None
        if (saved.steps or saved.made_up) and (decoding is None or inputs[decoding.tokens].shape[-1:] != (length,)):
            raise OnnxproofError(
                f"{self.folder / MANIFEST_NAME} is damaged (the steps of {saved.name} do not fit its tokens). "
                f"{SAVE_AGAIN}"
            )
        return Case(saved.name, inputs, saved.steps, real=saved.real, fresh=saved.fresh, made_up=saved.made_up)

    def _recorded(self, saved: SavedCase) -> Recorded:
        outputs = [{name: self.folder / file for name, file in step.items()} for step in saved.outputs]
        return Recorded(outputs, saved.limits, saved.needs, saved.rejection, saved.ties)


def open_saved(folder: Path) -> list[SavedFolder]:
    """A network's first check comes before its variants."""
    wanted = "Give the folder that --save-cases wrote, or one that holds test_data_set_0."
    if not folder.is_dir():
        raise OnnxproofError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}. {wanted}")
    if (folder / MANIFEST_NAME).exists():
        return _with_its_others(OurFolder(folder), folder)
    if data_sets(folder):
        return [PlainFolder(folder)]
    inner = sorted(path.parent for path in folder.glob(f"*/{MANIFEST_NAME}"))
    if inner and all(read_manifest(each).network == each.name for each in inner):  # the networks of one pipeline
        found = _with_its_others(OurFolder(inner[0]), folder)
        if set(inner) <= {each.folder for each in found}:
            return found
    inner = inner or [path.parent.parent for path in folder.glob(f"{FAILING_CASES}/*/{MANIFEST_NAME}")][:1]
    advice = f"Replay each folder inside it: {some_of(map(str, inner))}." if inner else wanted
    raise OnnxproofError(f"{folder} holds no cases. {advice}")


def _with_its_others(first: OurFolder, top: Path) -> list[SavedFolder]:
    """A pass must not rest on a network or a variant whose folder was lost."""
    found: list[SavedFolder] = [first]
    for name in first.saved_with:
        place = Path(os.path.normpath(first.folder.relative_to(top) / name))
        if place.parts[:1] != ("..",) and not place.anchor and place.parts:
            if not (top / place / MANIFEST_NAME).exists():
                raise OnnxproofError(f"{top / place} is missing, and was saved with {first.folder}. {SAVE_AGAIN}")
            found.append(OurFolder(top / place))
    return sorted(found, key=lambda each: each.folder)
