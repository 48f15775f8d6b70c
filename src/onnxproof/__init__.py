"""Export a model to ONNX and show, with evidence, that the export behaves like the original."""
