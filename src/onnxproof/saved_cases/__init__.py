"""Cases on disk, in ONNX's test-data layout: writing them, and reading them in place of the original."""
