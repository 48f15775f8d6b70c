"""A Keras model or a SavedModel as the original, run by TensorFlow on the CPU."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import tensorflow as tf

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.sources.original import Description, Original
from onnxproof.sources.tensorflow.network import TensorFlowModel, TensorFunction, jittered
from onnxproof.sources.tensorflow.sizes import find_signature


class TensorFlowOriginal(Original):
    """`flags` are sizes by flag, such as `sequence_length`."""

    def __init__(self, network: TensorFlowModel, checkpoint: Checkpoint, flags: Mapping[str, int]) -> None:
        self.network, self.source = network, checkpoint.source
        self._task, self._flags = checkpoint.task, flags
        self._unusable: OnnxproofError | None = None

    def describe(self) -> Description:
        return self._description

    @cached_property
    def _description(self) -> Description:
        try:
            signature = find_signature(self.network, self.results, self._task, self._flags, self.source)
        except OnnxproofError as error:  # trials take every error for a refusal of their sizes
            raise self._unusable or error from None
        declared = {port.name: port.shape for port in self.network.ports}
        fixed = {
            str(axis): signature.axes[str(axis)].size
            for spec in signature.inputs
            for axis, size in zip(spec.shape, declared[spec.name], strict=True)
            if size is None and axis not in signature.dynamic_axes
        }
        notes = [f"The original leaves {axis} open, but took no other size than {fixed[axis]}." for axis in fixed]
        return Description(signature, self.network.description, tuple(notes))

    def results(self, case: Case, call: TensorFunction | None = None) -> Arrays:
        with tf.device("/CPU:0"):
            tensors = [tf.constant(case.inputs[port.name], port.dtype) for port in self.network.ports]
            try:
                return {name: np.asarray(value) for name, value in (call or self.network.call)(tensors).items()}
            except OnnxproofError as error:
                self._unusable = error
                raise

    def run(self, case: Case) -> Iterator[Arrays]:
        yield self.results(case)

    def run_perturbed(self, case: Case, draw: int) -> Iterator[Arrays]:
        jitter = partial(jittered, epsilon=self.network.epsilon, generator=np.random.default_rng(draw))
        inputs = {name: jitter(array) for name, array in case.inputs.items()}
        with self.network.with_changed_weights(jitter) as call:
            results = self.results(replace(case, inputs=inputs), call)
        yield results

    def token_tables(self) -> Mapping[str, Array]:
        sizes = {spec.vocabulary.size for spec in self.describe().signature.inputs if spec.vocabulary}
        tables = [each for each in self.network.weights if len(each.shape) == 2 and each.shape[0] in sizes]
        return {f"table {index}": table.numpy() for index, table in enumerate(tables)}
