"""An ONNX model as the original: on ONNX Runtime's CPU provider, with optimisation off.

Its noise comes from a copy in which inputs and results change in their last bits at random, as rounding changes them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from onnxproof.cases.build import shape_of
from onnxproof.cases.input_search import InputSearch, with_axes
from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Arrays, Case, RawBatch
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.options import LoadOptions
from onnxproof.core.signature import Output
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.inspection import lookup_tables
from onnxproof.graphs.stepper import Stepper
from onnxproof.runtimes.linked_model import load_linked
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.sources.onnx.interface import declared_signature, guesses, kind_of, with_limits, with_work
from onnxproof.sources.onnx.usage import SideFiles, Usage
from onnxproof.sources.original import Description, Original
from onnxproof.targets.discovery import bundle_among, bundle_around

_FLOAT, _FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
# float64 is left alone: its rounding is far below the least noise that any output is granted.
_EPSILON: dict[int, float] = {_FLOAT: float(np.finfo(np.float32).eps), _FLOAT16: float(np.finfo(np.float16).eps) / 2}
_RUNTIME_TYPES = {"tensor(float)": _FLOAT, "tensor(float16)": _FLOAT16}
_EXACT = frozenset(
    "Abs Ceil Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Floor Gather "  # noqa: SIM905
    "GatherElements GatherND GlobalMaxPool Identity If Loop Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape "
    "Round Scan ScatterElements ScatterND Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze "
    "Where".split()
)
# A long sum rounds at every term, and each runtime adds in an order of its own.
_SUMMING = ("MatMul", "Gemm", "Conv", "Einsum", "Reduce", "Pool", "CumSum", "Attention", "LSTM", "GRU", "RNN", "FT")
_SUMMING_ULPS = 3
_FIRST_OPSET_WITH_WHERE = 9


def read_original(checkpoint: Checkpoint) -> Bundle:
    """One set of its graphs. A fault in them is no verdict on the candidate, so it is never a GraphError."""
    folder, files = checkpoint.folder, checkpoint.weights
    assert folder
    found = bundle_around(folder, (), files[0]) if len(files) == 1 else bundle_among(folder, files, checkpoint.source)
    bundle = Bundle(found.root, (max(found.sets, key=lambda each: len(each.paths)),))
    if bundle.fault:
        raise OnnxproofError(f"The original is unusable: {bundle.fault}") from bundle.fault
    return bundle


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> "OnnxOriginal":
    return OnnxOriginal(checkpoint, options.shapes, options.input_shapes)


class OnnxOriginal(Original):
    """`flags` are sizes by flag, such as `sequence_length`, and `given` the shapes of --input-shapes."""

    def __init__(self, checkpoint: Checkpoint, flags: Mapping[str, int], given: Mapping[str, Sequence[int]]) -> None:
        bundle = read_original(checkpoint)
        self._graphs = bundle.graphs
        self._source, self._flags, self._given = checkpoint.source, flags, given
        self._usages = {graph.path: Usage(graph) for graph in self._graphs}
        files = bundle.sets[0].files
        first, encoder = self._usages[files["first"]], self._usages.get(files.get("encoder", Path()))
        self._side, self._main = SideFiles(files["first"]), encoder or first
        declared = declared_signature(first, encoder, checkpoint.task, self._side, given)
        bound = bind_candidate(bundle, declared)
        if not bound.runnable:
            raise OnnxproofError(f"The original is unusable: {bound.findings[0].message} Give a complete export.")
        self._declared, self.program = bound.signature, bound.programs[0]
        if declared.decoding:  # a candidate may have a cache where the original runs the whole sequence again
            self._declared = replace(self._declared, decoding=declared.decoding)

    def describe(self) -> Description:
        declared, stepper = self._declared, self._plain
        trials = InputSearch(declared, lambda case: next(stepper.run(case)))
        open_axes = list(declared.dynamic_axes)
        usual = self._accepted_sizes(trials, open_axes)
        signature = with_axes(trials, usual, open_axes, kind_of)
        signature = replace(signature, outputs=self._outputs(trials.result(usual) or {}, usual))
        usages = [self._usages[stage.graph.path] for stage in self.program.opening_stages]
        tables = {size for usage in usages for size in usage.position_tables()}
        signature = with_limits(with_work(signature, usages, self._side), trials, tables, self._side)
        notes = [
            f"The original declares {name} open, but took no other size than {axis.size}."
            for name, axis in signature.axes.items()
            if name in open_axes and not axis.dynamic
        ]
        reference = f"{self.program.name} on ONNX Runtime's CPU provider, with optimisation off"
        return Description(signature, reference, tuple(notes))

    def run(self, case: Case) -> Iterator[Arrays]:
        return self._plain.run(case)

    def run_perturbed(self, case: Case, draw: int) -> Iterator[Arrays]:
        return self._perturbed.run(replace(case, fresh=True))

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        specs = {spec.name: spec for spec in self._declared.inputs}
        tokens = specs.get("input_ids")
        if tokens is None or tokens.vocabulary is None or len(tokens.shape) != 2:
            return None
        arrays = self._side.encode(batch, tokens.vocabulary.pad)
        return {name: array for name, array in arrays.items() if name in specs} if arrays else None

    def token_tables(self) -> Mapping[str, Array]:
        return {f"{table.path}@{table.offset}": table.mapped() for table in lookup_tables(self._graphs)}

    @cached_property
    def _plain(self) -> Stepper:
        problem = f"ONNX Runtime cannot load the original, {self._source}"
        stepper = Stepper(partial(OnnxRuntimeSession, optimised=False))
        return self._opened(stepper, problem, "Give a graph that it runs on the CPU.")

    @cached_property
    def _perturbed(self) -> Stepper:
        problem = f"The rounding noise of {self._source} cannot be measured"  # without it, every limit is too tight
        return self._opened(Stepper(open_perturbed), problem, "Set the limit yourself, with --atol or --rtol.")

    def _opened(self, stepper: Stepper, problem: str, advice: str) -> Stepper:
        try:
            stepper.open(self.program)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise OnnxproofError(f"{problem}: {first_line(error).rstrip('.')}. {advice}") from error
        return stepper

    def _accepted_sizes(self, trials: InputSearch, open_axes: list[str]) -> dict[str, int]:
        declared = self._declared
        asked = declared.sizes_of({name: tuple(shape) for name, shape in self._given.items()})
        asked = {axis: size for axis, size in asked.items() if axis in open_axes}
        guessed = partial(guesses, declared.inputs, open_axes, self._main, self._side, self._flags)
        for guess in chain(guessed(), (guess | asked for guess in guessed())):
            if trials.accepts(sizes := declared.usual_sizes | guess):
                return sizes
        shown = {axis: "N" if axis in open_axes else size for axis, size in declared.usual_sizes.items()}
        example = " ".join(
            f"--input-shapes '{spec.name}:[{','.join(str(shown.get(str(axis), axis)) for axis in spec.shape)}]'"
            for spec in declared.inputs
            if set(spec.shape).intersection(open_axes)
        )
        advice = f"Give shapes that it takes: {example}" if open_axes else "Check that it runs by itself."
        nor = ", nor those of --input-shapes" if asked else ""
        raise OnnxproofError(
            f"The original, {self._source}, accepts none of the inputs that were tried{nor} "
            f"({trials.complaint.rstrip('.')}). {advice}"
        )

    def _outputs(self, results: Arrays, sizes: Mapping[str, int]) -> tuple[Output, ...]:
        """Each with the mask that covers its leading axes, if there is one."""
        masks = [spec for spec in self._declared.inputs if spec.role == "mask" and len(spec.shape) == 2]
        outputs = []
        for output in self._declared.outputs:
            result = results[output.name]
            if not isinstance(result, np.ndarray) or result.dtype.kind not in "biuf":
                raise OnnxproofError(
                    f"{self._source} gives {output.name}, which is not a tensor of numbers and cannot be compared. "
                    "Export it with plain tensors as outputs."
                )
            covering = [mask.name for mask in masks if shape_of(mask, sizes) == result.shape[:2]]
            outputs.append(replace(output, mask=covering[0]) if self._is_padded(output, covering) else output)
        return tuple(outputs)

    def _is_padded(self, output: Output, covering: list[str]) -> bool:
        """With two sequences, equal lengths do not say which of them an output follows."""
        if output.name == names.ENCODER_RESULT:
            return bool(covering)
        sequences = sum(spec.role not in ("mask", "segments", "positions") for spec in self._declared.inputs)
        return len(covering) == 1 and sequences == 1


def open_perturbed(path: Path) -> OnnxRuntimeSession:
    """A session of the perturbed copy. Each run draws new noise."""
    content, real_path = _perturbed_model(path)  # apart, so that its protos are freed before the session is made
    return OnnxRuntimeSession(real_path, optimised=False, content=content)


def _perturbed_model(path: Path) -> tuple[bytes, Path]:
    model, real_path = load_linked(path)
    inferred = onnx.shape_inference.infer_shapes(read_graph(path).model)
    graphs = list(zip(all_graphs(model.graph), all_graphs(inferred.graph), strict=True))
    types = [{v.name: v.type.tensor_type.elem_type for v in (*g.input, *g.value_info, *g.output)} for _, g in graphs]
    types[0] |= _types_by_runtime(model, real_path, types[0])
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    if not opset:
        return model.SerializeToString(), real_path
    seeds = np.random.default_rng(0)
    # Inner graphs first, since rebuilding a graph copies the graphs in its nodes.
    for (graph, _), known in reversed(list(zip(graphs, types, strict=True))):
        rebuilt = onnx.GraphProto()
        rebuilt.node.extend(_perturbed_nodes(graph, known, seeds, guarded=opset >= _FIRST_OPSET_WITH_WHERE))
        del graph.node[:]
        graph.node.extend(rebuilt.node)
    return model.SerializeToString(), real_path


def _types_by_runtime(model: onnx.ModelProto, path: Path, known: dict[str, int]) -> dict[str, int]:
    """The float types that ONNX cannot infer, behind ONNX Runtime's own operators. It tells those of any output."""
    unknown = [name for node in model.graph.node for name in node.output if name and name not in known]
    if not unknown:
        return {}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in unknown)
    found = OnnxRuntimeSession(path, optimised=False, content=model.SerializeToString()).output_types
    del model.graph.output[-len(unknown) :]
    return {name: _RUNTIME_TYPES[found[name]] for name in unknown if found[name] in _RUNTIME_TYPES}


def _perturbed_nodes(
    graph: onnx.GraphProto, types: dict[str, int], seeds: np.random.Generator, guarded: bool
) -> Iterator[onnx.NodeProto]:
    weights = {tensor.name for tensor in graph.initializer}
    moved = {v.name: f"{v.name}/moved" for v in graph.input if types[v.name] in _EPSILON and v.name not in weights}
    for name, result in moved.items():
        yield from _jitter(name, result, types[name], 1, seeds, guarded)
    for node in graph.node:
        node.input[:] = [moved.get(name, name) for name in node.input]
        rounded = [] if node.op_type in _EXACT else [name for name in node.output if types.get(name) in _EPSILON]
        node.output[:] = [f"{name}/unmoved" if name in rounded else name for name in node.output]
        yield node
        for name in rounded:
            sums = types[name] == _FLOAT and any(word in node.op_type for word in _SUMMING)
            yield from _jitter(f"{name}/unmoved", name, types[name], _SUMMING_ULPS if sums else 1, seeds, guarded)


def _jitter(
    source: str, result: str, dtype: int, ulps: int, seeds: np.random.Generator, guarded: bool
) -> Iterator[onnx.NodeProto]:
    """The nodes that move `source` by a few ulps. Whole numbers stay, since sizes and masks must remain exact."""
    wide, factor, product, floor, rounded, chosen = (f"{result}/jitter{index}" for index in range(6))
    reach, seed = ulps * _EPSILON[dtype], float(seeds.integers(1, 1 << 24))
    if dtype == _FLOAT:  # every node costs ONNX Runtime about 10 kB, so there are no needless casts
        wide, chosen = source, result
    else:
        yield make_node("Cast", [source], [wide], to=_FLOAT)
    yield make_node("RandomUniformLike", [wide], [factor], low=1 - reach, high=1 + reach, seed=seed)
    yield make_node("Mul", [wide, factor], [product if guarded else chosen])
    if guarded:
        yield make_node("Floor", [wide], [floor])
        yield make_node("Less", [floor, wide], [rounded])
        yield make_node("Where", [rounded, product, wide], [chosen])
    if dtype != _FLOAT:
        yield make_node("Cast", [chosen], [result], to=dtype)
