"""Read a source of any format into one ONNX graph."""
