"""The candidates: ONNX files and what runs them."""
