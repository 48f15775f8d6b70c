"""Replay: hold graphs against saved cases, by the same verification, with no original at hand."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import GraphError, OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.core.progress import Progress
from onnxproof.core.report import FAILING_CASES, MANIFEST_NAME, Report
from onnxproof.core.text import some_of
from onnxproof.graphs.file_names import is_graph_file
from onnxproof.graphs.graph_file import GraphFile, read_graph
from onnxproof.graphs.layout import Layout, find_layout
from onnxproof.runtimes.readiness import require_ready
from onnxproof.runtimes.registry import choose_runtimes
from onnxproof.saved_cases.our_folder import OurFolder
from onnxproof.saved_cases.plain_folder import PlainFolder, data_sets
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.verifier.verification import Verification
from onnxproof.workflows.checking import failed_before_running, invalid
from onnxproof.workflows.graphs import obtain_graphs
from onnxproof.workflows.reporting import environment, file_records, recorded_options

_ABOUT_MAKING_CASES = ("seed", "budget_gflop", "thorough")


def replay_cases(cases: Path, onnx: str | None, check: CheckOptions, progress: Progress) -> Report:
    """Of `check`, only the tolerances and the way of running apply."""
    require_ready(check.run)
    progress("Reading the cases")
    folder = Path(os.path.expanduser(cases))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    saved = _open(folder)
    if onnx is None:
        layout = saved.named_graphs() or _graphs_inside(folder)
    else:
        layout = obtain_graphs(saved.model.source, onnx, HubOptions(), progress)
    paths = layout.paths
    try:
        graphs = [read_graph(path) for path in paths]
    except GraphError as error:
        outcome = invalid(error)
    else:
        paths += [path for graph in graphs for path in graph.data_files]
        outcome = _judge(saved, layout, graphs, check, progress)
    note = f"Replayed {folder} on {', '.join(map(str, layout.paths))}."
    options = {name: value for name, value in recorded_options(check, None).items() if name not in _ABOUT_MAKING_CASES}
    return Report(
        **vars(replace(outcome, notes=(note, *outcome.notes))),
        model=saved.model,
        folder=str(layout.root),
        files=file_records(layout.root, paths),
        options=options | {"replayed": str(folder)},
        environment=environment(),
    )


def _open(folder: Path) -> OurFolder | PlainFolder:
    wanted = "Give the folder that --save-cases wrote, or one that holds test_data_set_0."
    if not folder.is_dir():
        raise OnnxproofError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}. {wanted}")
    if (folder / MANIFEST_NAME).exists():
        return OurFolder(folder)
    if data_sets(folder):
        return PlainFolder(folder)
    inner = [*folder.glob(f"*/{MANIFEST_NAME}"), *folder.glob(f"{FAILING_CASES}/*/{MANIFEST_NAME}")]
    advice = (
        f"Replay each folder inside it: {some_of(sorted(str(path.parent) for path in inner))}." if inner else wanted
    )
    raise OnnxproofError(f"{folder} holds no cases. {advice}")


def _graphs_inside(folder: Path) -> Layout:
    if not any(is_graph_file(path.name) for path in folder.iterdir()):
        raise OnnxproofError(f"The graph for {folder} is not there. Name it: onnxproof replay {folder} ONNX")
    return find_layout(folder)


def _judge(
    saved: OurFolder | PlainFolder, layout: Layout, graphs: list[GraphFile], check: CheckOptions, progress: Progress
) -> Outcome:
    candidate = saved.bind(layout, graphs, check.run.names)
    if not candidate.runnable:
        return replace(failed_before_running(candidate.findings), notes=tuple(candidate.notes))
    if not candidate.signature.outputs:
        raise OnnxproofError(f"{layout.paths[0]} gives none of the saved outputs. Bind them with --map ONNX_NAME=NAME.")
    suite = saved.suite(candidate, check.tolerances)
    with ExitStack() as stack:
        spool = Path(stack.enter_context(scratch_folder()))
        runs = [
            stack.enter_context(CandidateRuns(runtime, candidate.signature.decoding, spool))
            for runtime in choose_runtimes(check.run)
        ]
        return Verification(suite, candidate, runs, progress).run()
