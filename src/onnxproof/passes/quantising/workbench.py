"""Quantises a bundle's graphs and tries the results. It lives in a child process, which rounds one layer at a time."""

import shutil
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxproof.comparison.distance import Sums, sums_of
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.graph_names import DATA_SUFFIX
from onnxproof.core.options import Storage
from onnxproof.core.signature import Signature
from onnxproof.core.wire import LARGEST_FILE, SMALLEST_EXTERNAL
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.passes.quantising.calibration import Activations, with_own_replies
from onnxproof.passes.quantising.forms import Range, Rewriter, activated, is_rounded
from onnxproof.passes.quantising.layers import Layer, Reader, layers_of, load_graph
from onnxproof.passes.quantising.rounding import Grid, Rounded, rounded
from onnxproof.passes.quantising.storage import LayerFacts, grid_of
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.verifier.pairing import pair_up, with_classes_last

Plan = Mapping[str, Storage]  # by layer key
_FEWEST_CALIBRATED_OUTPUTS = 17
_SWITCHES = "quantised_layers"
_JOINING = ("Add", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")  # run in integers between convolutions


class Workbench:
    """`program` is the one that trials run. `folder` is for the codes and all else that is large."""

    def __init__(self, bundle: Bundle, program: Program, signature: Signature, folder: Path) -> None:
        self._program, self._signature, self._folder = program, signature, folder
        self._is_external = {graph.path: bool(graph.data_files) for graph in bundle.graphs}
        self._layers = {path: layers_of(load_graph(path)) for path in bundle.paths}
        self._activations, self._ranges = Activations(folder), dict[str, Range]()
        self._codes: dict[tuple[str, Grid], Rounded] = {}
        self._expected: dict[str, Spooled] = {}
        self._switches: dict[str, int] = {}
        self._switched: Stepper | None = None
        self._on = np.zeros(0, bool)

    def facts(self) -> list[LayerFacts]:
        found = [layer for layers in self._layers.values() for layer in layers.values()]
        copies, facts = Counter(layer.key for layer in found), dict[str, LayerFacts]()
        mixtures = {key: f"{path}:{rows}" for path in self._layers for key, rows in self._mixtures(path).items()}
        for layer in found:
            modules, uses = tuple(filter(None, (each.module for each in layer.readers))), frozenset(layer.uses)
            unit = mixtures.get(layer.key, layer.key)
            known = facts.get(
                layer.key, LayerFacts(layer.key, layer.name, (), uses, layer.values.size, unit, copies[layer.key])
            )
            facts[layer.key] = replace(known, modules=(*known.modules, *modules), uses=known.uses | uses)
        return list(facts.values())

    def with_replies(self, cases: Sequence[Case]) -> list[Case]:
        return with_own_replies(cases, self._program, self._signature)

    def measure_ranges(self, cases: Sequence[Case]) -> dict[str, int]:
        """Returns at how many places each convolution's kernel is applied."""
        # An expert gets few rows or none, so it takes the range of what all of them get.
        wanted = {path: self._inputs(path, ("product", "convolution")) | self._mixtures(path) for path in self._layers}
        for path, layers in self._layers.items():
            shared = ((key, each) for key, layer in layers.items() for each in layer.readers[1:])
            wanted[path] |= {_reading(key, each): _input_name(each) for key, each in shared if each.use != "lookup"}
            graphs = {
                reader.node.graph
                for layer in layers.values()
                for reader in layer.readers
                if reader.use == "convolution"
            }
            makers = (node for graph in graphs for node in graph or () if node.op_type in ("Conv", *_JOINING))
            wanted[path] |= {name: name for node in makers if (name := activated(node).name)}
        self._ranges = self._activations.ranges(self._program, cases, wanted)
        kernels = {key for path in self._layers for key in self._inputs(path, ("convolution",))}
        return {key: prod(shape[2:]) for key, shape in self._activations.shapes.items() if key in kernels}

    def collect_inputs(self, keys: Collection[str], cases: Sequence[Case]) -> None:
        """Keep what those layers are given. A convolution in groups, or with gaps, is rounded without."""
        layers = {key: layer for each in self._layers.values() for key, layer in each.items() if key in keys}
        layers = {key: layer for key, layer in layers.items() if all(map(_reads_whole_patches, layer.readers))}
        inputs = {path: self._inputs(path, ("product", "convolution")) for path in self._layers}
        wanted = {path: {key: each[key] for key in each if key in layers} for path, each in inputs.items()}
        kernels = {key: layer.values.shape[2:] for key, layer in layers.items()}
        self._activations.collect_rows(self._program, cases, wanted, kernels)

    def _inputs(self, path: Path, uses: Collection[str]) -> dict[str, str]:
        readers = ((key, reader) for key, layer in self._layers[path].items() for reader in layer.readers[::-1])
        return {key: _input_name(each) for key, each in readers if each.use in uses}

    def _mixtures(self, path: Path) -> dict[str, str]:
        """For each expert's matrix, the name of the rows that it gets a share of."""
        shared = ((key, layer.readers[0].shared_rows) for key, layer in self._layers[path].items())
        return {key: str(rows.name) for key, rows in shared if rows}

    def round_calibrated(self, key: str, storage: Storage) -> None:
        layer = next(layers[key] for layers in self._layers.values() if key in layers)
        # In a layer as narrow as a router, an audit could not tell calibrated values from wrong ones.
        activations = self._activations.rows(key) if len(layer.matrix) >= _FEWEST_CALIBRATED_OUTPUTS else None
        self._round(layer, grid_of(storage, layer.uses), activations)

    def _round(self, layer: Layer, grid: Grid, activations: Array | None = None) -> None:
        codes = rounded(layer.matrix, grid, activations)
        [on_disk] = Spooled.write([{"codes": codes.codes}], self._folder).output("codes")
        self._codes[layer.key, grid] = replace(codes, codes=on_disk)

    def _store(self, rewriter: Rewriter, layer: Layer, reader: Reader, storage: Storage) -> None:
        if storage == "int8-static" and layer.key not in self._ranges:  # as in a loop's body, which cannot be seen
            storage = "w8"
        if (layer.key, grid := grid_of(storage, layer.uses)) not in self._codes:
            self._round(layer, grid)
        span = self._ranges.get(_reading(layer.key, reader)) or self._ranges.get(layer.key)
        rewriter.store(layer, reader, storage, self._codes[layer.key, grid], span)

    def write(self, plan: Plan, targets: Mapping[Path, Path]) -> None:
        """Write each float32 graph of `targets` as the plan has it."""
        for source, target in targets.items():
            model = load_graph(source)
            rewriter = Rewriter(model)
            readers = {each.node: (layer, each) for layer in layers_of(model).values() for each in layer.readers}
            for node in list(model.graph.all_nodes()):
                layer, reader = readers.get(node, (None, None))
                if layer and reader and plan[layer.key] != "float32":
                    self._store(rewriter, layer, reader, plan[layer.key])
                    if reader.use == "convolution" and is_rounded(node.inputs[0]) and plan[layer.key] == "int8-static":
                        rewriter.round_result(node, self._ranges)
                elif node.op_type in _JOINING:
                    rewriter.join_in_integers(node, self._ranges)
            _save(model, target, external=self._is_external[source])

    def damage_of_plan(self, plan: Plan, cases: Sequence[Case]) -> dict[str, Sums]:
        self.write(plan, paths := self._trial_paths())
        return self._damage(Stepper(lambda path: OnnxRuntimeSession(paths[path])).open(self._program), cases)

    def prepare_switches(self, plan: Plan) -> None:
        """Load graphs in which each of the plan's layers is either float32 or quantised, as an input says."""
        self._switches, self._on = {key: index for index, key in enumerate(plan)}, np.zeros(len(plan), bool)
        paths = self._trial_paths()
        for source, target in paths.items():
            model = load_graph(source)
            layers, rewriter = layers_of(model), Rewriter(model)
            model.graph.inputs.append(switches := ir.val(_SWITCHES, ir.DataType.BOOL, [len(plan)]))
            for layer in (layers[key] for key in plan if key in layers):
                for reader in layer.readers:
                    self._add_switch(rewriter, layer, reader, plan[layer.key], switches)
            _save(model, target, external=True)
        self._switched = Stepper(lambda path: _Switched(OnnxRuntimeSession(paths[path]), self._on)).open(self._program)

    def _add_switch(
        self, rewriter: Rewriter, layer: Layer, reader: Reader, storage: Storage, switches: ir.Value
    ) -> None:
        node, branches = reader.node, {}
        span = self._ranges.get(str(activated(node).name)) if reader.use == "convolution" else None
        for label in ("then_branch", "else_branch"):
            own = rewriter.new(node, node.op_type, *filter(None, node.inputs))
            own.attributes.update(node.attributes)
            own.domain = node.domain
            last = rewriter.new(node, "Identity", own.outputs[0])
            branches[label] = ir.Graph([], last.outputs, nodes=[own, last], name=label)
            if label == "then_branch":
                self._store(rewriter, layer, replace(reader, node=own), storage)
                if span and storage == "int8-static":
                    rewriter.round_result(own, {str(own.outputs[0].name): span})
        number = rewriter.constant(f"switch_{self._switches[layer.key]}", np.int64(self._switches[layer.key]))
        rewriter.replace(
            node, rewriter.before(node, "If", rewriter.before(node, "Gather", switches, number), **branches)
        )

    def damage_of_layers(self, keys: Collection[str], cases: Sequence[Case]) -> dict[str, Sums]:
        """With those layers alone quantised."""
        assert self._switched
        self._on[:] = [key in keys for key in self._switches]
        return self._damage(self._switched, cases)

    def expect(self, cases: Sequence[Case]) -> int:
        """Keep the float32 graph's results. Returns the fewest rows that any output has in them."""
        stepper = Stepper(OnnxRuntimeSession).open(self._program)
        self._expected |= {case.name: Spooled.write(stepper.run(case), self._folder) for case in cases}
        results = (
            [x for case in cases for x in self._expected[case.name].output(each.name)]
            for each in self._signature.outputs
        )
        return min(sum(prod(each.shape[:-1]) for each in arrays) for arrays in results)

    def _damage(self, stepper: Stepper, cases: Sequence[Case]) -> dict[str, Sums]:
        """How far each float output is from the float32 graph's."""
        signature, totals = self._signature, dict[str, Sums]()
        for case in cases:
            actual = Spooled(tuple({**step} for step in stepper.run(replace(case, fresh=True))))
            for output in signature.outputs:
                kind, pairs = (
                    signature.kind_of(output),
                    pair_up(signature, case, output, actual, self._expected[case.name]),
                )
                if pairs and all(
                    each.desired.dtype.kind == "f" and each.actual.shape == each.desired.shape for each in pairs
                ):
                    sums = sums_of(with_classes_last(pairs, kind), are_scores=kind in ("scores", "pixel_scores"))
                    totals[output.name] = totals.get(output.name, Sums()) + sums
        return totals

    def _trial_paths(self) -> dict[Path, Path]:
        """Where the next trial's graphs go. Each trial's take the place of the last one's, in memory and on disk."""
        self._switched, folder = None, self._folder / "trial"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return {graph.path: folder / f"{index}.onnx" for index, graph in enumerate(self._program.graphs)}


class _Switched:
    def __init__(self, session: OnnxRuntimeSession, switches: Array) -> None:
        self._session, self._switches = session, switches

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        return self._session.run(outputs, feeds | {_SWITCHES: self._switches})


def _input_name(reader: Reader) -> str:
    return str((value := reader.node.inputs[0]) and value.name)


def _reading(key: str, reader: Reader) -> str:
    """One use of a shared layer, whose input has a range of its own."""
    return f"{key}:{_input_name(reader)}"


def _reads_whole_patches(reader: Reader) -> bool:
    settings = reader.node.attributes
    return settings.get_int("group", 1) == 1 and set(settings.get_ints("dilations", (1,))) == {1}


def _save(model: ir.Model, path: Path, *, external: bool) -> None:
    RemoveUnusedNodesPass()(model)
    size = sum(
        each.const_value.nbytes for graph in model.graphs() for each in graph.initializers.values() if each.const_value
    )
    data = path.with_name(path.name + DATA_SUFFIX)
    data.unlink(missing_ok=True)
    external_data = data.name if external or size > LARGEST_FILE else None
    ir.save(model, path, format="protobuf", external_data=external_data, size_threshold_bytes=SMALLEST_EXTERNAL)
