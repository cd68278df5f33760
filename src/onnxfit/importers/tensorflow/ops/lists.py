"""Tensor lists, which loops read their inputs from and collect their results in.

A list is one tensor, with its items along the first axis. Where the items' sizes are not yet known
they are 1, so that the zeros of unset items broadcast to the first item that is set.
"""

from __future__ import annotations

import numpy as np

from onnxfit.graph.constants import scalar
from onnxfit.graph.shapes import dims
from onnxfit.importers.tensorflow.ops.attributes import data_type, flex
from onnxfit.importers.tflite.context import Context, Value


def _length(b: Context, items: Value) -> Value:
    return b.sizes(items, 0, 1)


def _fitted(b: Context, items: Value, item_sizes: Value) -> Value:
    """Broadcast a list, which may have no sizes for its items yet, to items of these sizes."""
    count = (b.dims(item_sizes)[0] or 0) + 1
    if len(dims(items) or ()) != count:
        padded = b.vector(b.Shape(items), [1] * count)
        items = b.Reshape(items, b.Slice(padded, [0], [count]), allowzero=1)
    return b.Expand(items, item_sizes)


def _known_sizes(b: Context, element_shape: Value) -> Value | None:
    """Return 1 for each size of -1, or None for the scalar that means an unknown rank."""
    if not dims(element_shape):
        return None
    if (sizes := b.array(element_shape)) is not None:
        return b.vector(np.abs(sizes).tolist())
    return b.Abs(b.int64(element_shape))


@flex("TensorListReserve", "EmptyTensorList")
def reserve(b: Context, element_shape: Value, count: Value, *, element_dtype: int) -> Value:
    length = b.vector(0 if b.operator.name == "FlexEmptyTensorList" else count)
    sizes = _known_sizes(b, element_shape)
    zero = b.const(0, data_type(b, element_dtype))
    return b.Expand(zero, length if sizes is None else b.vector(length, sizes))


@flex("TensorListFromTensor")
def from_tensor(b: Context, tensor: Value, element_shape: Value) -> Value:
    return tensor


@flex("TensorListStack")
def stack(b: Context, items: Value, element_shape: Value) -> Value:
    """A list in which nothing was set takes the sizes that its reader gives."""
    sizes = _known_sizes(b, element_shape)
    return items if sizes is None else _fitted(b, items, sizes)


@flex("TensorListGetItem", "TensorListGather")
def get_items(b: Context, items: Value, indices: Value, element_shape: Value) -> Value:
    return b.Gather(items, indices)


@flex("TensorListSetItem")
def set_item(
    b: Context,
    items: Value,
    index: Value,
    item: Value,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    if (dims(items) or [])[:1] == [1] and scalar(index) == 0:  # Keras's last output.
        return b.Unsqueeze(item, [0])
    position = b.vector(index)
    items = _fitted(b, items, b.sizes(item))
    if resize_if_index_out_of_bounds:
        items = _resized(b, items, b.Max(_length(b, items), b.Add(position, 1)))
    return b.ScatterND(items, position, item)


@flex("TensorListScatterIntoExistingList")
def set_items(b: Context, items: Value, tensor: Value, indices: Value) -> Value:
    positions = b.int64(indices)
    needed = b.Add(b.ReduceMax(b.vector(positions, -1)), 1)
    items = _fitted(b, items, b.sizes(tensor, 1))
    items = _resized(b, items, b.Max(_length(b, items), needed))
    return b.ScatterND(items, b.Unsqueeze(positions, axes=[1]), tensor)


@flex("TensorListScatter", "TensorListScatterV2")
def scatter(
    b: Context, tensor: Value, indices: Value, element_shape: Value, count: Value | None = None
) -> Value:
    empty = b.Slice(tensor, [0], [0])
    if count is not None:
        empty = _resized(b, empty, b.Max(b.vector(count), 0))
    return set_items(b, empty, tensor, indices)


@flex("TensorListPushBack")
def push_back(b: Context, items: Value, item: Value) -> Value:
    return b.Concat(_fitted(b, items, b.sizes(item)), b.Unsqueeze(item, axes=[0]), axis=0)


@flex("TensorListPopBack")
def pop_back(b: Context, items: Value, element_shape: Value) -> list[Value]:
    return [b.Slice(items, [0], [-1]), b.Gather(items, np.int64(-1))]


@flex("TensorListLength")
def length(b: Context, items: Value) -> Value:
    return b.Squeeze(_length(b, items))


@flex("TensorListElementShape")
def item_shape(b: Context, items: Value) -> Value:
    return b.sizes(items, 1)


@flex("TensorListResize")
def resize(b: Context, items: Value, count: Value) -> Value:
    return _resized(b, items, b.vector(count))


def _resized(b: Context, items: Value, count: Value) -> Value:
    missing = b.Sub(count, _length(b, items))
    return b.Pad(items, b.vector(0, missing), axes=np.array([0], np.int64))


@flex("TensorListConcatV2")
def concatenate(b: Context, items: Value, element_shape: Value, lengths: Value) -> list[Value]:
    declared = b.array(element_shape)
    if b.dims(items)[1:2] in ([], [None]) and (declared is None or np.ravel(declared)[0] < 0):
        raise b.unsupported("of items that may differ in length")
    count, rows = _length(b, items), b.sizes(items, 1, 2)
    joined = b.Reshape(items, b.vector(b.Mul(count, rows), b.Shape(items, start=2)), allowzero=1)
    return [joined, b.Expand(rows, count)]
