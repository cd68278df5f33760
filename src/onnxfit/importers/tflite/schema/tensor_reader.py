"""Reading tensors: their shapes, their quantisation, and dense, sparse or string contents."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.tensors import INLINE_BYTES, Array, MappedTensor, derived
from onnxfit.importers.tflite.schema.model import Dims, Quantization, Tensor
from onnxfit.importers.tflite.schema.tables import Damage, Table

MOST_AXES = 32
MOST_ELEMENTS = 1 << 36
MOST_SPARSE_ELEMENTS = 1 << 30  # These are made dense in memory.

_BLOCKWISE = 2  # In the union QuantizationDetails.
_SPARSE_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}


class Buffer(NamedTuple):
    """A range of the file."""

    start: int
    size: int


def read_tensors(
    path: Path, tables: Sequence[Table], buffers: Sequence[Buffer], types: Mapping[int, str]
) -> list[Tensor]:
    """Read the tensors of one subgraph."""
    signatures = [table.integers(7, MOST_AXES) for table in tables]
    marks_dynamic_sizes = any(signatures)
    tensors = []
    for table, signature in zip(tables, signatures, strict=True):
        kind = table.number(1, "b")
        if kind not in types:
            raise Damage(f"a tensor has type {kind}, which this version of LiteRT does not know")
        tensor = Tensor(table.text(3), types[kind], table.integers(0, MOST_AXES))
        for sizes in (tensor.shape, signature):
            if math.prod(abs(size) or 1 for size in sizes) > MOST_ELEMENTS:
                raise Damage(f"{tensor.name} declares over {MOST_ELEMENTS:,} elements")
        tensor.is_variable = bool(table.number(5, "B"))
        tensor.data = _contents(path, table, tensor, buffers)
        vouched = table.number(8, "B") or (marks_dynamic_sizes and tensor.shape)
        tensor.signature = _dims(signature, vouched=True) or ()
        tensor.dims = tensor.signature or _dims(tensor.shape, bool(vouched))
        tensors.append(tensor)
    for table, tensor in zip(tables, tensors, strict=True):
        if (parameters := table.table(4)) is not None and tensor.dtype.is_integer():
            tensor.quantization = _quantization(parameters, tensor, tensors)
    return tensors


def _dims(sizes: tuple[int, ...], vouched: bool) -> Dims | None:
    """Old converters wrote 1 for a size that depends on data, and nothing for an unknown rank."""
    if vouched:
        return tuple(None if size < 0 else size for size in sizes)
    return (None,) * len(sizes) if sizes else None


def _quantization(table: Table, tensor: Tensor, tensors: Sequence[Tensor]) -> Quantization | None:
    if (kind := table.number(4, "B")) and (details := table.table(5)) is not None:
        if kind != _BLOCKWISE:
            raise UnsupportedError(f"{tensor.name} has a custom or multi-axis quantisation")
        return _blockwise(details, tensor, tensors)
    scale, zero_point = table.array(2, "<f4"), table.array(3, "<i8")
    if not (np.isfinite(scale).all() and scale.any()):
        return None
    if zero_point.size != scale.size:
        zero_point = np.full(scale.shape, zero_point[0] if zero_point.size else 0)
    if scale.size == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()))
    # Some converters gave a depthwise bias the axis of its weights.
    axis = table.number(6, "i") if len(tensor.shape) > 1 else 0
    if axis < 0 or tensor.shape[axis : axis + 1] != scale.shape:
        raise Damage(f"{tensor.name} has {scale.size} scales, which does not fit its shape")
    return Quantization(scale, zero_point, axis)


def _blockwise(table: Table, tensor: Tensor, tensors: Sequence[Tensor]) -> Quantization:
    """Blocks run along the last axis, and their scales are the contents of another tensor."""
    size = table.number(2, "i")
    if size <= 0 or not tensor.shape:
        raise UnsupportedError(f"{tensor.name} is quantised in blocks that span several axes")
    shape = (*tensor.shape[:-1], -(-tensor.shape[-1] // size))

    def per_block(index: int) -> Array:
        data = tensors[index].data if 0 <= index < len(tensors) else None
        if data is None or data.size != math.prod(shape):
            raise Damage(f"{tensor.name} lacks a scale or zero point for each of its blocks")
        if isinstance(data, MappedTensor) and data.dtype.bitwidth >= 8:
            # A view of the file, since a large model has gigabytes of them.
            view = np.frombuffer(table.content, data.dtype.numpy(), data.size, data.offset)
            return view.reshape(shape)
        return data.numpy().reshape(shape)

    scale, zero_points = per_block(table.number(0, "i")), table.number(1, "i")
    zero_point = per_block(zero_points) if zero_points >= 0 else np.broadcast_to(0, shape)
    return Quantization(scale, zero_point, len(shape) - 1, size)


def _contents(
    path: Path, table: Table, tensor: Tensor, buffers: Sequence[Buffer]
) -> ir.TensorProtocol | None:
    if table.number(10, "I"):
        raise UnsupportedError(f"{tensor.name} keeps its weights in a separate file")
    index = table.number(2, "I")
    if index and index >= len(buffers):
        raise Damage(f"it refers to buffer {index}, and has {len(buffers)}")
    if not index or not buffers[index].size or tensor.dtype is ir.DataType.UNDEFINED:
        return None
    start, size = buffers[index]
    if any(length < 0 for length in tensor.shape):
        raise Damage(f"the constant {tensor.name} has a negative size")
    dtype, shape = tensor.dtype, tensor.shape + (2,) * tensor.is_complex
    if dtype is ir.DataType.STRING:
        return _strings(table.content[start : start + size], tensor)
    if (sparsity := table.table(6)) is not None:
        values = MappedTensor(path, start, dtype, [size * 8 // dtype.bitwidth])
        return _sparse(sparsity, values, tensor)
    needed = -(-math.prod(shape) * dtype.bitwidth // 8)
    if size < needed:
        raise Damage(f"{tensor.name} needs {needed:,} bytes, and has {size:,}")
    if needed > INLINE_BYTES or dtype.bitwidth < 8:
        return MappedTensor(path, start, dtype, shape)
    array = np.frombuffer(table.content[start : start + needed], dtype.numpy())
    return ir.Tensor(array.reshape(shape), dtype)


def _strings(content: bytes, tensor: Tensor) -> ir.TensorProtocol:
    """A count, then the offset of each string and of the end, then the text."""
    count = math.prod(tensor.shape)
    if len(content) < 4 * (count + 2):
        raise Damage(f"{tensor.name} holds fewer strings than it declares")
    offsets = np.frombuffer(content, "<i4", count + 1, 4).tolist()
    if offsets != sorted(offsets):
        raise Damage(f"the strings of {tensor.name} overlap")
    strings = np.array([content[start:end] for start, end in pairwise(offsets)], object)
    return ir.StringTensor(strings.reshape(tensor.shape), shape=ir.Shape(tensor.shape))


def _sparse(table: Table, values: ir.TensorProtocol, tensor: Tensor) -> ir.TensorProtocol:
    """Each axis, and each axis of a block, is one level of a tree that is dense or compressed."""
    if math.prod(tensor.shape) > MOST_SPARSE_ELEMENTS:
        raise Damage(f"the sparse {tensor.name} declares over {MOST_SPARSE_ELEMENTS:,} elements")
    order, blocked = table.integers(0, MOST_AXES), table.integers(1, MOST_AXES)
    levels = table.tables(2, MOST_AXES)
    try:
        places = _sparse_places(levels, order, blocked, tensor.shape, values.size)
    except IndexError, KeyError, ValueError:
        raise Damage(f"the sparse indices of {tensor.name} do not fit its shape") from None

    def dense() -> Array:
        result = np.zeros(tensor.shape, values.dtype.numpy())
        result.reshape(-1)[places] = values.numpy()[: len(places)]
        return result

    return derived(dense, values.dtype, tensor.shape)


def _sparse_places(
    levels: Sequence[Table],
    order: Sequence[int],
    blocked: Sequence[int],
    shape: Sequence[int],
    most: int,
) -> Array:
    """Return the flat index of each stored value."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for block, axis in enumerate(blocked):
        strides.append(strides[axis])
        strides[axis] *= levels[order.index(len(shape) + block)].number(1, "i")
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.number(0, "b") == 0:
            size = level.number(1, "i")
            if max(len(places), 1) * size > math.prod(shape):
                raise ValueError
            places = np.add.outer(places, np.arange(size) * strides[axis]).ravel()
        else:
            counts, indices = np.diff(_sparse_indices(level, 2)), _sparse_indices(level, 4)
            if counts.sum() != len(indices):
                raise ValueError
            places = np.repeat(places, counts) + indices * strides[axis]
    if len(places) > most or ((places < 0) | (places >= math.prod(shape))).any():
        raise ValueError
    return places


def _sparse_indices(level: Table, field: int) -> Array:
    dtype, holder = _SPARSE_INDEX_TYPES[level.number(field, "B")], level.table(field + 1)
    if holder is None:
        raise ValueError
    return holder.array(0, dtype).astype(np.int64)
