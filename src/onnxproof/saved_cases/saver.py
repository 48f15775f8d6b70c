"""Saves the cases of a run's checks: all of them where the user asked, or the failing ones beside a failed export.

A network's first check goes in the folder of its name, which is the top one for a model's only network. Each further
variant goes in a folder inside that.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.folders import real_path
from onnxproof.core.report import Untested, original_record
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.matching import read_name_map
from onnxproof.processes.messages import LimitReachedError, reported_as
from onnxproof.saved_cases.choice import MOST_BYTES, all_cases, failing_cases
from onnxproof.saved_cases.folder import replacing
from onnxproof.saved_cases.manifest import Manifest, SavedGraphSet, write_manifest
from onnxproof.saved_cases.writing import Material, write_cases
from onnxproof.sources.network import Network
from onnxproof.verifier.baseline import LiveBaseline
from onnxproof.verifier.check import Checked


class CaseSaver:
    """Writes tensors while their original is still loaded, and the manifests once the graphs' place is known."""

    def __init__(self, folder: Path | None, *, only_failing: bool = False) -> None:
        self._folder, self._only_failing = folder, only_failing
        self._saved: dict[Path, tuple[Manifest, Bundle]] = {}
        self._troubles: list[str] = []

    def save(self, checks: Sequence[tuple[Checked, LiveBaseline]], progress: Progress) -> None:
        """Save the checks of one network."""
        if self._folder is None:
            return
        for checked, baseline in checks:
            if self._only_failing and checked.check.verdict != "fail":
                continue
            place = Path(baseline.suites.network.network.name)
            place = place / checked.check.variant if place in self._saved else place
            # Nobody asked for failing cases, so trouble with them must not cost the verdict.
            tolerated = (OnnxproofError, OSError) if self._only_failing else LimitReachedError
            try:
                with reported_as("Saving the cases"):
                    self._saved[place] = self._write(self._folder / place, checked, baseline, progress), checked.bundle
            except tolerated as error:
                shutil.rmtree(self._folder / place, ignore_errors=True)
                self._troubles.append(first_line(error))

    def settle(self, networks: Sequence[Network]) -> list[str]:
        """Notes on what was not saved. All cases are saved or none, since a replay would not miss the rest."""
        if self._only_failing or self._folder is None:
            return [f"No failing case was saved: {trouble}" for trouble in self._troubles]
        missing = [each.name or "the graph" for each in networks if Path(each.name) not in self._saved]
        if not (missing or self._troubles):
            return []
        shutil.rmtree(self._folder, ignore_errors=True)
        self._saved.clear()
        why = self._troubles[0] if self._troubles else f"{missing[0]} could not be read or run."
        return [f"No cases were saved: {why}"]

    def finish(self, destination: Path, root: Path, moved_to: Path) -> None:
        """The cases will end up in `destination`, and the graphs that now lie under `root` in `moved_to`."""
        for place, (manifest, bundle) in self._saved.items():
            assert self._folder
            graphs = _relative_sets(bundle, root, real_path(moved_to), real_path(destination) / place)
            others = tuple(Path(os.path.relpath(other, place)).as_posix() for other in self._saved if other != place)
            write_manifest(manifest.model_copy(update={"graphs": graphs, "saved_with": others}), self._folder / place)

    def _write(self, folder: Path, checked: Checked, baseline: LiveBaseline, progress: Progress) -> Manifest:
        material = _material(checked, baseline)
        if not self._only_failing:
            cases = all_cases(material)
            if not any(map(material.suite.expected.accepts, cases)):
                raise OnnxproofError("The original rejects every case, so there is none to save. Drop --save-cases.")
            return write_cases(folder, material, cases, progress)
        if not (cases := failing_cases(material, checked.check.findings)):
            raise OnnxproofError(f"none fits in {MOST_BYTES >> 20} MiB. Use --save-cases.")
        others = Untested(what="all other cases", why="a failed export saves a few; export again to run all")
        return write_cases(folder, replace(material, untested=[*material.untested, others]), cases, progress)


@contextmanager
def saving_cases(folder: Path | None) -> Iterator[CaseSaver]:
    """A saver whose cases replace those in `folder` if the block ends well. Without a folder it saves nothing."""
    if folder is None:
        yield CaseSaver(None)
        return
    with replacing(folder) as staging:
        yield CaseSaver(staging)


def _material(checked: Checked, baseline: LiveBaseline) -> Material:
    """Where the graph could not run, or not at every size, the cases are those that a fixed graph has to pass."""
    asked, ran, bundle = baseline.signature, checked.ran, checked.bundle
    signature = ran.candidate.signature if ran else asked
    if ran and ran.candidate.findings:  # a frozen axis
        signature = replace(signature, axes=asked.axes, work=asked.work)
    suite, network = baseline.suite(signature), baseline.suites.network.network
    rule = baseline.rule(suite)
    cases = {case.name: case for case in (*suite.cases_for(rule), *(ran.cases if ran and ran.suite is suite else ()))}
    model = original_record(network.checkpoint, "saved cases")
    if not model.commit:  # cases travel, so a local checkpoint is known by its last name alone
        model = model.model_copy(update={"source": Path(model.source).name or model.source})
    name_map = {} if bundle.fault else read_name_map(baseline.suites.options.run.names, bundle.graphs)
    material = Material(
        suite, list(cases.values()), rule, model, network.name, checked.check.variant, name_map, suite.untested
    )
    if ran is None:
        return material
    then = [
        each.model_copy(update={"why": f"{each.why}, when the cases were saved"}) for each in ran.candidate.untested
    ]
    return replace(material, untested=[*then, *suite.untested], candidate=ran.candidate)


def _relative_sets(bundle: Bundle, root: Path, moved_to: Path, folder: Path) -> tuple[SavedGraphSet, ...]:
    """How the cases' `folder` will reach the graphs, once their `root` has moved."""
    with suppress(ValueError):  # no relative path leads to another drive
        moved = bundle.renamed(lambda path: Path(os.path.relpath(moved_to / path.relative_to(root), folder)))
        return tuple(
            SavedGraphSet(**{part: path.as_posix() for part, path in each.files.items()}) for each in moved.sets
        )
    return ()
