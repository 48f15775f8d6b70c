"""An ONNX model as the original: on ONNX Runtime's CPU provider, with optimisation off."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np

from onnxproof.cases.build import build_case, shape_of
from onnxproof.cases.fit import by_input_name
from onnxproof.cases.input_search import InputSearch, with_axes
from onnxproof.cases.probes import USUAL, Probe
from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Arrays, ArraySample, Case, RawBatch
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained, first_line
from onnxproof.core.options import LoadOptions
from onnxproof.core.report import Untested
from onnxproof.core.signature import Output, Signature
from onnxproof.core.text import some_of
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.inspection import default_inputs, lookup_tables, random_nodes
from onnxproof.graphs.stepper import Stepper
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.session import UnreadError, UnsupportedError
from onnxproof.sources.onnx.interface import declared_signature, guesses, kind_of, with_limits, with_work
from onnxproof.sources.onnx.perturbation import open_perturbed
from onnxproof.sources.onnx.samples import given_cases, made_up_cases, signature_of, takes_probes, variations
from onnxproof.sources.onnx.usage import SideFiles, Usage
from onnxproof.sources.onnx.weights import weights_of
from onnxproof.sources.original import Description, Original
from onnxproof.sources.weights import Weight
from onnxproof.targets.discovery import bundle_among, bundle_around

_DRAWS_TRIED = 4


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
    return OnnxOriginal(checkpoint, options.shapes, options.input_shapes, options.module.file_samples)


class OnnxOriginal(Original):
    """`flags` are sizes by flag, such as `sequence_length`, `given` is --input-shapes, and `samples` --inputs."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        flags: Mapping[str, int],
        given: Mapping[str, Sequence[int]],
        samples: Sequence[ArraySample] = (),
    ) -> None:
        bundle = read_original(checkpoint)
        self._graphs = bundle.graphs
        self._source, self._flags, self._given = checkpoint.source, flags, given
        self._usages = {graph.path: Usage(graph) for graph in self._graphs}
        files = bundle.sets[0].files
        if "embedding" in files:
            raise OnnxproofError(
                f"The graphs beside {files['embedding']} do not say how they fit together, so they cannot be the "
                "original. Give the checkpoint that they came from; for compress, as --original MODEL."
            )
        first, encoder = self._usages[files["first"]], self._usages.get(files.get("encoder", Path()))
        self._side, self._main = SideFiles(files["first"]), encoder or first
        declared = declared_signature(first, encoder, checkpoint.task, self._side, given)
        self._samples = () if encoder or declared.decoding else samples
        self._takes_probes = bool(encoder or declared.decoding) or takes_probes(first.graph)
        if self._samples:  # they show the rank of an input that declares none
            declared = declared_signature(
                first, None, checkpoint.task, self._side, self._shapes_in(declared) | {**given}
            )
        if not self._takes_probes:
            declared = signature_of(first.graph, checkpoint.task, {})
        bound = bind_candidate(bundle, declared)
        if not bound.runnable:
            raise OnnxproofError(f"The original is unusable: {bound.findings[0].message} Give a complete export.")
        self._declared, self.program = bound.signature, bound.programs[0]
        if declared.decoding:  # a candidate may have a cache where the original runs the whole sequence again
            self._declared = replace(self._declared, decoding=declared.decoding)

    def describe(self) -> Description:
        declared, stepper = self._declared, self._plain
        if not self._takes_probes:
            return self._described_by_cases("no probe has its types or its empty inputs")
        limits: list[UnsupportedError] = []

        def run(case: Case) -> Arrays:
            try:
                return next(stepper.run(case))
            except UnsupportedError as error:
                limits.append(error)
                raise

        trials = InputSearch(declared, run)
        open_axes = list(declared.dynamic_axes)
        usual = self._accepted_sizes(trials, open_axes)
        if usual is None and self._samples:
            return self._described_by_cases("the original takes none that were generated")
        if usual is None:
            raise limits[0] if limits else self._takes_none(trials.complaint, open_axes)
        signature = with_axes(trials, usual, open_axes, kind_of)
        signature = replace(signature, outputs=self._outputs(trials.result(usual) or {}, usual))
        if self._samples and not self._takes_drawn_values(signature):
            return self._described_by_cases("the original refuses some that were generated")
        usages = [self._usages[stage.graph.path] for stage in self.program.opening_stages]
        tables = {size for usage in usages for size in usage.position_tables()}
        signature = with_limits(with_work(signature, usages, self._side), trials, tables, self._side)
        notes = [
            f"The original declares {name} open, but took no other size than {axis.size}."
            for name, axis in signature.axes.items()
            if name in open_axes and not axis.dynamic
        ]
        return self._description(signature, notes)

    def _description(self, signature: Signature, notes: Sequence[str] = ()) -> Description:
        if drawing := [node for graph in self._graphs for node in random_nodes(graph)]:
            notes = [*notes, f"The original draws random numbers: {some_of(drawing)}."]
        return Description(
            signature,
            f"{self.program.name} on ONNX Runtime's CPU provider, with optimisation off",
            tuple(notes),
            default_inputs=tuple(dict.fromkeys(name for graph in self._graphs for name in default_inputs(graph))),
        )

    def _described_by_cases(self, why: str) -> Description:
        """For a graph that the probes cannot feed: the user's samples, and whatever else of our own it takes."""
        graph = self._main.graph
        given = given_cases(graph, self._declared, self._samples)
        made_up = () if self._takes_probes else made_up_cases(self._main)
        tried = {case.name: (case, self._objection(case)) for case in (*variations(given), *made_up)}
        own = [case for case, objection in tried.values() if objection is None]
        if not given and not own:
            raise self._takes_none(next((each for _, each in tried.values() if each), "it cannot be made up"), [])
        description = self._description(signature_of(graph, self._declared.task, [*given, *own][0].shapes))
        what = f"inputs unlike {'yours' if given else 'a few small ones that were made up'}, such as other sizes"
        untested = (Untested(what=what, why=why),)
        return replace(description, samples=tuple(given), own_cases=tuple(own), untested=untested)

    def _objection(self, case: Case) -> str | None:
        """Why a case gives no evidence, if it does not."""
        try:
            results = next(self._plain.run(case)).values()
        except UnsupportedError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            return first_line(error)
        is_nan = (each.size and np.isnan(each).all() for each in results if "float" in each.dtype.name)
        return "an output is NaN" if any(is_nan) else None

    def _takes_drawn_values(self, signature: Signature) -> bool:
        """One lucky draw says little of integers, which may be sizes or axes that must suit the other inputs."""
        has_integers = any(spec.role == "values" and "float" not in spec.dtype for spec in signature.inputs)
        seeds = range(_DRAWS_TRIED if has_integers else 1)
        return not any(self._objection(build_case(signature, Probe(USUAL), seed)) for seed in seeds)

    def _shapes_in(self, declared: Signature) -> dict[str, Sequence[int]]:
        """The shapes of the user's first sample."""
        arrays = by_input_name(declared, self._samples[0]) if self._samples else {}
        return {name: array.shape for name, array in arrays.items() if array.size}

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

    def weights(self) -> list[Weight]:
        return weights_of(self._graphs)

    def token_tables(self) -> Mapping[str, Array]:
        return {f"{table.path}@{table.offset}": table.mapped() for table in lookup_tables(self._graphs)}

    @cached_property
    def _plain(self) -> Stepper:
        problem = f"ONNX Runtime cannot load the original, {self._source}"
        try:
            return Stepper(partial(OnnxRuntimeSession, optimised=False)).open(self.program)
        except UnsupportedError as error:
            unread = self._graphs if isinstance(error, UnreadError) else []
            if not (cause := next(filter(None, (graph.invalidity() for graph in unread)), None)):
                raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            cause = first_line(error)
        raise OnnxproofError(f"{problem}: {cause.rstrip('.')}. Give a graph that it runs on the CPU.")

    @cached_property
    def _perturbed(self) -> Stepper:
        problem = f"The rounding noise of {self._source} cannot be measured"  # without it, every limit is too tight
        with explained(problem, "Set the limit yourself, with --atol or --rtol."):
            return Stepper(open_perturbed).open(self.program)

    def _accepted_sizes(self, trials: InputSearch, open_axes: list[str]) -> dict[str, int] | None:
        declared = self._declared
        asked = declared.sizes_of(
            {name: tuple(shape) for name, shape in (self._shapes_in(declared) | {**self._given}).items()}
        )
        asked = {axis: size for axis, size in asked.items() if axis in open_axes}
        guessed = partial(guesses, declared.inputs, open_axes, self._main, self._side, self._flags)
        for guess in chain(guessed(), (guess | asked for guess in guessed())):
            if trials.accepts(sizes := declared.usual_sizes | guess):
                return sizes
        return None

    def _takes_none(self, complaint: str, open_axes: list[str]) -> OnnxproofError:
        declared = self._declared
        shown = {axis: "N" if axis in open_axes else size for axis, size in declared.usual_sizes.items()}
        example = " ".join(
            f"--input-shapes '{spec.name}:[{','.join(str(shown.get(str(axis), axis)) for axis in spec.shape)}]'"
            for spec in declared.inputs
            if set(spec.shape).intersection(open_axes)
        )
        advice = "Give arrays that it takes with --inputs" + (f", or their shapes: {example}" if open_axes else ".")
        nor = ", nor those of --input-shapes" if self._given and open_axes else ""
        return OnnxproofError(
            f"The original, {self._source}, accepts none of the inputs that were tried{nor} "
            f"({complaint.rstrip('.')}). {advice}"
        )

    def _outputs(self, results: Arrays, sizes: Mapping[str, int]) -> tuple[Output, ...]:
        """Each with the mask that covers its leading axes, if there is one."""
        masks = [spec for spec in self._declared.inputs if spec.role == "mask" and len(spec.shape) == 2]
        outputs = []
        for output in self._declared.outputs:
            result = results[output.name]
            covering = [mask.name for mask in masks if shape_of(mask, sizes) == result.shape[:2]]
            outputs.append(replace(output, mask=covering[0]) if self._is_padded(output, covering) else output)
        return tuple(outputs)

    def _is_padded(self, output: Output, covering: list[str]) -> bool:
        """With two sequences, equal lengths do not say which of them an output follows."""
        if output.name == names.ENCODER_RESULT:
            return bool(covering)
        sequences = sum(spec.role not in ("mask", "segments", "positions") for spec in self._declared.inputs)
        return len(covering) == 1 and sequences == 1
