"""Rewrites of a float32 graph: optimisation, quantisation and half precision."""
