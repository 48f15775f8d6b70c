"""PEFT adapters, on a transformers or sentence-transformers base."""
