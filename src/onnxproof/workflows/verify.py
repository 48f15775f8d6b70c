"""Verify: find the graphs, load the original, and hold the one against the other."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from onnxproof.core.errors import GraphError, OnnxproofError
from onnxproof.core.graph_names import TASK_KEY
from onnxproof.core.options import LoadOptions
from onnxproof.core.progress import Progress
from onnxproof.core.report import Report
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.name_map import read_name_map
from onnxproof.runtimes.readiness import require_ready
from onnxproof.saved_cases.folder import require_replaceable
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.checking import Checker, invalid
from onnxproof.workflows.graphs import obtain_graphs
from onnxproof.workflows.originals import detect_model, detect_unless_invalid, obtain, open_original
from onnxproof.workflows.pipelines import Pipeline, pipeline_folder
from onnxproof.workflows.plain_modules import with_known_inputs, with_samples_as_cases
from onnxproof.workflows.precision import choose_rule
from onnxproof.workflows.reporting import file_records, make_report, recorded_options
from onnxproof.workflows.saving import Checked, save_all


def verify_model(
    model: object, onnx: str | os.PathLike[str], load: LoadOptions, check: CheckOptions, progress: Progress
) -> Report:
    check.given.read()
    require_ready(check.run)
    if check.save_cases:
        require_replaceable(check.save_cases)
    if (root := pipeline_folder(onnx)) and detect_model(model, load).library == "diffusers":
        if check.precision not in (None, "fp32") or check.limits.given:
            raise OnnxproofError(f"{root} is a pipeline, which is held to float32 only. Use --atol and --rtol.")
        return Pipeline(model, obtain(model, load, progress), load, check, progress).verify(root)
    layout = obtain_graphs(model, onnx, load.hub, progress)
    try:
        graphs = [read_graph(path) for path in layout.paths]
    except GraphError as error:
        files = file_records(layout.root, layout.paths)
        unsaved = ["No cases were saved, since the graph cannot be read."] if check.save_cases else []
        outcome = replace(invalid(error), notes=(*layout.notes, *unsaved))
        return make_report(outcome, detect_unless_invalid(model, load), None, files=files, folder=str(layout.root))
    read_name_map(check.run.names, graphs)  # a mistyped name should not cost the loading of the model
    if load.task in (None, "auto"):  # our own graphs say what they were exported for
        load = replace(load, task=graphs[0].metadata.get(TASK_KEY))
    checkpoint = obtain(model, load, progress, onnx_too=True)
    if checkpoint.library == "diffusers":
        raise OnnxproofError(
            f"{checkpoint.source} is a pipeline of several networks, and {os.fspath(onnx)} is not. Give the folder "
            "of the whole export, on this machine: the one that holds model_index.json."
        )
    rule = choose_rule(graphs, checkpoint, check)
    load = with_known_inputs(load, checkpoint, check, graphs)
    progress("Loading the model")
    shapes = check.given.read().shapes
    with open_original(model, checkpoint, load, shapes) as original, ThreadPoolExecutor(1) as background:
        hashed = background.submit(
            file_records, layout.root, [path for g in graphs for path in (g.path, *g.data_files)]
        )
        check = with_samples_as_cases(check, original.description)
        checker = Checker(original, check, progress)
        outcome = rule.check(checker, layout, original.description.signature, progress)
        if check.save_cases:
            save_all(check.save_cases, {"": Checked(checker, checkpoint, outcome)}, progress)
        return make_report(
            outcome,
            checkpoint,
            original.description.reference,
            files=hashed.result(),
            folder=str(layout.root),
            options=recorded_options(check, checker.suite),
        )
