"""Saves the cases of a run's checks: all of them where the user asked, or the failing ones beside a failed export.

A network's first check goes in the folder of its name, which is the top one for a model's only network. Each further
variant goes in a folder inside that.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.folders import (
    claim,
    clear_leftovers,
    exported_hashes,
    files_in,
    is_writable,
    nearest_existing,
    real_path,
    unchanged_files,
)
from onnxproof.core.report import MANIFEST_NAME, REPORT_NAME, Untested, original_record
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.matching import read_name_map
from onnxproof.processes.messages import LimitReachedError, reported_as
from onnxproof.saved_cases.manifest import Manifest, SavedGraphSet, read_manifest, write_manifest
from onnxproof.saved_cases.writing import MOST_BYTES, Material, all_cases, failing_cases, write_cases
from onnxproof.sources.network import Network
from onnxproof.verifier.check import LiveBaseline
from onnxproof.verifier.checked import Checked

_ADVICE = "Give --save-cases a new or empty folder."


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
        if any(checked.check.findings[0].case == long.name for _, long in material.suite.first_layers):
            raise OnnxproofError("it ran on the first layers alone, and that needs the original.")
        findings = [each for each in checked.check.findings if each.kind != "weights" and not each.in_twin]
        if not findings:
            raise OnnxproofError("the fault shows only against the original's weights. Use onnxproof verify.")
        if not (cases := failing_cases(material, findings)):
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
    untested = [
        *suite.untested,
        Untested(what="the weights", why="auditing them needs the original"),
        *(Untested(what=long.name, why="it needs the original") for _, long in suite.first_layers),
    ]
    material = Material(
        suite, list(cases.values()), rule, model, network.name, checked.check.variant, name_map, untested
    )
    if ran is None:
        return material
    then = [
        each.model_copy(update={"why": f"{each.why}, when the cases were saved"}) for each in ran.candidate.untested
    ]
    return replace(material, untested=[*then, *untested], candidate=ran.candidate)


def _relative_sets(bundle: Bundle, root: Path, moved_to: Path, folder: Path) -> tuple[SavedGraphSet, ...]:
    """How the cases' `folder` will reach the graphs, once their `root` has moved."""
    with suppress(ValueError):  # no relative path leads to another drive
        moved = bundle.renamed(lambda path: Path(os.path.relpath(moved_to / path.relative_to(root), folder)))
        return tuple(
            SavedGraphSet(**{part: path.as_posix() for part, path in each.files.items()}) for each in moved.sets
        )
    return ()


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but unchanged cases from an earlier run."""
    folder = real_path(folder)
    if not (nearest := nearest_existing(folder)).is_dir():
        raise OnnxproofError(f"{nearest} is a file. {_ADVICE}")
    if folder == Path.cwd():
        raise OnnxproofError(f"{folder} is the working folder. Give --save-cases a folder inside it.")
    clear_leftovers(folder.parent)
    _earlier_cases(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Lock `folder`, and yield an empty staging folder. Any files in it replace the cases if the block ends well."""
    folder = real_path(folder)
    with claim(folder, _ADVICE, purpose="cases") as workspace:
        require_replaceable(folder)
        yield workspace.staging
        if files_in(workspace.staging):
            # By now the export may be in the same folder, or in one inside it.
            exports = [path.parent for path in files_in(folder) if path.name == REPORT_NAME]
            exported = {place / name for place in exports for name in exported_hashes(place)}
            workspace.commit(folder, remove=_earlier_cases(folder, exported))


def _earlier_cases(folder: Path, allowed: Collection[Path] = ()) -> set[Path]:
    """The manifests and their unchanged files. Raises if there is any other file that is not `allowed`."""
    present, ours = set(files_in(folder)).difference(allowed), set()
    for path in present:
        if path.name == MANIFEST_NAME:
            with suppress(OnnxproofError):
                ours |= {path, *unchanged_files(path.parent, read_manifest(path.parent).files)}
    if strangers := sorted(present - ours):
        stranger = strangers[0].relative_to(folder).as_posix()
        raise OnnxproofError(f"{folder} holds {stranger}, which is no part of cases that onnxproof saved. {_ADVICE}")
    for place in {nearest_existing(folder), *(path.parent for path in ours)}:
        if not is_writable(place):
            raise OnnxproofError(f"Cannot write to {place}. {_ADVICE}")
    return ours
