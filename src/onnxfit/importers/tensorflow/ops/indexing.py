"""Moving elements by computed indices, searching and counting."""

from typing import Any

import numpy as np

from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tensorflow.ops.builtins import as_builtin
from onnxfit.importers.tflite.context import INT64, Context, Value
from onnxfit.importers.tflite.ops.scatter import flat_index, reduce_rows, repeated_like


def counts_of(b: Context, rows: Value, count: Value) -> Value:
    """Return how often each number below ``count`` occurs."""
    return reduce_rows(b, b.Expand(np.int64(1), b.sizes(rows)), rows, count)


def count_to_largest(b: Context, indices: Value) -> Value:
    return b.Add(b.ReduceMax(b.vector(indices, -1)), 1)


def kept_rows(b: Context, x: Value, is_kept: Value) -> Value:
    return b.Compress(x, is_kept, axis=0)


@flex("Size")
def size(b: Context, x: Value) -> Value:
    return b.Size(b.column(x, 0) if b.input(0).is_complex else x)


@flex("ShapeN")
def shapes(b: Context, *inputs: Value) -> list[Value]:
    return [b.sizes(x, 0, -1 if b.input(i).is_complex else None) for i, x in enumerate(inputs)]


@flex("OnesLike")
def ones_like(b: Context, x: Value) -> Value:
    if b.output.is_complex:
        return b.Expand(b.const([1, 0], x.dtype), b.sizes(x))
    return b.Expand(b.const(1, b.output.dtype), b.sizes(x))


@flex("Empty")
def empty(b: Context, shape: Value) -> Value:
    return b.Expand(b.const(0, b.output.dtype), b.int64(shape))


@flex("Roll")
def roll(b: Context, x: Value, shifts: Value, axes: Value) -> Value:
    for index, axis in enumerate(np.ravel(b.static(axes, "axes"))):
        along = int(axis) % (b.rank(x) - b.output.is_complex)
        sources = b.Sub(b.positions(x, along), b.column(b.vector(shifts), index))
        x = b.Gather(x, b.Mod(sources, b.size(x, along)), axis=along)
    return x


@flex("InvertPermutation")
def invert_permutation(b: Context, x: Value) -> Value:
    if (known := b.array(x)) is not None:
        return b.const(np.argsort(known), x.dtype)
    return b.ScatterElements(b.int64(x), x, b.positions(x))


@flex("ListDiff")
def list_difference(b: Context, x: Value, y: Value) -> list[Value]:
    if (ours := b.array(x)) is not None and (theirs := b.array(y)) is not None:
        places = np.flatnonzero(~np.isin(ours, theirs))
        return [b.const(ours[places]), b.const(places)]
    matches = b.ReduceSum(b.cast(b.Equal(b.Unsqueeze(x, [1]), y), INT64), [1], keepdims=0)
    return [kept_rows(b, each, b.Equal(matches, 0)) for each in (x, b.positions(x))]


@flex("UniqueWithCounts", "UniqueV2", "UniqueWithCountsV2")
def unique(b: Context, x: Value, axis: Value | None = None) -> list[Value]:
    along = np.ravel(b.static(axis, "an axis")).tolist() if axis else []
    x = b.int64(x) if x.dtype and x.dtype.is_integer() else x
    values, _, *others = b.node(
        "Unique", x, sorted=0, axis=along[0] if along else None, outputs=4
    ).outputs
    return [values, *others][: len(b.operator.outputs)]


@flex("LowerBound", "UpperBound")
def search_sorted(b: Context, rows: Value, values: Value) -> Value:
    op_type = "Less" if op_name(b) == "LowerBound" else "LessOrEqual"
    is_before = b.op(op_type, b.Unsqueeze(rows, [1]), b.Unsqueeze(values, [2]))
    return b.ReduceSum(b.cast(is_before, INT64), [2], keepdims=0)


@flex("UnravelIndex")
def unravel(b: Context, indices: Value, shape: Value) -> Value:
    rest, parts = b.int64(indices), []
    for axis in reversed(range(b.fixed_dims(shape)[0])):
        parts.append(b.Mod(rest, length := b.column(b.int64(shape), axis)))
        rest = b.Div(rest, length)
    return b.pack(parts[::-1])


@flex("TensorScatterUpdate")
def scatter_update(b: Context, x: Value, indices: Value, updates: Value) -> Value:
    return b.ScatterND(
        x, b.int64(indices if b.rank(indices) > 1 else b.Unsqueeze(indices, [1])), updates
    )


@flex("TensorScatterAdd", "TensorScatterSub", "TensorScatterMax", "TensorScatterMin")
def scatter_combine(b: Context, x: Value, indices: Value, updates: Value) -> Value:
    """ScatterND's threads would race on a place that is updated twice."""
    kind, depth = op_name(b).removeprefix("TensorScatter"), b.fixed_dims(indices, -1)[0]
    rows = b.Reshape(flat_index(b, indices, b.sizes(x), depth), [-1])
    flat = b.Reshape(
        x, b.vector(b.ReduceProd(b.sizes(x, 0, depth)), b.sizes(x, depth)), allowzero=1
    )
    updates = b.Reshape(updates, b.vector(b.sizes(rows), b.sizes(x, depth)), allowzero=1)
    updates, reduction = (b.Neg(updates), "add") if kind == "Sub" else (updates, kind.lower())
    flat = b.ScatterElements(flat, repeated_like(b, rows, updates, 0), updates, reduction=reduction)
    return b.Reshape(flat, b.sizes(x), allowzero=1)


@flex("TensorStridedSliceUpdate", "StridedSliceGrad")
def strided_update(
    b: Context,
    x: Value,
    *rest: Value,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """The same slice of each element's number says where the new values go."""
    masks: dict[str, Any] = {k: v for k, v in locals().items() if k.endswith("_mask")}
    *bounds, update = rest
    if op_name(b) == "StridedSliceGrad":
        x = b.Expand(b.const(0, update.dtype), b.int64(x))
    flat = b.Reshape(x, [-1])
    places = as_builtin(
        b, "STRIDED_SLICE", b.Reshape(b.positions(flat), b.sizes(x)), *bounds, **masks
    )
    update = b.Reshape(b.Expand(update, b.sizes(places)), [-1])
    return b.Reshape(b.ScatterElements(flat, b.Reshape(places, [-1]), update), b.sizes(x))


@flex("DynamicPartition")
def partition(b: Context, x: Value, parts: Value) -> list[Value]:
    if (count := b.rank(parts)) != 1:
        x, parts = b.Reshape(x, b.vector(-1, b.sizes(x, count))), b.Reshape(parts, [-1])
    return [kept_rows(b, x, b.Equal(parts, index)) for index in range(len(b.operator.outputs))]


@flex("DynamicStitch", "ParallelDynamicStitch")
def stitch(b: Context, *inputs: Value) -> Value:
    """Of several rows for one place, the last stays."""
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row, places = b.sizes(parts[0], b.rank(indices[0])), b.vector(*indices)
    flat = [
        b.Reshape(part, b.vector(b.Size(index), row), allowzero=1)
        for index, part in zip(indices, parts, strict=True)
    ]
    if (known := b.array(places)) is not None:
        last = np.zeros(known.max(initial=-1) + 1, np.int64)
        last[known] = np.arange(len(known))
        return b.Gather(b.Concat(*flat, axis=0), last)
    sources = reduce_rows(b, b.positions(places), places, count_to_largest(b, places), "max")
    return b.Gather(b.Concat(*flat, axis=0), b.Max(sources, 0))


@flex("SegmentMax", "SegmentMin", "SegmentProd", "SegmentMean")
@flex("SegmentMaxV2", "SegmentMinV2", "SegmentProdV2", "SegmentSumV2")
def segments(b: Context, x: Value, rows: Value, count: Value | None = None) -> Value:
    kind = op_name(b).removeprefix("Segment").removesuffix("V2")
    return by_segment(b, kind, x, rows, count)


def by_segment(b: Context, kind: str, x: Value, rows: Value, given: Value | None) -> Value:
    """Reduce rows by their segments. With no count given, an empty segment's extremes are 0."""
    rows = b.int64(rows)
    count = count_to_largest(b, rows) if given is None else b.vector(given)
    reduction = {"Max": "max", "Min": "min", "Prod": "mul"}.get(kind, "add")
    y = reduce_rows(b, x, rows, count, reduction)
    if kind in ("Sum", "Prod") or (given and reduction != "add"):
        return y
    members = b.Reshape(counts_of(b, rows, count), [-1] + [1] * (b.rank(x) - 1))
    if reduction != "add":
        return b.Where(b.Greater(members, 0), y, 0)
    divisor = b.cast(b.Max(members, 1), b.output.dtype)
    return b.Div(y, divisor if kind == "Mean" else b.Sqrt(divisor))


@flex("Bincount", "DenseBincount")
def bincount(
    b: Context, x: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    values = b.Reshape(x, [-1])
    if op_name(b) == "Bincount" or b.rank(x) == 1:
        return counted(b, values, size, weights, binary_output)
    rows = b.Reshape(repeated_like(b, b.positions(x), x, 0), [-1])
    return counted(b, values, size, weights, binary_output, (rows, b.size(x, 0)))


def counted(
    b: Context,
    values: Value,
    size: Value,
    weights: Value,
    is_binary: bool,
    rows: tuple[Value, Value] | None = None,
) -> Value:
    """Count a vector's values below ``size``. ``rows`` has each one's row, and their number."""
    values, size = b.int64(values), b.reshape(b.int64(size), [])
    # Empty weights mean ones, and what is too large goes to one more bin.
    ones = b.Expand(b.const(1, b.output.dtype), b.sizes(values))
    if 0 not in b.dims(weights) and not is_binary:
        ones = b.Slice(b.Concat(b.Reshape(weights, [-1]), ones, axis=0), [0], b.sizes(values))
    bins, width = b.Min(values, size), b.Add(size, 1)
    if rows is None:
        totals = reduce_rows(b, ones, bins, width)
    else:
        totals = reduce_rows(b, ones, b.Add(b.Mul(rows[0], width), bins), b.Mul(rows[1], width))
        totals = b.Reshape(totals, b.vector(rows[1], width), allowzero=1)
    totals = b.Slice(totals, [0], [-1], [-1])
    return b.Min(totals, 1) if is_binary else totals
