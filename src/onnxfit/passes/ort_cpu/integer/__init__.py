"""Rewrites for ONNX Runtime's int8 kernels."""
