"""Operators on the bits of numbers."""

import numpy as np
import onnx_ir as ir

from onnxfit.importers.tflite.context import INT64, Context, Value
from onnxfit.importers.tflite.ops.elementwise import floor_div
from onnxfit.importers.tflite.registry import builtin, renames

renames({"BITWISE_XOR": "BitwiseXor"})


@builtin("RIGHT_SHIFT")
def right_shift(b: Context, x: Value, places: Value) -> Value:
    """ONNX shifts only unsigned types. A division that rounds down also keeps the sign."""
    bits = b.output.dtype.bitwidth
    powers = 1 << np.arange(bits, dtype=np.int64)
    return floor_div(b, b.int64(x), b.Gather(powers, b.Clip(b.int64(places), 0, bits - 1)))


@builtin("BITCAST", stored=True, opset=26)
def bitcast(b: Context, x: Value) -> Value:
    """Between widths, a last axis of the narrower type comes or goes, with the low bytes first."""
    source, target = b.input(0).dtype, b.output.dtype
    if source.bitwidth == target.bitwidth:
        return b.BitCast(x, to=target)
    narrow, wide = sorted((source.bitwidth, target.bitwidth))
    shifts = np.arange(0, wide, narrow, dtype=np.uint64)
    word = b.cast(b.BitCast(x, to=_unsigned(source)), ir.DataType.UINT64)
    if source.bitwidth == wide:
        word = b.BitShift(b.Unsqueeze(word, [-1]), shifts, direction="RIGHT")
    else:
        fields = b.BitShift(word, shifts, direction="LEFT")
        word, *others = (b.Gather(fields, b.const(i, INT64), axis=-1) for i in range(len(shifts)))
        for field in others:
            word = b.BitwiseOr(word, field)
    return b.BitCast(b.cast(word, _unsigned(target)), to=target)


def _unsigned(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType[f"UINT{dtype.bitwidth}"]
