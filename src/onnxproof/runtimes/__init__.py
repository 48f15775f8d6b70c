"""What runs one ONNX graph: ONNX Runtime, OpenVINO, the reference evaluator, and plug-ins."""
