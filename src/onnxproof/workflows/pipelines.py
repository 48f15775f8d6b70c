"""Export and verify for diffusion pipelines: one network after the other, so that only one is in memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core import graph_names as names
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import GraphError, OnnxproofError
from onnxproof.core.folders import files_in
from onnxproof.core.options import ExportOptions, LoadOptions
from onnxproof.core.progress import Progress
from onnxproof.core.report import FileRecord, Report, Untested
from onnxproof.core.tasks import PIPELINE_TASKS, WITH_PAST
from onnxproof.detection.listing import onnx_graphs
from onnxproof.detection.local import entry_names
from onnxproof.detection.pipelines import INDEX_FILE, SAFETY_CHECKER, Network, components, networks_of
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.layout import find_layout
from onnxproof.graphs.stored_precision import stored_precision
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.attempts import Attempt, Attempts
from onnxproof.workflows.checking import Checker, invalid
from onnxproof.workflows.originals import OpenOriginal, open_original
from onnxproof.workflows.pipeline_files import read_index, write_side_files
from onnxproof.workflows.pipeline_outcome import joined_outcome, joined_record
from onnxproof.workflows.publishing import Destination
from onnxproof.workflows.reporting import file_records, make_report, recorded_options

_NO_SAFETY_CHECKER = Untested(what=SAFETY_CHECKER, why="it is not exported, so nothing filters the images")


def require_suited_layout(options: ExportOptions, checkpoint: Checkpoint) -> None:
    if checkpoint.library != "diffusers":
        return
    if options.variants:
        raise OnnxproofError(
            f"{checkpoint.source} is a pipeline, which is exported in float32 only. "
            "Drop --dtype, --quantize and --optimize."
        )
    if options.monolith or options.layout != "optimum":
        flag = "--monolith" if options.monolith else f"--layout {options.layout}"
        raise OnnxproofError(f"A pipeline has one layout, with a folder for each network. Drop {flag}.")


class Pipeline:
    def __init__(
        self, model: object, checkpoint: Checkpoint, load: LoadOptions, check: CheckOptions, progress: Progress
    ) -> None:
        self._model, self._checkpoint, self._load, self._check = model, checkpoint, load, check
        self._progress = progress
        self._index = read_index(model, checkpoint)
        self._networks = networks_of(self._index, checkpoint.source)
        self._references: dict[str, str] = {}
        _refuse_unsuited_options(checkpoint, load, check, self._networks)

    def export(self, destination: Destination, options: ExportOptions) -> Report:
        staging = destination.staging
        write_side_files(self._model, self._checkpoint, self._networks, staging)
        for network in self._networks:
            destination.require_no_conflict(network.name)
        attempts = {each.name: self._export(each, staging / each.name, options) for each in self._networks}
        files = [
            record.model_copy(update={"path": f"{part}/{record.path}"})
            for part, attempt in attempts.items()
            for record in attempt.files
        ]
        hashed = {staging / record.path for record in files}
        files += file_records(staging, set(files_in(staging)) - hashed)
        record = joined_record({part: attempt.record for part, attempt in attempts.items()})
        outcomes = {part: attempt.outcome for part, attempt in attempts.items()}
        return destination.publish(self._report(outcomes, files, export=record))

    def verify(self, root: Path) -> Report:
        outcomes, paths = {}, []
        for network in self._networks:
            folder = root / network.name
            try:
                if not onnx_graphs(tuple(entry_names(folder))):
                    raise GraphError(f"{folder / names.MODEL_FILE} is missing, and the pipeline needs it.")
                layout = find_layout(folder)
                graphs = [read_graph(path) for path in layout.paths]
            except GraphError as error:
                outcomes[network.name] = invalid(error)
                continue
            paths += [path for each in graphs for path in (each.path, *each.data_files)]
            if (stored := stored_precision(graphs).precision) != "fp32" and self._check.tolerances == Tolerances():
                raise OnnxproofError(
                    f"{folder} is stored in {stored}, and pipelines are held to float32. Set --atol or --rtol."
                )
            with self._opened(network) as (original, check, progress):
                outcomes[network.name] = Checker(original, check, progress).check(
                    layout, original.description.signature
                )
        wanted = [INDEX_FILE, *(f"{network.name}/config.json" for network in self._networks)]
        notes = [f"{file} is missing, and Optimum needs it." for file in wanted if not (root / file).is_file()]
        return self._report(outcomes, file_records(root, paths), notes, folder=str(root))

    def _export(self, network: Network, folder: Path, options: ExportOptions) -> Attempt:
        # A graph that gives every layer's state has no layer that is like another.
        options = replace(options, full_trace=options.full_trace or network.gives_hidden_states)
        with self._opened(network) as (original, check, progress):
            attempts = Attempts(original, folder, folder, options, check, progress)
            signature = original.description.signature
            return attempts.best(signature if options.dynamic_axes else signature.with_fixed(signature.native_sizes))

    @contextmanager
    def _opened(self, network: Network) -> Iterator[tuple[OpenOriginal, CheckOptions, Progress]]:
        def progress(activity: str, done: int | None = None, total: int | None = None) -> None:
            self._progress(f"{network.name}: {activity}", done, total)

        def own(limits: Mapping[str, float]) -> dict[str, float]:
            prefix = f"{network.name}/"
            return {name.removeprefix(prefix): limit for name, limit in limits.items() if name.startswith(prefix)}

        given = self._check.tolerances
        tolerances = replace(given, atol_by_output=own(given.atol_by_output), rtol_by_output=own(given.rtol_by_output))
        weights = tuple(file for file in self._checkpoint.weights if file.startswith(f"{network.component}/"))
        checkpoint, load = replace(self._checkpoint, weights=weights), replace(self._load, part=network.name)
        progress("Loading the model")
        with open_original(self._model, checkpoint, load) as original:
            yield original, replace(self._check, tolerances=tolerances), progress
            self._references[network.name] = original.description.reference

    def _report(
        self, outcomes: Mapping[str, Outcome], files: Sequence[FileRecord], notes: Sequence[str] = (), **fields: Any
    ) -> Report:
        outcome = joined_outcome(outcomes)
        left_out = [_NO_SAFETY_CHECKER] if SAFETY_CHECKER in components(self._index) else []
        outcome = replace(outcome, untested=(*outcome.untested, *left_out), notes=(*outcome.notes, *notes))
        reference = ", ".join(dict.fromkeys(self._references.values()))
        return make_report(
            outcome,
            self._checkpoint,
            f"{reference}, in float32" if reference else None,
            files=tuple(sorted(files, key=lambda record: record.path)),
            options=recorded_options(self._check, None),
            **fields,
        )


def pipeline_folder(onnx: str | os.PathLike[str]) -> Path | None:
    """The folder, if it holds the export of a pipeline."""
    # Path.expanduser raises for an unknown user.
    root = Path(os.path.expanduser(onnx))  # noqa: PTH111
    is_one = os.fspath(onnx) and any(os.path.lexists(root / name) for name in (INDEX_FILE, "unet", "transformer"))
    return root if is_one else None


def _refuse_unsuited_options(
    checkpoint: Checkpoint, load: LoadOptions, check: CheckOptions, networks: Sequence[Network]
) -> None:
    source, parts = checkpoint.source, [network.name for network in networks]
    if checkpoint.task not in (None, *PIPELINE_TASKS) or str(load.task).endswith(WITH_PAST):
        raise OnnxproofError(f"{source} is a diffusion pipeline, which does not serve {load.task}. Leave out --task.")
    if check.given or check.run.names or check.complete:
        raise OnnxproofError(
            f"--inputs, --input-shapes, --val-range, --map and config= are for one network, and {source} has "
            f"{', '.join(parts)}. Drop them, or check one network as a PyTorch module."
        )
    if check.save_cases:
        raise OnnxproofError(f"--save-cases is for one network, and {source} has {', '.join(parts)}. Drop it.")
    for name in (*check.tolerances.atol_by_output, *check.tolerances.rtol_by_output):
        if name.rpartition("/")[0] not in parts:
            raise OnnxproofError(
                f"A tolerance is set for {name!r}. In a pipeline, put the network first, as in "
                f"{parts[0]}/OUTPUT:1e-3. The networks are: {', '.join(parts)}."
            )
