"""Fusions that ONNX Runtime's optimiser misses, found by what a graph computes."""
