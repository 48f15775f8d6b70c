"""Layers that carry a state from token to token: as operators while they are traced, and then as ONNX nodes."""
