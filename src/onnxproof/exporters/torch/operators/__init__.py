"""Operators as the translator gets them: our own, rewrites of the captured graph, and translations."""
