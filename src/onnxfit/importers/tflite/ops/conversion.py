"""Changes of type. The translator brings each result to its tensor's type, so most do nothing."""

from typing import Any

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
    return rounded_to_grid(b, x, np.float32(min), np.float32(max), 0, 2**num_bits - 1)


def rounded_to_grid(b: Context, x: Value, least: Any, most: Any, first: int, last: int) -> Value:
    """Round to the steps ``first`` to ``last`` of a range, which is moved so that 0 is a step."""
    step = (most - least) / np.float32(last - first)
    zero = np.floor(np.clip(np.float32(first) - least / step, first, last) + np.float32(0.5))
    low, high = (np.float32(first) - zero) * step, (np.float32(last) - zero) * step
    inside = b.Max(b.Min(x, high), low) if np.ndim(step) else b.Clip(x, low, high)
    steps = b.Floor(b.Add(b.Mul(b.Sub(inside, low), 1 / step), 0.5))
    return b.Add(b.Mul(steps, step), low)
