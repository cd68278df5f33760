"""Spelling a model in the way that ONNX Runtime's CPU provider runs fastest."""
