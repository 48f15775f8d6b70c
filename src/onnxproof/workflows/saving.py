"""Saves the cases of a check: all of them where the user asked, and the failing ones beside a failed export."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import GraphError, OnnxproofError, first_line
from onnxproof.core.folders import real_path
from onnxproof.core.progress import Progress
from onnxproof.core.report import FAILING_CASES, OriginalRecord, Untested
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.name_map import read_name_map
from onnxproof.saved_cases.choice import MOST_BYTES, all_cases, failing_cases
from onnxproof.saved_cases.folder import replacing
from onnxproof.saved_cases.manifest import SavedChain
from onnxproof.saved_cases.writing import Evidence, SoleGraph, relative_chains, write_cases
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.checking import Checker
from onnxproof.workflows.originals import explained

_SAVING = "Saving the cases"


@dataclass(frozen=True)
class Checked:
    """The last check of one network. With `moving`, its graphs will go from the first folder to the second."""

    checker: Checker
    checkpoint: Checkpoint
    outcome: Outcome
    moving: tuple[Path, Path] | None = None


def save_all(folder: Path, networks: Mapping[str, Checked], progress: Progress) -> None:
    """Each network's cases go to the subfolder of its name, which is empty for a model's only network."""
    with replacing(folder) as staging, explained(_SAVING):
        for name, checked in networks.items():
            evidence = _evidence(checked)
            cases = all_cases(evidence.suite)
            if not any(map(evidence.suite.reference.accepts, cases)):
                raise OnnxproofError("The original rejects every case, so there is none to save. Drop --save-cases.")
            write_cases(staging / name, evidence, cases, _graphs(checked, real_path(folder) / name), progress)


def save_failing(checked: Checked, root: Path, progress: Progress, network: str = "") -> str | None:
    """Into the export that is being built in `root`. Nobody asked for them, so trouble is only a note: the result."""
    folder = root / FAILING_CASES / network
    try:
        with explained(_SAVING):
            evidence = _evidence(checked)
            cases = failing_cases(evidence.suite, checked.outcome.findings)
            if not cases:
                return f"No failing case was saved, since none fits in {MOST_BYTES >> 20} MiB. Use --save-cases."
            others = Untested(what="all other cases", why="a failed export saves a few; export again to run all")
            evidence = replace(evidence, untested=[*evidence.untested, others])
            write_cases(folder, evidence, cases, _graphs(replace(checked, moving=None), real_path(folder)), progress)
    except (OnnxproofError, OSError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        return f"No failing case was saved: {first_line(error)}"
    return None


def _graphs(checked: Checked, folder: Path) -> Sequence[SavedChain]:
    assert checked.checker.asked
    layout, _ = checked.checker.asked
    root, moved_to = checked.moving or (layout.root, layout.root)
    return relative_chains(layout.chains, root, real_path(moved_to), folder)


def _evidence(checked: Checked) -> Evidence:
    """Where the graph could not run, or not at every size, the cases are those that a mended graph has to pass."""
    checker, model = checked.checker, _subject(checked.checkpoint)
    assert checker.asked
    layout, asked = checker.asked
    try:
        graphs = [read_graph(path) for path in layout.paths]
    except GraphError:
        suite = checker.prepare(asked)
        return Evidence(suite, model, {}, suite.untested)
    name_map = read_name_map(checker.names, graphs)
    candidate = bind_candidate(layout, graphs, asked, name_map)
    if not candidate.runnable:
        suite = checker.prepare(asked)
        return Evidence(suite, model, name_map, suite.untested)
    frozen = bool(candidate.findings)
    suite = checker.prepare(
        replace(candidate.signature, axes=asked.axes, work=asked.work) if frozen else candidate.signature
    )
    earlier = [each.model_copy(update={"why": f"{each.why}, when the cases were saved"}) for each in candidate.untested]
    is_sole = len(graphs) == 1 and suite.signature.decoding is None
    sole = SoleGraph(graphs[0], candidate.routes[0].first) if is_sole else None
    return Evidence(suite, model, name_map, [*earlier, *suite.untested], sole, candidate.dropped_inputs)


def _subject(checkpoint: Checkpoint) -> OriginalRecord:
    """Cases travel, so a local checkpoint is known by its last name alone."""
    return OriginalRecord(
        source=checkpoint.source if checkpoint.commit else Path(checkpoint.source).name or checkpoint.source,
        framework=checkpoint.framework,
        library=checkpoint.library,
        task=checkpoint.task,
        commit=checkpoint.commit,
        reference="saved cases",
    )
