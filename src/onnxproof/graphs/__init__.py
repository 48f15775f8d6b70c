"""ONNX files: reading them, binding them to an original, and running them as a program."""
