"""Tensor lists, which loops read their inputs from and collect their results in.

A list is one tensor with its items along the first axis, unless ``sequences`` says otherwise. Sizes
that are not yet known are 1, so that the zeros of unset items broadcast to the first that is set.
"""

import numpy as np

from onnxfit.graph.constants import scalar
from onnxfit.graph.shapes import dims
from onnxfit.graph.shapes.sizes import elements, sizes
from onnxfit.importers.tensorflow.ops import sequences
from onnxfit.importers.tensorflow.ops.attributes import data_type, flex
from onnxfit.importers.tensorflow.ops.sequences import is_sequence
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.passes.rewrite import made_by


def _length(b: Context, items: Value) -> Value:
    if is_sequence(items):
        raise b.unsupported("of items that may differ in shape")
    return b.sizes(items, 0, 1)


def _fitted(b: Context, items: Value, item_sizes: Value) -> Value:
    """Broadcast a list, which may have no sizes for its items yet, to items of these sizes."""
    count = (b.dims(item_sizes)[0] or 0) + 1
    if len(dims(items) or ()) != count:
        padded = b.vector(b.Shape(items), [1] * count)
        items = b.Reshape(items, b.Slice(padded, [0], [count]), allowzero=1)
    pairs = zip(elements(item_sizes) or [None], (sizes(items) or [0])[1:], strict=False)
    is_fit = count == len(dims(items) or ()) and all(new in (1, old) for new, old in pairs)
    return items if is_fit else b.Expand(items, item_sizes)


def _known_sizes(b: Context, element_shape: Value) -> Value | None:
    """Return 1 for each size of -1, or None for the scalar that means an unknown rank."""
    if not dims(element_shape):
        return None
    if (given := b.array(element_shape)) is not None:
        return b.vector(np.abs(given).tolist())
    return b.Abs(b.int64(element_shape))


@flex("TensorListReserve", "EmptyTensorList")
def reserve(b: Context, element_shape: Value, count: Value, *, element_dtype: int) -> Value:
    length = b.vector(0 if b.operator.name == "FlexEmptyTensorList" else count)
    family, declared = sequences.family_of(b, b.output), b.array(element_shape)
    if family.needs_sequence(None if declared is None or not declared.ndim else declared.tolist()):
        return sequences.unset_sequence(
            b, length, family.ragged_type() or data_type(b, element_dtype)
        )
    known = _known_sizes(b, element_shape)
    zero = b.const(0, data_type(b, element_dtype))
    return b.Expand(zero, length if known is None else b.vector(length, known))


@flex("TensorListFromTensor")
def from_tensor(b: Context, tensor: Value, element_shape: Value) -> Value:
    return tensor


@flex("TensorListStack")
def stack(b: Context, items: Value, element_shape: Value) -> Value:
    """A list in which nothing was set takes the sizes that its reader gives."""
    known = _known_sizes(b, element_shape)
    return items if known is None or is_sequence(items) else _fitted(b, items, known)


@flex("TensorListGetItem", "TensorListGather")
def get_items(b: Context, items: Value, indices: Value, element_shape: Value) -> Value:
    if is_sequence(items):
        return sequences.item_at(b, items, indices)
    return items if _is_every_position(b, indices, items) else b.Gather(items, indices)


def _is_every_position(b: Context, indices: Value, items: Value) -> bool:
    """TensorFlow 1 stacks and unstacks an array by a range of indices."""
    if (known := b.array(indices)) is not None:
        return known.ndim == 1 and known.tolist() == list(range(b.dims(items)[0] or -1))
    node = made_by(indices, "Range")
    return bool(node and [*map(elements, node.inputs)] == [(0,), (sizes(items) or ())[:1], (1,)])


@flex("TensorListSetItem")
def set_item(
    b: Context,
    items: Value,
    index: Value,
    item: Value,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    if is_sequence(items):
        return sequences.with_item(b, items, item, index)
    if (dims(items) or [])[:1] == [1] and scalar(index) == 0:  # Keras's last output.
        return b.Unsqueeze(item, [0])
    position = b.vector(index)
    items = _fitted(b, items, b.sizes(item))
    if resize_if_index_out_of_bounds:
        items = _resized(b, items, b.Max(_length(b, items), b.Add(position, 1)))
    return b.ScatterND(items, position, item)


@flex("TensorListScatterIntoExistingList")
def set_items(b: Context, items: Value, tensor: Value, indices: Value) -> Value:
    if _is_every_position(b, indices, items) and _is_every_position(b, indices, tensor):
        return tensor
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
    if is_sequence(items):
        return sequences.with_item(b, items, item)
    return b.Concat(_fitted(b, items, b.sizes(item)), b.Unsqueeze(item, axes=[0]), axis=0)


@flex("TensorListPopBack")
def pop_back(b: Context, items: Value, element_shape: Value) -> list[Value]:
    if is_sequence(items):
        return [b.SequenceErase(items), sequences.item_at(b, items, b.const(-1))]
    return [b.Slice(items, [0], [-1]), b.Gather(items, np.int64(-1))]


@flex("TensorListLength")
def length(b: Context, items: Value) -> Value:
    return b.SequenceLength(items) if is_sequence(items) else b.size(items, 0)


@flex("TensorListElementShape")
def item_shape(b: Context, items: Value) -> Value:
    return b.sizes(items, 1)


@flex("TensorListResize")
def resize(b: Context, items: Value, count: Value) -> Value:
    return _resized(b, items, b.vector(count))


def _resized(b: Context, items: Value, count: Value) -> Value:
    missing = b.Sub(count, _length(b, items))
    return b.Pad(items, b.vector(0, missing), axes=np.array([0], np.int64))


@flex("TensorListSplit")
def split(b: Context, tensor: Value, _element_shape: Value, lengths: Value) -> Value:
    sequences.family_of(b, b.output).item = dims(tensor)
    return b.SplitToSequence(tensor, lengths)


@flex("TensorListConcat", "TensorListConcatV2")
def concatenate(b: Context, items: Value, *_: Value) -> list[Value]:
    if is_sequence(items):
        return list(sequences.joined(b, items))
    count, rows = _length(b, items), b.sizes(items, 1, 2)
    joined = b.Reshape(items, b.vector(b.Mul(count, rows), b.Shape(items, start=2)), allowzero=1)
    return [joined, b.Expand(rows, count)]
