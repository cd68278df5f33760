"""Writing into a tensor at given places, and reducing by segment."""

from collections.abc import Sequence

import numpy as np

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin

_SEGMENT_REDUCTIONS = {
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_SUM": "add",
}


@builtin("SEGMENT_SUM")
def segment_sum(b: Context, x: Value, segments: Value) -> Value:
    count = b.Add(b.ReduceMax(b.Pad(segments, [1, 0], -1)), 1)
    return reduce_rows(b, x, segments, count)


@builtin(*_SEGMENT_REDUCTIONS)
def unsorted_segment(b: Context, x: Value, segments: Value, count: Value) -> Value:
    """A negative segment is dropped: it goes to one more row, which is cut off."""
    reduction, count = _SEGMENT_REDUCTIONS[b.operator.name], b.vector(count)
    y = reduce_rows(b, x, b.Max(segments, -1), b.Add(count, 1), reduction)
    return b.Slice(y, [0], count, [0])


@builtin("SCATTER_ND", stored=True)
def scatter_nd(b: Context, indices: Value, updates: Value, shape: Value) -> Value:
    """Updates of one place add up."""
    shape, depth = b.int64(shape), b.fixed_dims(indices, -1)[0]
    count = b.ReduceProd(b.Slice(shape, [0], [depth]))
    rows = reduce_rows(b, b.widened(updates), flat_index(b, indices, shape, depth), count)
    return b.Reshape(rows, shape, allowzero=1)


@builtin("SPARSE_TO_DENSE", stored=True)
def sparse_to_dense(
    b: Context, indices: Value, shape: Value, values: Value, default: Value
) -> Value:
    places = b.int64(indices if b.rank(indices) == 2 else b.reshape(indices, [-1, 1]))
    dense = b.Expand(b.reshape(default, []), b.int64(shape))
    return b.ScatterND(dense, places, b.Expand(values, b.sizes(places, 0, 1)))


@builtin("DYNAMIC_UPDATE_SLICE", stored=True)
def dynamic_update_slice(b: Context, x: Value, update: Value, start: Value) -> Value:
    """The start is moved as far as it must be for the update to fit."""
    sizes = zip(b.dims(x), b.dims(update), strict=True)
    partial = [axis for axis, (whole, part) in enumerate(sizes) if whole is None or whole != part]
    start = b.Min(b.Max(b.int64(start), 0), b.Sub(b.sizes(x), b.sizes(update)))

    def written(target: Value, axes: Sequence[int]) -> Value:
        if not axes:
            return update
        axis, *rest = axes
        places = b.Add(b.positions(update, axis), b.Gather(start, np.int64(axis)))
        band = written(b.Gather(target, places, axis=axis), rest) if rest else update
        return b.ScatterElements(target, repeated_like(b, places, band, axis), band, axis=axis)

    return written(x, partial)


@builtin("MATRIX_DIAG", stored=True)
def matrix_diag(b: Context, diagonal: Value) -> Value:
    positions = b.positions(diagonal, b.rank(diagonal) - 1)
    is_diagonal = b.Equal(b.Unsqueeze(positions, [1]), positions)
    return b.Where(is_diagonal, b.Unsqueeze(b.widened(diagonal), [-1]), 0)


@builtin("MATRIX_SET_DIAG", stored=True)
def matrix_set_diag(b: Context, x: Value, diagonal: Value) -> Value:
    """A tall matrix has rows past the diagonal's end, which read its last entry and ignore it."""
    last = b.rank(x) - 1
    rows, columns = b.positions(x, last - 1), b.positions(x, last)
    rows = b.Unsqueeze(rows, [1])
    entries = b.Gather(diagonal, b.Min(rows, b.Sub(b.sizes(x, last), 1)), axis=-1)
    return b.Where(b.Equal(rows, columns), b.widened(entries), b.widened(x))


def flat_index(b: Context, indices: Value, shape: Value, depth: int) -> Value:
    """Turn the first ``depth`` entries of each index into a position in row-major order."""
    indices = b.int64(indices)
    flat = b.Gather(indices, np.int64(0), axis=-1)
    for axis in np.arange(1, depth, dtype=np.int64):
        flat = b.Add(b.Mul(flat, b.Gather(shape, axis)), b.Gather(indices, axis, axis=-1))
    return flat


def reduce_rows(b: Context, x: Value, rows: Value, count: Value, reduction: str = "add") -> Value:
    """Combine the leading entries of ``x`` into ``count`` rows, as ``rows`` assigns them.

    ScatterND would need no index for each element, but its threads race on repeated rows.
    """
    assert x.dtype is not None
    identity = {"add": 0, "mul": 1, "max": x.dtype.min, "min": x.dtype.max}[reduction]
    row_shape = b.sizes(x, b.rank(rows))
    if b.rank(rows) != 1:
        x = b.Reshape(x, b.vector(b.ReduceProd(b.sizes(rows)), row_shape), allowzero=1)
        rows = b.Reshape(rows, [-1])
    start = b.Expand(b.const(identity, x.dtype), b.vector(count, row_shape))
    return b.ScatterElements(start, repeated_like(b, rows, x, 0), x, reduction=reduction)


def repeated_like(b: Context, places: Value, like: Value, axis: int) -> Value:
    """Repeat a vector, which runs along one axis, to the shape of a tensor."""
    others = [other for other in range(b.rank(like)) if other != axis]
    return b.Expand(b.Unsqueeze(places, others), b.sizes(like)) if others else places
