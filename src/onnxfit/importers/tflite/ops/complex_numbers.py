"""Operators on complex tensors, which are carried as floats with a trailing axis of 2."""

from typing import Any

from onnxfit.importers.tflite.context import BOOL, Context, Value
from onnxfit.importers.tflite.fourier import (
    complex_product,
    fft,
    imaginary_part,
    make_complex,
    real_part,
    rfft,
    transform_lengths,
)
from onnxfit.importers.tflite.registry import BUILTINS, complex_builtin

_LINEAR = (
    *("ADD", "SUB", "NEG", "SUM", "MEAN", "FILL", "ZEROS_LIKE", "SELECT", "SELECT_V2"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "BROADCAST_TO", "TILE", "REVERSE_V2"),
    *("CONCATENATION", "PACK", "UNPACK", "SPLIT", "SPLIT_V", "PAD", "PADV2"),
    *("SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND"),
)

complex_builtin("REAL")(real_part)
complex_builtin("IMAG")(imaginary_part)
complex_builtin("MUL")(complex_product)


@complex_builtin("COMPLEX_ABS")
def magnitude(b: Context, z: Value) -> Value:
    x, y = real_part(b, z), imaginary_part(b, z)
    return b.Sqrt(b.Add(b.Mul(x, x), b.Mul(y, y)))


@complex_builtin("CAST")
def cast(b: Context, x: Value) -> Value:
    if not b.input(0).is_complex:
        x = b.cast(x, b.output.dtype)
        return make_complex(b, x, b.Expand(b.const(0, x.dtype), b.sizes(x)))
    if b.output.dtype == BOOL:
        return b.Or(b.cast(real_part(b, x), BOOL), b.cast(imaginary_part(b, x), BOOL))
    return x if b.output.is_complex else real_part(b, x)


@complex_builtin("RFFT2D")
def rfft2d(b: Context, x: Value, lengths: Value) -> Value:
    """The converter writes a one-dimensional transform as this, with a height of 1."""
    last, (height, width) = b.rank(x) - 1, transform_lengths(b, lengths, 2)
    rows = rfft(b, x, last, width)
    return rows if height == 1 == b.dims(x)[-2] else fft(b, rows, last - 1, height)


@complex_builtin("SHAPE", "RANK")
def of_either_part(b: Context, z: Value) -> Any:
    return _as_real(b, [real_part(b, z)])


@complex_builtin(*_LINEAR)
def part_by_part(b: Context, *inputs: Value | None) -> list[Value]:
    """An operator that only moves or adds elements treats both parts alike."""
    results = []
    for part in (real_part, imaginary_part):
        operands = [
            part(b, value) if value and b.input(index).is_complex else value
            for index, value in enumerate(inputs)
        ]
        result = _as_real(b, operands)
        results.append(result if isinstance(result, list) else [result])
    return [make_complex(b, *parts) for parts in zip(*results, strict=True)]


def _as_real(b: Context, operands: list[Value | None]) -> Any:
    operation = BUILTINS[b.operator.name]
    return operation.function(b, *operands, **operation.options(b.operator))
