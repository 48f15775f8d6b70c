"""The exporters, by the name that a network's backend gives."""

from onnxproof.exporters.exporter import Exporter
from onnxproof.exporters.tensorflow.exporter import TensorFlowExporter
from onnxproof.exporters.torch.exporter import TorchExporter

EXPORTERS: dict[str | None, type[Exporter]] = {"torch": TorchExporter, "tensorflow": TensorFlowExporter}
