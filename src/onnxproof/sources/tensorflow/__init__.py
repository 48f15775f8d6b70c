"""Keras models and SavedModels as originals."""
