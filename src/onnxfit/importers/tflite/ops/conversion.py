"""Changes of type. The translator brings each result to its tensor's type, so most do nothing."""

from __future__ import annotations

import math

import numpy as np

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin


@builtin("QUANTIZE", "DEQUANTIZE")
def same_numbers(b: Context, x: Value) -> Value:
    return x


@builtin("CAST", "DENSIFY", stored=True)
def same_stored_values(b: Context, x: Value) -> Value:
    """Sparse constants read as dense. A cast knows nothing of scales, on either side."""
    return b.cast(x, b.output.dtype)


@builtin("FAKE_QUANT")
def fake_quant(b: Context, x: Value, *, min: float, max: float, num_bits: int) -> Value:
    """Round to a grid, which is moved so that zero lies on it."""
    last = 2**num_bits - 1
    step = (np.float32(max) - np.float32(min)) / np.float32(last)
    zero = math.floor(np.clip(-np.float32(min) / step, 0, last) + 0.5)
    low, high = np.float32(-zero) * step, np.float32(last - zero) * step
    steps = b.Floor(b.Add(b.Mul(b.Sub(b.Clip(x, low, high), low), 1 / step), 0.5))
    return b.Add(b.Mul(steps, step), low)
