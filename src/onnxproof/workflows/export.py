"""Export: detect, load, build and check each network, and publish."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import files_in
from onnxproof.core.options import ExportOptions, LoadOptions, Variant
from onnxproof.core.report import FAILING_CASES, Report
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import TASKS, asks_for_cache
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.passes.quantising.samples import require_usable
from onnxproof.processes.limits import time_limit
from onnxproof.processes.messages import reported_as
from onnxproof.runtimes.readiness import ready_to_run
from onnxproof.runtimes.registry import choose_runtimes
from onnxproof.saved_cases.saver import CaseSaver, saving_cases
from onnxproof.sources.network import Network, Source
from onnxproof.sources.opening import is_plain, obtain, source_of_model
from onnxproof.targets.table import Target, target_named
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.building import Builder
from onnxproof.workflows.publishing import Destination
from onnxproof.workflows.reporting import RunRecord
from onnxproof.workflows.side_files import start_side_check

_COPIES_IN_SPLIT_GRAPHS = 2  # the encoder is written once, and the decoder three times
_SHARE_OF_FLOAT32 = {"fp32": 1, "approximate": 1, "fp16": 0.5, "bf16": 0.5, "int8": 0.25, "q4": 0.125}


@dataclass(frozen=True)
class Origin:
    """The original, and what there is of its export already: each network's `graphs`, and `side_files` by name."""

    source: Source
    graphs: Mapping[str, Bundle] = field(default_factory=dict)
    side_files: Mapping[str, Path] = field(default_factory=dict)

    def write_side_files(self, folder: Path) -> None:
        if not self.side_files:
            self.source.write_side_files(folder)
        for name, path in self.side_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def export_model(
    model: object, output: Path, options: ExportOptions, load: LoadOptions, check: CheckOptions, progress: Progress
) -> Report:
    """Export, verify and publish. A failure is returned, not raised."""
    _refuse_contradictions(model, options, load, check)

    def origin() -> Origin:
        return Origin(source_of_model(model, obtain(model, load, progress), load, check.given.read()))

    return build_and_publish(origin, output, options, check, progress)


def build_and_publish(
    find_origin: Callable[[], Origin], output: Path, options: ExportOptions, check: CheckOptions, progress: Progress
) -> Report:
    """`find_origin` may fetch a model, so it is called only when all else is in order."""
    target = target_named(options.layout)
    for runtime in choose_runtimes(check.run):
        if runtime.generates and not target.own_config:
            raise OnnxproofError(f"--runtime {runtime.name} loads only its own layout. Add --layout {runtime.name}.")
    check.given.read()
    if options.calibration is not None:
        require_usable(options.calibration, check.given)
    with ExitStack() as stack:
        stack.enter_context(time_limit(check.timeout))
        check.limits.require_use([each.precision for each in options.variants if options.verify])
        stack.enter_context(ready_to_run(check.run, [Variant(dtype=each.half).precision for each in options.variants]))
        all_cases = stack.enter_context(saving_cases(check.save_cases))
        destination = stack.enter_context(Destination(output, options.overwrite))
        destination.require_no_conflict(target.graph_folder)
        origin, staging = find_origin(), destination.staging
        source = origin.source
        destination.spare(path for bundle in origin.graphs.values() for path in bundle.files)
        if options.monolith and source.has_several_networks:
            raise OnnxproofError(f"{source.checkpoint.source} has a folder for each network. Drop --monolith.")
        run = stack.enter_context(RunRecord(source, staging, check, progress))
        destination.require_room(sum(_room(each.weight_bytes, options, target) for each in source.networks))
        origin.write_side_files(staging)
        for network in source.networks:
            _require_place(network, destination, target)
        failing_cases = CaseSaver(staging / FAILING_CASES, only_failing=True)
        for network in source.networks:
            _export_network(origin, network, destination, options, run, (all_cases, failing_cases))
        run.notes += [*all_cases.settle(source.networks), *failing_cases.settle(source.networks)]
        failing_cases.finish(staging / FAILING_CASES, staging, staging)
        report = destination.publish(run.report(files_in(staging)))
        if check.save_cases and report.folder:
            all_cases.finish(check.save_cases, staging, Path(report.folder))
        return report


def _export_network(
    origin: Origin,
    network: Network,
    destination: Destination,
    options: ExportOptions,
    run: RunRecord,
    savers: Iterable[CaseSaver],
) -> None:
    """One network is loaded at a time, and its cases are saved before it is closed."""
    target, folder = target_named(options.layout), destination.staging / network.name
    with run.opened(network) as (opened, check):
        builder = Builder(opened, folder, options, check, run, origin.graphs.get(network.name))
        if not origin.side_files:
            with reported_as("Writing the side files"):
                opened.reference.call(methodcaller("complete_side_files", folder))
        if not run.has_checks:  # later, a refusal would discard finished work, which publishing keeps
            destination.require_room(_room(network.weight_bytes, options, target, opened.description.signature))
            _require_place(network, destination, target)
        made = list(builder.checks(target))
        replaced = [made.pop(0)[0]] if len(made) > 1 and not target.side_by_side else []
        for saver in savers:
            saver.save(made, run.progress_of(network))
        checks = [*replaced, *(checked for checked, _ in made)]
        if options.verify:
            checks[0] = start_side_check(origin.source, opened, [destination.staging], check)(checks[0])
        for index, checked in enumerate(checks):
            run.add(opened, checked, builder.suites.latest, has_files=index >= len(replaced))


def _require_place(network: Network, destination: Destination, target: Target) -> None:
    """Refuse, before the slow work, a layout or OUTPUT that cannot take a network's graphs or side files."""
    if (task := TASKS.get(network.checkpoint.task or "")) and task.media:
        target.admit_multimodal(destination.staging / network.name)
    target.complete(destination.staging / network.name)
    destination.require_no_conflict(Path(network.name, target.graph_folder).as_posix())


def _room(weight_bytes: int, options: ExportOptions, target: Target, signature: Signature | None = None) -> int:
    """About the least that the files of a network will take. The signature tells more, once it is known."""
    is_split = signature and signature.decoding and signature.decoding.has_encoder and not options.monolith
    float32 = weight_bytes * (_COPIES_IN_SPLIT_GRAPHS if is_split and options.dynamic_axes else 1)
    shares = [_SHARE_OF_FLOAT32[each.precision] for each in options.variants if target.side_by_side]
    return int(float32 * (1 + sum(shares)))


def _refuse_contradictions(model: object, options: ExportOptions, load: LoadOptions, check: CheckOptions) -> None:
    needs_files = check.given.files and is_plain(model)  # as its samples
    if check.given and not options.verify and not needs_files:
        raise OnnxproofError(
            "--inputs, --input-shapes and --val-range are for the verification, which --no-verify turns off. "
            "Drop either."
        )
    if check.save_cases and not options.verify:
        raise OnnxproofError(
            "--save-cases saves the cases of the verification, which --no-verify turns off. Drop either."
        )
    if asks_for_cache(load.task) and (options.monolith or not options.dynamic_axes):
        flag = "--monolith" if options.monolith else "--no-dynamic-axes"
        raise OnnxproofError(
            f"{flag} gives a graph without a cache, and the task {load.task} asks for one. Drop either."
        )
