"""Reading rows from tables."""

import math

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import MappedTensor
from onnxfit.importers.tflite.context import BOOL, FLOAT, INT32, Context, Value
from onnxfit.importers.tflite.ops.scatter import flat_index, reduce_rows
from onnxfit.importers.tflite.registry import builtin
from onnxfit.importers.tflite.schema.model import Tensor


@builtin("EMBEDDING_LOOKUP", stored=True)
def embedding_lookup(b: Context, indices: Value, table: Value) -> Value:
    """A quantised table is decoded after the lookup, so that a run touches only its own rows."""
    tensor = b.input(1)
    quantization = tensor.quantization
    if quantization is None or b.output.dtype.is_integer():
        return b.Gather(table, indices)
    if tensor.dtype.bitwidth < 8:
        rows = _packed_rows(b, tensor, indices)
    elif tensor.dtype == ir.DataType.UINT8:  # LiteRT reads these as signed.
        rows = b.cast(b.cast(b.Gather(table, indices), ir.DataType.INT8), FLOAT)
    else:
        rows = b.cast(b.Gather(table, indices), FLOAT)
    if not quantization.scale.ndim:
        return b.Mul(rows, quantization.scale)
    # Each row has one scale, or one for each of its blocks.
    every = quantization.scale.reshape(tensor.shape[0], -1, 1)
    scales = b.Gather(b.shared((tensor, "scales"), f"{b.prefix}/scales", lambda: every), indices)
    blocks = b.Reshape(rows, [0, every.shape[1], math.prod(tensor.shape[1:]) // every.shape[1]])
    return b.Reshape(b.Mul(blocks, b.cast(scales, FLOAT)), [0, *tensor.shape[1:]])


def _packed_rows(b: Context, tensor: Tensor, indices: Value) -> Value:
    """Gather takes no type under 8 bits, so fetch whole bytes and look up what each one holds."""
    bits, data = tensor.dtype.bitwidth, tensor.data
    width, rest = divmod(math.prod(tensor.shape[1:]) * bits, 8)
    if rest or not isinstance(data, MappedTensor):
        raise b.unsupported("in a table whose rows are not whole, constant bytes")
    packed = MappedTensor(data.path, data.offset, ir.DataType.UINT8, [tensor.shape[0], width])
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    if tensor.dtype.is_signed():
        fields -= (fields >> bits - 1) << bits
    fetched = b.Gather(b.shared((tensor, "bytes"), tensor.name, lambda: packed), indices)
    numbers = b.Gather(fields.astype(np.float32), b.cast(fetched, INT32))
    return b.Reshape(numbers, [0, *tensor.shape[1:]])


@builtin("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    b: Context,
    ids: Value,
    indices: Value,
    dense_shape: Value,
    weights: Value,
    table: Value,
    *,
    combiner: str = "SUM",
) -> Value:
    """Weighted rows are combined along the last axis of a sparse tensor of ids."""
    depth = b.fixed_dims(indices, 1)[0] - 1
    shape = b.Slice(b.int64(dense_shape), [0], [depth])
    buckets, count = flat_index(b, indices, shape, depth), b.ReduceProd(shape)
    weights = b.Unsqueeze(weights, list(range(1, b.rank(table))))
    y = reduce_rows(b, b.Mul(b.Gather(table, ids), weights), buckets, count)
    if combiner != "SUM":
        is_mean = combiner == "MEAN"
        total = reduce_rows(b, weights if is_mean else b.Mul(weights, weights), buckets, count)
        divisor = total if is_mean else b.Sqrt(total)
        y = b.Div(y, b.Where(b.Equal(divisor, 0), 1.0, divisor))  # An empty bucket stays 0.
    return b.Reshape(y, b.vector(shape, b.sizes(table, 1)), allowzero=1)


@builtin("HASHTABLE_LOOKUP", stored=True)
def hashtable_lookup(b: Context, wanted: Value, keys: Value, table: Value) -> list[Value]:
    """A key that is missing gives zeros, or empty text. The second result marks the others."""
    matches = b.cast(b.Equal(b.Unsqueeze(wanted, [1]), keys), INT32)
    hits = b.ReduceMax(matches, [1], keepdims=0)
    rows = b.widened(b.Gather(table, b.ArgMax(matches, axis=1, keepdims=0)))
    is_hit = b.Reshape(b.cast(hits, BOOL), [-1] + [1] * (b.rank(table) - 1))
    is_text = table.dtype == ir.DataType.STRING
    blank = b.const(ir.StringTensor([b""], shape=ir.Shape([1]))) if is_text else 0
    return [b.Where(is_hit, rows, blank), hits]
