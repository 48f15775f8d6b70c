"""Turns an original into ONNX files: one package for each framework."""
