"""Replay: hold graphs against saved cases, by the same check, with no original at hand."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.core.report import Report, Untested
from onnxproof.core.text import Progress, some_of
from onnxproof.graphs.bundle import Bundle
from onnxproof.processes.limits import time_limit
from onnxproof.runtimes.readiness import ready_to_run, require_float16_on_webgpu
from onnxproof.saved_cases.our_folder import open_saved
from onnxproof.saved_cases.recorded import SavedFolder
from onnxproof.targets.discovery import bundle_of_network, find_bundle, is_graph_file, obtain_bundle
from onnxproof.verifier.check import check_bundle
from onnxproof.verifier.latency import Stopwatch
from onnxproof.verifier.overflows import holds_float16
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.reporting import file_records, make_report, recorded_options, relative

_ABOUT_MAKING_CASES = ("seed", "budget_gflop", "thorough")


def replay_cases(cases: Path, onnx: str | None, check: CheckOptions, progress: Progress) -> Report:
    """Of `check`, only the tolerances, the time limit and the way of running apply."""
    folder = Path(os.path.expanduser(cases))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    with time_limit(check.timeout), scratch_folder() as spool, ready_to_run(check.run):
        progress("Reading the cases")
        folders = open_saved(folder)
        is_pipeline = folders[0].folder != folder
        pairs, untested = _with_bundles(folders, is_pipeline, onnx, progress)
        networks = [saved.network if is_pipeline else "" for saved, _ in pairs]
        if is_pipeline:
            check.tolerances.check_networks(list(dict.fromkeys(networks)))
        root = Path(os.path.commonpath([os.path.abspath(bundle.root) for _, bundle in pairs]))  # noqa: PTH100
        root = pairs[0][1].root if len(pairs) == 1 else root
        if any(holds_float16(bundle) for _, bundle in pairs if not bundle.fault):
            require_float16_on_webgpu(check.run)
        checks = []
        for network, (saved, bundle) in zip(networks, pairs, strict=True):
            saved.override(check.tolerances.of_network(network))
            rule = "" if saved.precision == "fp32" else f", under the rule for {saved.precision}"
            checked = check_bundle(bundle, saved, check.run, spool, progress)
            checked = checked.updated(
                network=network,
                variant=saved.variant if len(pairs) > 1 else "",
                files=tuple(relative(path, root) for path in bundle.files),
                notes=(f"Replayed {saved.folder} on {', '.join(map(str, bundle.paths))}{rule}.", *checked.check.notes),
            )
            checks.append(Stopwatch(check.run, spool, progress).timed(checked).check)
    options = {name: value for name, value in recorded_options(check).items() if name not in _ABOUT_MAKING_CASES}
    files = file_records(root, [path for _, bundle in pairs for path in bundle.files])
    options["replayed"] = str(folder)
    return make_report(checks, pairs[0][0].model, untested, folder=str(root), files=files, options=options)


def _with_bundles(
    folders: Sequence[SavedFolder], is_pipeline: bool, onnx: str | None, progress: Progress
) -> tuple[list[tuple[SavedFolder, Bundle]], list[Untested]]:
    """Each folder of cases with the graphs to run it on, and the variants that the user's graphs do not include."""
    if onnx is None:
        return [(saved, saved.named_bundle() or _bundle_inside(saved.folder)) for saved in folders], []
    root = Path(os.path.expanduser(onnx))  # noqa: PTH111
    by_network: dict[str, list[SavedFolder]] = {}
    for saved in folders:
        by_network.setdefault(saved.network if is_pipeline else "", []).append(saved)
    if is_pipeline and not root.is_dir():
        raise OnnxproofError(
            f"These are the cases of {', '.join(by_network)}, and {onnx} is no folder. Give the folder of the whole "
            f"export, or the cases of one network, such as {folders[0].folder}."
        )
    pairs: list[tuple[SavedFolder, Bundle]] = []
    for network, (first, *others) in by_network.items():
        named = [(saved, found) for saved in (first, *others) if (found := saved.bundle_in(root / network))]
        if root.is_dir() and (first.variant or first.precision != "fp32"):
            # The folder's float32 graph must not stand in for a variant, and pass under that one's looser rule.
            if not named:
                raise OnnxproofError(
                    f"{root / network} lacks {some_of(sorted(first.graph_names))}, for which {first.folder} was saved. "
                    "Give the graph's file."
                )
            pairs += named
            continue
        if network:
            bundle = bundle_of_network(root / network)
        else:
            bundle = obtain_bundle(first.model.source, onnx, HubOptions(), progress)
        names = {path.name for path in bundle.paths}
        chosen = next((saved for saved in others if names <= saved.graph_names), first)
        variants = [pair for pair in named if pair[0] not in (first, chosen)]
        pairs += [(chosen, replace(bundle, notes=()) if variants else bundle), *variants]
    left = [saved for saved in folders if all(saved is not each for each, _ in pairs)]
    return pairs, [Untested(what=f"the cases in {saved.folder}", why=f"{onnx} is not their graph") for saved in left]


def _bundle_inside(folder: Path) -> Bundle:
    if not any(is_graph_file(path.name) for path in folder.iterdir()):
        raise OnnxproofError(f"The graph for {folder} is not there. Name it: onnxproof replay {folder} ONNX")
    return find_bundle(folder)
