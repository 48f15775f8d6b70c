"""Exports common layers and functions of PyTorch, one at a time, at free sizes."""
