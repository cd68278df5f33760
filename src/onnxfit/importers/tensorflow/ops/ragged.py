"""Ragged tensors inside a model. Each is its values, and for each ragged axis where rows start."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tensorflow.ops.indexing import counted, counts_of, kept_rows
from onnxfit.importers.tensorflow.ops.sequences import joined
from onnxfit.importers.tflite.context import INT64, Context, Value


def _lengths(b: Context, splits: Value) -> Value:
    return b.Sub(b.Slice(splits, [1], [np.iinfo(np.int64).max]), b.Slice(splits, [0], [-1]))


def _splits(b: Context, lengths: Value) -> Value:
    return b.CumSum(b.Pad(lengths, [1, 0]), np.int64(0))


def _rows(b: Context, splits: Value) -> tuple[Value, Value]:
    """Return each value's row, and its place in that row."""
    total, ends = b.column(splits, -1), b.Slice(splits, [1], [np.iinfo(np.int64).max])
    rows = b.Slice(b.CumSum(counts_of(b, ends, b.Add(total, 1)), np.int64(0)), [0], [-1])
    return rows, b.Sub(b.Range(0, total, 1), b.Gather(splits, rows))


@flex("RaggedRange")
def ranges(b: Context, *bounds: Value) -> list[Value]:
    starts, limits, steps = (b.Reshape(bound, [-1]) for bound in bounds)
    span, step = (b.cast(each, ir.DataType.DOUBLE) for each in (b.Sub(limits, starts), steps))
    lengths = b.Max(b.cast(b.Neg(b.Floor(b.Neg(b.Div(span, step)))), INT64), 0)
    rows, places = _rows(b, splits := _splits(b, lengths))
    first, gap = (b.Gather(b.Expand(each, b.sizes(lengths)), rows) for each in (starts, steps))
    return [splits, b.Add(first, b.Mul(b.cast(places, b.operator.outputs[1].dtype), gap))]


@flex("RaggedGather")
def gather(b: Context, *inputs: Value) -> list[Value]:
    *nested, values, indices = inputs
    found = []
    for axis in range(1, b.rank(indices)):  # The indices' own axes become rows of one length.
        count = b.Add(b.ReduceProd(b.sizes(indices, 0, axis), keepdims=0), 1)
        found.append(b.Mul(b.Range(0, count, 1), b.size(indices, axis)))
    picked = b.Reshape(b.int64(indices), [-1])
    for splits in map(b.int64, nested):
        found.append(_splits(b, b.Gather(_lengths(b, splits), picked)))
        rows, places = _rows(b, found[-1])
        picked = b.Add(b.Gather(b.Gather(splits, picked), rows), places)
    return [*found, b.Gather(values, picked)]


def _coordinates(b: Context, kinds: Sequence[str], parts: Sequence[Value]) -> tuple[Value, Value]:
    """Return each value's index along the outer and the ragged axes, and the bounding shape."""
    indices, shape = None, list[Value]()
    for kind, part in zip(kinds, map(b.int64, parts), strict=True):
        if kind == "FIRST_DIM_SIZE":
            shape.append(part)
            continue
        if kind == "VALUE_ROWIDS":
            part = _splits(
                b, counts_of(b, part, shape[0] if indices is None else b.size(indices, 0))
            )
        shape += [] if shape else [b.Sub(b.sizes(part), 1)]
        shape.append(b.ReduceMax(b.vector(_lengths(b, part), 0)))
        rows, places = (b.Unsqueeze(each, [1]) for each in _rows(b, part))
        outer: Value = rows if indices is None else b.Gather(indices, b.Squeeze(rows, [1]))
        indices = b.Concat(outer, places, axis=1)
    assert indices is not None
    return indices, b.vector(*shape)


@flex("RaggedTensorToTensor")
def to_dense(
    b: Context,
    shape: Value,
    values: Value,
    fill: Value,
    *parts: Value,
    row_partition_types: Sequence[str],
) -> Value:
    """A size of -1, or a shape of unknown rank, is as large as the values need."""
    indices, sizes = _coordinates(b, row_partition_types, parts)
    if b.rank(shape):
        wanted = b.Slice(b.int64(shape), [0], b.sizes(sizes))
        sizes = b.Where(b.Less(wanted, 0), sizes, wanted)
        is_inside = b.Equal(
            b.ReduceSum(b.cast(b.GreaterOrEqual(indices, sizes), INT64), [1], keepdims=0), 0
        )
        indices, values = kept_rows(b, indices, is_inside), kept_rows(b, values, is_inside)
    return b.ScatterND(b.Expand(fill, b.vector(sizes, b.sizes(values, 1))), indices, values)


@flex("RaggedTensorToSparse")
def to_sparse(b: Context, *inputs: Value) -> list[Value]:
    *nested, values = inputs
    indices, shape = _coordinates(b, ["ROW_SPLITS"] * len(nested), nested)
    for axis in range(1, b.rank(values)):
        count = b.Mul(b.size(indices, 0), width := b.size(values, axis))
        rows, places = (b.op(kind, b.Range(0, count, 1), width) for kind in ("Div", "Mod"))
        indices = b.Concat(b.Gather(indices, rows), b.Unsqueeze(places, [1]), axis=1)
    return [indices, b.Reshape(values, [-1]), b.vector(shape, b.sizes(values, 1))]


@flex("RaggedBincount")
def bincount(
    b: Context,
    splits: Value,
    values: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool = False,
) -> Value:
    rows = _rows(b, splits)[0], b.Sub(b.size(splits, 0), 1)
    return counted(b, values, size, weights, binary_output, rows)


@flex("RaggedTensorToVariant")
def to_variant(b: Context, *inputs: Value, batched_input: bool) -> Value:
    """This is how ``map_fn`` takes a ragged tensor apart. The rows become a sequence."""
    *nested, values = inputs
    if len(nested) != batched_input:
        raise b.unsupported("whose rows are ragged themselves")
    if not nested:
        return values
    rows = b.SplitToSequence(values, _lengths(b, b.int64(nested[0])))
    rows.shape = ir.Shape([None, *b.dims(values)[1:]])
    return rows


@flex("RaggedTensorFromVariant")
def from_variant(b: Context, rows: Value, *, output_ragged_rank: int) -> list[Value]:
    if output_ragged_rank != isinstance(rows.type, ir.SequenceType):
        raise b.unsupported("whose rows are ragged themselves")
    if not output_ragged_rank:
        return [rows]
    values, lengths = joined(b, rows)
    return [_splits(b, lengths), values]
