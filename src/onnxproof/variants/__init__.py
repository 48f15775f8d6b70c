"""Smaller and faster forms of verified float32 graphs, made with ONNX Runtime's tools."""
