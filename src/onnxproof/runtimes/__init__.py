"""What runs one ONNX graph: ONNX Runtime, OpenVINO, a browser, the reference evaluator, and plug-ins."""
