"""Searching, ranking, reversing and running along an axis."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.importers.tflite.context import BOOL, FLOAT, INT32, Context, Value
from onnxfit.importers.tflite.registry import builtin


@builtin("TOPK_V2", stored=True)
def top_k(b: Context, x: Value, k: Value) -> list[Value]:
    """In both formats the first of equals comes first."""
    return list(b.node("TopK", b.widened(x), b.vector(k), outputs=2).outputs)


@builtin("UNIQUE", stored=True)
def unique(b: Context, x: Value) -> list[Value]:
    x = x if x.dtype in (FLOAT, ir.DataType.DOUBLE, ir.DataType.STRING) else b.int64(x)
    values, _, inverse = b.node("Unique", x, sorted=0, outputs=3).outputs
    return [values, inverse]


@builtin("WHERE", stored=True)
def where(b: Context, condition: Value) -> Value:
    return b.Transpose(b.NonZero(b.cast(condition, BOOL)), perm=[1, 0])


@builtin("BUCKETIZE")
def bucketize(b: Context, x: Value, *, boundaries: Sequence[float] = ()) -> Value:
    x = x if x.dtype == ir.DataType.DOUBLE else b.cast(x, FLOAT)
    edges = b.const(np.array(boundaries), x.dtype)
    is_past = b.Not(b.Less(b.Unsqueeze(x, [-1]), edges))  # NaN goes into the last bucket.
    return b.ReduceSum(b.cast(is_past, INT32), [b.rank(x)], keepdims=0)


@builtin("ONE_HOT", stored=True)
def one_hot(
    b: Context, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0
) -> Value:
    """ONNX's OneHot counts a negative index from the end, where TFLite matches nothing."""
    axis %= b.rank(indices) + 1
    classes = b.Range(0, b.reshape(b.int64(depth), []), 1)
    if trailing := b.rank(indices) - axis:
        classes = b.Unsqueeze(classes, list(range(1, trailing + 1)))
    is_hot = b.Equal(b.Unsqueeze(b.int64(indices), [axis]), classes)
    return b.Where(is_hot, *(b.widened(b.reshape(value, [])) for value in (on, off)))


@builtin("CUMSUM")
def cumsum(
    b: Context, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return b.CumSum(x, b.reshape(axis, []), exclusive=exclusive or None, reverse=reverse or None)


@builtin("REVERSE_V2", stored=True)
def reverse_v2(b: Context, x: Value, axes: Value) -> Value:
    count = int(np.prod(b.fixed_dims(axes)))
    if not count:
        return x
    ends = [np.iinfo(np.int64).min] * count
    return b.Slice(x, b.vector([-1] * count), ends, b.vector(axes), [-1] * count)


@builtin("REVERSE_SEQUENCE", stored=True)
def reverse_sequence(
    b: Context, x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0
) -> Value:
    """ONNX wants the two axes in front, in either order."""
    perm = sorted(range(b.rank(x)), key=lambda axis: axis not in (seq_dim, batch_dim))
    y = b.ReverseSequence(
        b.transpose(x, perm),
        b.int64(lengths),
        time_axis=perm.index(seq_dim),
        batch_axis=perm.index(batch_dim),
    )
    return b.transpose(y, np.argsort(perm).tolist())


@builtin("BROADCAST_ARGS")
def broadcast_args(b: Context, *shapes: Value) -> Value:
    """Line two shapes up at their ends. A size of 1 gives way, even to 0."""
    length = b.Max(*map(b.sizes, shapes))
    one, other = (b.Pad(s, b.vector(b.Sub(length, b.sizes(s)), 0), 1) for s in shapes)
    return b.Where(b.Equal(one, 1), other, one)
