"""Real arithmetic that TFLite has no builtin for."""

from __future__ import annotations

import numpy as np

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import Context, Value


@flex("Erf", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
@flex("Reciprocal", "Softplus", "Softsign", "Selu", "IsInf")
def same_name(b: Context, x: Value) -> Value:
    return b.op(b.operator.name.removeprefix("Flex"), x)


@flex("Erfc")
def erfc(b: Context, x: Value) -> Value:
    return b.Sub(1, b.Erf(x))


@flex("Einsum")
def einsum(b: Context, *operands: Value, equation: str) -> Value:
    return b.Einsum(*operands, equation=equation)


@flex("Identity", "EnsureShape", "CheckNumerics", "CheckNumericsV2", "StopGradient")
def identity(b: Context, x: Value) -> Value:
    return x


@flex("BiasAdd")
def bias_add(b: Context, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    spatial = list(range(1, b.rank(x) - 1)) if data_format == "NCHW" else []
    return b.Add(x, b.Unsqueeze(bias, axes=spatial) if spatial else bias)


@flex("IsNan")
def is_nan(b: Context, x: Value) -> Value:
    return b.IsNaN(x)


@flex("MatrixBandPart")
def band_part(b: Context, x: Value, below: Value, above: Value) -> Value:
    """A negative count keeps the whole triangle."""
    for count, upper in ((b.int64(below), 1), (b.int64(above), 0)):
        diagonals = b.Where(b.Less(count, 0), np.int64(2**31), count)
        x = b.Trilu(x, b.Neg(diagonals) if upper else diagonals, upper=upper)
    return x


@flex("Roll")
def roll(b: Context, x: Value, shifts: Value, axes: Value) -> Value:
    for index, axis in enumerate(np.ravel(b.static(axes, "axes"))):
        along = int(axis) % (b.rank(x) - b.output.is_complex)
        size = b.Squeeze(b.sizes(x, along, along + 1))
        shift = b.Gather(b.vector(shifts), np.int64(index))
        x = b.Gather(x, b.Mod(b.Sub(b.Range(0, size, 1), shift), size), axis=along)
    return x
