"""Verify: find the graphs, load the original, and hold the one against the other."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions, Precision, is_judged_by_agreement
from onnxproof.core.report import Report
from onnxproof.core.text import Progress
from onnxproof.diagnosis.diagnose import diagnosed
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.inspection import stored_precision
from onnxproof.graphs.matching import read_name_map
from onnxproof.processes.limits import time_limit
from onnxproof.runtimes.readiness import ready_to_run, require_float16_on_webgpu
from onnxproof.saved_cases.saver import saving_cases
from onnxproof.sources.load import loader_of
from onnxproof.sources.network import Source
from onnxproof.sources.opening import detect_model, detected_source, obtain, precision_of_original, source_of_model
from onnxproof.targets.discovery import bundle_of_network, folder_of_networks, obtain_bundle
from onnxproof.targets.side_files import side_file_places
from onnxproof.verifier.check import LiveBaseline, Suites, check_bundle, unreadable
from onnxproof.verifier.latency import Stopwatch
from onnxproof.verifier.overflows import holds_float16
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.reporting import RunRecord
from onnxproof.workflows.side_files import start_side_check


def verify_model(
    model: object, onnx: str | os.PathLike[str], load: LoadOptions, check: CheckOptions, progress: Progress
) -> Report:
    """Returns the report, whatever its verdict."""
    check.given.read()
    with time_limit(check.timeout), saving_cases(check.save_cases) as saver, ready_to_run(check.run):
        source, root, bundles = find_graphs(model, onnx, load, check, progress)
        rules = {name: _precision(each, source.checkpoint, check) for name, each in bundles.items() if not each.fault}
        if rules:
            check.limits.require_use([precision for precision, _ in rules.values()])
        if any(holds_float16(bundles[name]) for name in rules):
            require_float16_on_webgpu(check.run)
        with RunRecord(source, root, check, progress) as run:
            for network in source.networks:
                bundle = bundles[network.name]
                run.start_hashing(bundle)
                if bundle.fault:
                    run.add(network, unreadable(bundle))
                    continue
                with run.opened(network) as (opened, options):
                    precision, notes = rules[network.name]
                    suites, own_progress = Suites(opened, options), run.progress_of(network)
                    places = [root] if network.name else side_file_places(bundle)
                    with_side_files = start_side_check(source, opened, places, options, meanwhile=True)
                    baseline = LiveBaseline(suites, opened.description.signature.for_task(load.task), precision)
                    checked = check_bundle(bundle, baseline, options.run, opened.scratch, own_progress)
                    checked = checked.updated(precision=precision, notes=(*notes, *checked.check.notes))
                    checked = diagnosed(checked, suites, own_progress)
                    saver.save([(checked, baseline)], own_progress)
                    checked = Stopwatch(options.run, opened.scratch, own_progress).timed(with_side_files(checked))
                    run.add(opened, checked, suite=suites.latest)
            run.notes += [*source.remarks_on(root), *saver.settle(source.networks)]
            if check.save_cases:
                saver.finish(check.save_cases, root, root)
            return run.report([path for bundle in bundles.values() for path in bundle.files], folder=str(root))


def find_graphs(
    model: object, onnx: str | os.PathLike[str], load: LoadOptions, check: CheckOptions, progress: Progress
) -> tuple[Source, Path, Mapping[str, Bundle]]:
    """The original, the folder of the graphs, and each network's bundle. What is cheap to refuse comes first."""
    given = check.given.read()
    if (root := folder_of_networks(onnx)) and loader_of(detect_model(model, load)).source.has_several_networks:
        source = source_of_model(model, obtain(model, load, progress), load, given)
        return source, root, {each.name: bundle_of_network(root / each.name) for each in source.networks}
    bundle = obtain_bundle(model, onnx, load.hub, progress, with_side_files=True)
    if bundle.fault:
        return detected_source(model, load), bundle.root, {"": bundle}
    meanings = read_name_map(check.run.names, bundle.graphs)
    if load.task in (None, "auto"):  # our own graphs say what they were exported for
        load = replace(load, task=bundle.graphs[0].metadata.get(names.TASK_KEY))
    outputs = (port.name for graph in bundle.graphs for port in graph.outputs)
    load = replace(load, cross_attentions=any(name.startswith(f"{names.CROSS_ATTENTIONS}.") for name in outputs))
    checkpoint = obtain(model, load, progress, for_export=False)
    if loader_of(checkpoint).source.has_several_networks:
        raise OnnxproofError(
            f"{checkpoint.source} is a pipeline of several networks, and {os.fspath(onnx)} is not. Give the folder "
            "of the whole export, on this machine: the one that holds model_index.json."
        )
    ports = (port for graph in bundle.graphs for port in graph.inputs)
    shapes = {meanings.get(port.name, port.name): port.shape or () for port in ports}
    return source_of_model(model, checkpoint, load, given, shapes), bundle.root, {"": bundle}


def _precision(bundle: Bundle, original: Checkpoint, check: CheckOptions) -> tuple[Precision, tuple[str, ...]]:
    """The precision that someone else's graphs are held to, and a note on why."""
    stored = stored_precision(bundle.graphs)
    # Against an original that is stored alike, the compression has been paid for already.
    alike = stored.precision != "fp32" and precision_of_original(original) == stored.precision
    precision = check.precision or ("fp32" if alike else stored.precision)
    rule = "limits on task agreement" if is_judged_by_agreement(precision) else f"the original's noise in {precision}"
    if alike and precision == "fp32":
        note = f"Both are stored as {stored.stored_as}, so the graph is held to the original's own noise."
    elif precision != stored.precision:
        note = f"The weights are stored as {stored.stored_as}. --precision {precision} holds the graph to {rule}."
    elif precision != "fp32":
        note = (
            f"{stored.share:.0%} of the layers' weights are stored as {stored.stored_as}, so the graph is held to "
            f"{rule}. --precision chooses another rule."
        )
    else:
        return precision, ()
    return precision, (note,)
