"""sentence-transformers models: embedders and cross-encoders."""
