"""Helpers over onnx_ir."""
