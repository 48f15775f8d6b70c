"""Originals that are ONNX graphs themselves: a source, run by a runtime."""
