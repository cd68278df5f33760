"""Sparse tensors inside a model. Each is its indices, its values and its dense shape."""

import numpy as np

from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tensorflow.ops.indexing import (
    by_segment,
    counted,
    counts_of,
    invert_permutation,
    kept_rows,
    unravel,
)
from onnxfit.importers.tflite.context import INT64, Context, Value
from onnxfit.importers.tflite.ops.scatter import flat_index, reduce_rows


def sorting_order(b: Context, keys: Value) -> Value:
    """Return the positions that put a vector in order. Equal keys keep theirs."""
    return b.node("TopK", keys, b.sizes(keys), largest=0, outputs=2).outputs[1]


def _flat(b: Context, indices: Value, shape: Value) -> Value:
    return flat_index(b, indices, shape, b.dims(shape)[0] or b.fixed_dims(indices, 1)[0])


def from_rows(b: Context, values: Value, is_kept: Value) -> list[Value]:
    """Return a sparse matrix of the kept values, with those of each row moved to its front."""
    counts, flat = b.cast(is_kept, INT64), b.Reshape(is_kept, [-1])
    rows = b.Expand(b.Unsqueeze(b.positions(counts), [1]), b.sizes(counts))
    places = b.pack([rows, b.CumSum(counts, np.int64(1), exclusive=1)], -1)
    longest = b.ReduceMax(b.vector(b.ReduceSum(counts, [1], keepdims=0), 0))
    kept = [kept_rows(b, b.Reshape(x, s), flat) for x, s in ((places, [-1, 2]), (values, [-1]))]
    return [*kept, b.vector(b.sizes(counts, 0, 1), longest)]


@flex("SparseReshape")
def reshape(b: Context, indices: Value, shape: Value, wanted: Value) -> list[Value]:
    missing = b.Div(b.ReduceProd(shape), b.Max(b.Abs(b.ReduceProd(wanted)), 1))
    wanted = b.Where(b.Less(wanted, 0), missing, wanted)
    return [b.Transpose(unravel(b, _flat(b, indices, shape), b.Max(wanted, 1))), wanted]


@flex("SparseReorder")
def reorder(b: Context, indices: Value, values: Value, shape: Value) -> list[Value]:
    order = sorting_order(b, _flat(b, indices, shape))
    return [b.Gather(indices, order), b.Gather(values, order)]


@flex("SparseFillEmptyRows")
def fill_empty_rows(
    b: Context, indices: Value, values: Value, shape: Value, fill: Value
) -> list[Value]:
    """Also says which rows were empty, and where each old value went."""
    is_empty = b.Equal(counts_of(b, b.column(indices, 0), b.column(shape, 0)), 0)
    rows = b.Transpose(b.NonZero(is_empty))
    added = b.Pad(rows, b.vector(0, 0, 0, b.Sub(b.sizes(shape), 1)))
    every = b.Concat(indices, added, axis=0)
    order = sorting_order(b, b.column(every, 0))
    filled = b.Concat(values, b.Expand(fill, b.sizes(rows, 0, 1)), axis=0)
    moved = b.Slice(invert_permutation(b, order), [0], b.sizes(values))
    return [b.Gather(every, order), b.Gather(filled, order), is_empty, moved]


@flex(*(f"SparseSegment{k}{n}" for k in ("Sum", "Mean", "SqrtN") for n in ("", "WithNumSegments")))
def segments(
    b: Context, x: Value, indices: Value, rows: Value, count: Value | None = None
) -> Value:
    kind = op_name(b).removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return by_segment(b, kind, b.Gather(x, indices), rows, count)


@flex("SparseTensorDenseMatMul")
def product(
    b: Context,
    indices: Value,
    values: Value,
    shape: Value,
    dense: Value,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Value:
    dense, (outer, inner) = (
        b.transpose(dense, [1, 0] if adjoint_b else [0, 1]),
        (1, 0) if adjoint_a else (0, 1),
    )
    terms = b.Mul(b.Gather(dense, b.column(indices, inner)), b.Unsqueeze(values, [1]))
    return reduce_rows(b, terms, b.column(indices, outer), b.column(shape, outer))


@flex("SparseTensorDenseAdd")
def add_dense(b: Context, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    flat = reduce_rows(b, values, _flat(b, indices, b.int64(shape)), b.Size(dense))
    return b.Add(dense, b.Reshape(flat, b.sizes(dense)))


@flex("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense(b: Context, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    return b.op(op_name(b)[-3:], values, b.GatherND(b.Expand(dense, shape), indices))


@flex("SparseReduceSum")
def total(
    b: Context, indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool = False
) -> Value:
    flat = reduce_rows(b, values, _flat(b, indices, shape), b.ReduceProd(shape))
    return b.ReduceSum(b.Reshape(flat, shape), b.vector(axes), keepdims=keep_dims)


@flex("SparseBincount")
def bincount(
    b: Context,
    indices: Value,
    values: Value,
    shape: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool = False,
) -> Value:
    rows = (b.column(indices, 0), b.column(shape, 0)) if b.fixed_dims(shape) != [1] else None
    return counted(b, values, size, weights, binary_output, rows)


@flex("DenseToDenseSetOperation")
def sets(b: Context, x: Value, y: Value, *, set_operation: str) -> list[Value]:
    """Each last axis is a set. The result lists each set's members in order."""
    if not b.operator.outputs[1].dtype.is_integer():
        raise b.unsupported("on text")
    outer = b.sizes(x, 0, -1)
    x, y = (b.Flatten(b.int64(each), axis=-1) for each in (x, y))
    both = b.Concat(x, y, axis=1)
    ordered = b.node("TopK", both, b.sizes(both, 1), largest=0, outputs=2).outputs[0]

    def is_in(members: Value) -> Value:
        matches = b.Equal(b.Unsqueeze(ordered, [2]), b.Unsqueeze(members, [1]))
        return b.Greater(b.ReduceSum(b.cast(matches, INT64), [2], keepdims=0), 0)

    before = b.Concat(
        b.Sub(b.Slice(ordered, [0], [1], [1]), 1), b.Slice(ordered, [0], [-1], [1]), axis=1
    )
    is_kept = b.Not(b.Equal(ordered, before))
    tests = {
        "a-b": lambda: b.Not(is_in(y)),
        "b-a": lambda: b.Not(is_in(x)),
        "intersection": lambda: b.And(is_in(x), is_in(y)),
    }
    if set_operation != "union":
        is_kept = b.And(is_kept, tests[set_operation]())
    indices, values, shape = from_rows(b, ordered, is_kept)
    wanted = b.vector(outer, b.column(shape, 1))
    return [reshape(b, indices, shape, wanted)[0], values, wanted]


@flex("CTCGreedyDecoder")
def decode_greedily(
    b: Context,
    logits: Value,
    lengths: Value,
    *,
    merge_repeated: bool = False,
    blank_index: int = -1,
) -> list[Value]:
    """Logits are [time, batch, class]. The last result is each path's negated score."""
    labels = b.Transpose(b.ArgMax(logits, axis=2, keepdims=0))
    is_inside = b.Less(b.positions(logits), b.Unsqueeze(b.int64(lengths), [1]))
    is_kept = b.And(
        is_inside, b.Not(b.Equal(labels, b.Mod(np.int64(blank_index), b.size(logits, 2))))
    )
    if merge_repeated:
        is_kept = b.And(is_kept, b.Not(b.Equal(labels, b.Pad(labels, [0, 1, 0, -1], -1))))
    scores = b.Where(is_inside, b.Transpose(b.ReduceMax(logits, [2], keepdims=0)), 0)
    return [*from_rows(b, labels, is_kept), b.Neg(b.ReduceSum(scores, [1]))]
