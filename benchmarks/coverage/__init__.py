"""Exports and verifies a small random model of many transformers model types."""
