"""Operators that LiteRT runs, with results that contradict the file's own arithmetic."""

import math

from onnxfit.importers.tflite.part import called_operators
from onnxfit.importers.tflite.schema.model import Model, Operator

_PRODUCTS = {"MUL", "BATCH_MATMUL", "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"}
_SUMS = {"ADD", "SUB", "MEAN", "SUM"}
_LARGEST_RESCALE = 2.0**15
"""Its kernels shift a product of two bytes left by this factor's exponent, within 32 bits."""


def why_miscomputed(model: Model, operator: Operator) -> str | None:
    """Say why LiteRT's results are no reference for an operator, if they are not."""
    for inner in called_operators(model, [operator]):
        scales = [t.quantization.scale for t in inner.inputs[:2] if t and t.quantization]
        if inner.name == "BATCH_MATMUL" and len(scales) == 2 and scales[1].ndim:
            return "LiteRT gives all zeros for a quantised BATCH_MATMUL with per-channel weights"
        result = inner.outputs[0].quantization if inner.name in _PRODUCTS | _SUMS else None
        if scales and result:
            step = (math.prod if inner.name in _PRODUCTS else max)(float(s.max()) for s in scales)
            if step > _LARGEST_RESCALE * (own := float(result.scale.min())):
                return (
                    f"LiteRT's {inner.name} overflows where its result has a scale like {own:.0e}"
                )
    return None
