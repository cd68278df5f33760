"""ONNX Runtime's CPU provider."""

from __future__ import annotations


class OnnxRuntime:
    pass
