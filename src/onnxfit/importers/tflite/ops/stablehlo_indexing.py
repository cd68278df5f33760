"""StableHLO's gather and scatter, which move a window of a tensor for each vector of indices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.ops.scatter import repeated_like
from onnxfit.importers.tflite.ops.stablehlo import body_name
from onnxfit.importers.tflite.registry import builtin

_REDUCTIONS = {"": None, "ADD": "add", "MULTIPLY": "mul", "MAXIMUM": "max", "MINIMUM": "min"}


class _Windows(NamedTuple):
    """A tensor as rows, which span the last axes that every window covers whole."""

    rows: Value
    places: list[Value]
    """For each other axis, the positions that windows cover: [*batch, *window along those]."""
    shape: list[int]
    """The sizes of those axes."""

    def row_numbers(self, b: Context) -> Value:
        flat = self.places[0]
        for size, place in zip(self.shape[1:], self.places[1:], strict=True):
            flat = b.Add(b.Mul(flat, size), place)
        return flat


@builtin("STABLEHLO_GATHER", stored=True)
def gather(
    b: Context,
    x: Value,
    indices: Value,
    *,
    slice_sizes: Sequence[int],
    start_index_map: Sequence[int],
    offset_dims: Sequence[int] = (),
    collapsed_slice_dims: Sequence[int] = (),
    index_vector_dim: int = 0,
) -> Value:
    """A window that would stick out is moved inside."""
    vectors = _vectors_last(b, indices, index_vector_dim)
    room = np.subtract(b.fixed_dims(x), slice_sizes)[list(start_index_map)]
    vectors = b.Min(b.Max(vectors, 0), room.tolist())
    windows, batch = _windows(b, x, vectors, start_index_map, slice_sizes), b.rank(vectors) - 1
    y = b.Gather(windows.rows, windows.row_numbers(b))
    if collapsed_slice_dims:
        y = b.Squeeze(y, [batch + axis for axis in collapsed_slice_dims])
    return b.transpose(y, np.argsort(_batch_first(batch, offset_dims)).tolist())


@builtin("STABLEHLO_SCATTER", stored=True)
def scatter(
    b: Context,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_computation_subgraph_index: int,
    scatter_dims_to_operand_dims: Sequence[int],
    update_window_dims: Sequence[int] = (),
    inserted_window_dims: Sequence[int] = (),
    index_vector_dim: int = 0,
) -> Value:
    """What would land outside is dropped: it goes to one more row, which is cut off."""
    if (combiner := body_name(b, update_computation_subgraph_index)) not in _REDUCTIONS:
        raise b.unsupported(f"that combines by {combiner}")
    vectors = _vectors_last(b, indices, index_vector_dim)
    batch = b.rank(vectors) - 1
    updates = b.transpose(b.widened(updates), _batch_first(batch, update_window_dims))
    sizes = b.fixed_dims(updates, batch)
    for axis in sorted(inserted_window_dims):
        sizes.insert(axis, 1)
    windows = _windows(b, b.widened(x), vectors, scatter_dims_to_operand_dims, sizes)
    numbers = windows.row_numbers(b)
    for size, place in zip(windows.shape, windows.places, strict=True):
        numbers = b.Where(b.Or(b.Less(place, 0), b.GreaterOrEqual(place, size)), -1, numbers)
    updates = b.Reshape(updates, [-1, *sizes[len(windows.shape) :]])
    rows = b.ScatterElements(
        b.Pad(windows.rows, [0, 1], axes=b.vector(0)),
        repeated_like(b, b.Reshape(numbers, [-1]), updates, 0),
        updates,
        reduction=_REDUCTIONS[combiner],
    )
    return b.reshape(b.Slice(rows, [0], [-1], [0]), b.fixed_dims(x))


def _vectors_last(b: Context, indices: Value, axis: int) -> Value:
    indices, count = b.int64(indices), b.rank(indices)
    if axis == count:
        return b.Unsqueeze(indices, [-1])
    return b.transpose(indices, [*range(axis), *range(axis + 1, count), axis])


def _batch_first(batch: int, window_axes: Sequence[int]) -> list[int]:
    others = [axis for axis in range(batch + len(window_axes)) if axis not in window_axes]
    return [*others, *window_axes]


def _windows(
    b: Context, x: Value, vectors: Value, indexed: Sequence[int], sizes: Sequence[int]
) -> _Windows:
    shape = b.fixed_dims(x)
    partial = [axis for axis, size in enumerate(shape) if size != sizes[axis]]
    count = max([*indexed, *partial]) + 1
    places = []
    for axis in range(count):
        steps = np.arange(sizes[axis], dtype=np.int64).reshape(-1, *[1] * (count - axis - 1))
        if axis in indexed:
            starts = b.Gather(vectors, np.full([1] * count, indexed.index(axis), np.int64), axis=-1)
            places.append(b.Add(starts, steps) if sizes[axis] > 1 else starts)
        else:
            places.append(b.const(steps))
    rows = b.reshape(x, [math.prod(shape[:count]), *shape[count:]])
    return _Windows(rows, places, shape[:count])
