"""Originals from transformers."""
