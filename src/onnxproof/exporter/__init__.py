"""Capture, translate and write the graphs."""
