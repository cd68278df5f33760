"""Operators that only move elements. Quantised ones move as the integers that they are."""

from collections.abc import Sequence

import numpy as np

from onnxfit.graph.constants import constant
from onnxfit.graph.shapes import rank, static_shape
from onnxfit.importers.tflite.context import INT32, Context, Value
from onnxfit.importers.tflite.registry import builtin


@builtin("SHAPE", stored=True)
def shape(b: Context, x: Value) -> Value:
    return b.Shape(x) if (sizes := static_shape(x)) is None else b.const(sizes, b.output.dtype)


@builtin("RANK", stored=True)
def rank_of(b: Context, x: Value) -> Value:
    return b.Size(b.Shape(x)) if (count := rank(x)) is None else b.const(count, INT32)


@builtin("RESHAPE", stored=True)
def reshape(
    b: Context, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape is None or rank(shape) not in (1, None):
        return b.reshape(x, [] if list(new_shape) == [0] else new_shape)  # [0] was once a scalar.
    if (sizes := constant(shape)) is not None:
        return b.reshape(x, sizes.tolist())
    return b.Reshape(x, b.int64(shape), allowzero=1)


@builtin("SQUEEZE", stored=True)
def squeeze(b: Context, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return b.Squeeze(x, sorted({axis % b.rank(x) for axis in squeeze_dims}) or None)


@builtin("EXPAND_DIMS", stored=True)
def expand_dims(b: Context, x: Value, axis: Value) -> Value:
    return b.Unsqueeze(x, b.vector(axis))


@builtin("TRANSPOSE", stored=True)
def transpose(b: Context, x: Value, perm: Value) -> Value:
    axes = b.static(perm, "a permutation")
    return b.transpose(x, [axis % len(axes) for axis in axes])


@builtin("CONCATENATION", stored=True)
def concatenation(b: Context, *parts: Value, axis: int = 0) -> Value:
    """Parts with scales of their own are brought to that of the result."""
    tensors = [b.input(index) for index in range(len(parts))]
    if not all(tensor.has_scale_of(b.output) for tensor in tensors):
        parts = tuple(map(b.real, parts, tensors, strict=True))
    if rank(parts[0]) == 0:
        return pack(b, *parts)
    return b.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


@builtin("PACK", stored=True)
def pack(b: Context, *parts: Value, axis: int = 0) -> Value:
    return b.pack(parts, axis)


@builtin("UNPACK", stored=True)
def unpack(b: Context, x: Value, *, axis: int = 0) -> list[Value]:
    return [b.Squeeze(part, [axis]) for part in _split_evenly(b, x, axis)]


@builtin("SPLIT", stored=True)
def split(b: Context, axis: Value, x: Value) -> list[Value]:
    return _split_evenly(b, x, b.axis(axis))


@builtin("SPLIT_V", stored=True)
def split_v(b: Context, x: Value, sizes: Value, axis: Value) -> list[Value]:
    """One size may be -1, for whatever the others leave."""
    along, listed = b.axis(axis) % b.rank(x), constant(sizes)
    whole = b.dims(x)[along]
    if listed is not None and (listed.min() >= 0 or whole is not None):
        sizes = b.vector(np.where(listed < 0, (whole or 0) - listed.sum() - 1, listed).tolist())
    else:
        sizes = b.int64(sizes)
        rest = b.Sub(b.sizes(x, along, along + 1), b.Add(b.ReduceSum(sizes), 1))
        sizes = b.Where(b.Less(sizes, 0), rest, sizes)
    return list(b.node("Split", x, sizes, axis=along, outputs=len(b.operator.outputs)).outputs)


@builtin("TILE", stored=True)
def tile(b: Context, x: Value, multiples: Value) -> Value:
    return b.Tile(x, b.int64(multiples))


@builtin("BROADCAST_TO", stored=True)
def broadcast_to(b: Context, x: Value, shape: Value) -> Value:
    return b.Expand(x, b.int64(shape))


@builtin("FILL", stored=True)
def fill(b: Context, shape: Value, value: Value) -> Value:
    return b.Expand(value, b.int64(shape))


@builtin("ZEROS_LIKE", stored=True)
def zeros_like(b: Context, x: Value) -> Value:
    return b.ConstantOfShape(b.sizes(x), value=np.zeros(1, b.output.dtype.numpy()))


@builtin("RANGE")
def range_of(b: Context, start: Value, limit: Value, delta: Value) -> Value:
    return b.Range(*(b.reshape(bound, []) for bound in (start, limit, delta)))


def _split_evenly(b: Context, x: Value, axis: int) -> list[Value]:
    count = len(b.operator.outputs)
    if count == 1:
        return [x]
    return list(b.node("Split", x, axis=axis, num_outputs=count, outputs=count).outputs)
