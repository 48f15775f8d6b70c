"""Quantisation: a graph's layers, how each is rounded and stored, and the search for those that need more bits."""
