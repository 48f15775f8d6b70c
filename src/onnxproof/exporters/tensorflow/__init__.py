"""From a TensorFlow original to a graph, through tf2onnx."""
