"""Bounds of the operators that move, pick or average elements, by channel where they can."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.kinds import MOVERS, VIEWS
from onnxfit.graph.shapes import dims, rank
from onnxfit.graph.shapes.symbolic import integers
from onnxfit.graph.tensors import Array
from onnxfit.precision.analysis.bounds.bound import (
    UNBOUNDED,
    ZERO,
    Bound,
    absolute,
    multiply,
    union,
)

MOST_ELEMENTS = 1 << 16
"""A bound with more is merged, since it costs more than it tells."""

_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
_MEANS = frozenset({"ReduceMean", "ReduceMax", "ReduceMin", "TopK"})
_SUMS = frozenset({"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "CumSum"})
MOVING = MOVERS - {"Where"} | _POOLS | _MEANS | _SUMS | {"Pad", "Resize", "Upsample", "Trilu"}


def moved_bounds(model: ir.Model, node: ir.Node, bounds: Sequence[Bound | None]) -> list[Bound]:
    """Return a bound for each output. An input's is None if it adds no element of its own."""
    kind, x, result = node.op_type, bounds[0] or ZERO, node.outputs[0]
    count = rank(node.inputs[0]) or 0
    if kind == "Concat":
        return [_concatenated(node, bounds)]
    if kind in VIEWS:
        return [x if kind == "Identity" else _reshaped(x, dims(node.inputs[0]), dims(result))]
    if kind == "Transpose" and count:
        return [_transposed(x, attribute(node, "perm") or range(count)[::-1])]
    if kind == "Split" and count:
        return _split(node, x, attribute(node, "axis", 0) % count - count)
    if kind == "Slice" and count and (axes := integers(model, node, "axes")):
        part = x.merged(axis % count - count for axis in axes)
        keeps_rows = x.ball is not None and all(a % count - count != x.ball.axis for a in axes)
        return [replace(part, ball=x.ball) if keeps_rows else part]
    if kind == "Gather" and count and (axis := attribute(node, "axis", 0) % count - count) < -1:
        rows = _trailing(x, -axis - 1)
        return [replace(rows, ball=x.ball) if x.ball and x.ball.axis > axis else rows]
    if kind == "Expand":
        return [Bound(x.low, x.high)]
    if kind in _POOLS and count:  # Padding may count as zeros.
        return [union([x.merged(range(2 - count, 0)), ZERO])]
    if kind in _SUMS:
        return [_summed(node, x.merged())]
    if kind == "Pad":
        fill = bounds[2] if operand(node, 2) else Bound.between(*[attribute(node, "value", 0)] * 2)
        return [union([x.merged(), (fill or UNBOUNDED).merged()])]
    if kind in ("Resize", "Upsample", "Trilu"):
        fill = attribute(node, "extrapolation_value", 0)
        overshoots = attribute(node, "mode") == "cubic"
        return [UNBOUNDED if overshoots else union([x.merged(), Bound.between(fill, fill)])]
    return [x.merged()] * (len(node.outputs) if kind == "Split" else 1)


def _trailing(x: Bound, count: int) -> Bound:
    """Keep only what a bound says along its last axes."""
    part = x.merged(range(-x.low.ndim, -count))
    return part.moved(lambda end: end.reshape(end.shape[max(end.ndim - count, 0) :]))


def _reshaped(x: Bound, before: list[int | None] | None, after: list[int | None] | None) -> Bound:
    if not before or not after:
        return x.merged()
    ball = x.ball if x.ball and x.ball.axis == -1 and after[-1] == x.ball.radius.size else None
    # The last axes of one shape that fill a whole number of times the last ones of the other.
    for kept in range(min(x.low.ndim, len(before)), 0, -1):
        tail = [size or 0 for size in before[-kept:]]
        for width in range(1, len(after) + 1) if all(tail) else ():
            shape = [size or 0 for size in after[-width:]]
            if 0 < math.prod(shape) <= MOST_ELEMENTS and math.prod(shape) % math.prod(tail) == 0:
                part = _trailing(x, kept)
                low, high = (
                    np.resize(np.broadcast_to(e, tail), shape) for e in (part.low, part.high)
                )
                return Bound(low, high, ball)
    return replace(x.merged(), ball=ball)


def _transposed(x: Bound, perm: Sequence[int]) -> Bound:
    count = len(perm)
    result = x.moved(lambda end: end.reshape((1,) * (count - end.ndim) + end.shape).transpose(perm))
    ball = x.ball and replace(x.ball, axis=list(perm).index(x.ball.axis + count) - count)
    return Bound(result.low, result.high, ball, x.sums_to_one and perm[-1] == count - 1)


def _split(node: ir.Node, x: Bound, axis: int) -> list[Bound]:
    sizes = [(dims(value) or [None] * -axis)[axis] for value in node.outputs]
    if -x.low.ndim > axis or x.low.shape[axis] == 1 or None in sizes:
        return [x.merged([axis])] * len(sizes)
    edges = np.cumsum([size or 0 for size in sizes])[:-1]
    return list(
        map(Bound, np.split(x.low, edges, axis), np.split(x.high, edges, axis), strict=True)
    )


def _concatenated(node: ir.Node, bounds: Sequence[Bound | None]) -> Bound:
    count, parts = rank(node.outputs[0]), [bound for bound in bounds if bound is not None]
    if not count or not parts:
        return union(each.merged() for each in parts or [UNBOUNDED])
    axis = attribute(node, "axis") % count - count
    sizes = [(dims(value) or [None] * count)[axis] for value in node.inputs]
    flat = [part.merged([axis]) for part in parts]
    if not all(sizes) or len(parts) < len(sizes) or sum(filter(None, sizes)) > MOST_ELEMENTS:
        return union(flat)
    shape = list(np.broadcast_shapes((1,) * -axis, *(part.low.shape for part in flat)))

    def joined(ends: list[Array]) -> Array:
        shapes = ([*shape[:axis], size or 0, *shape[len(shape) + axis + 1 :]] for size in sizes)
        return np.concatenate(list(map(np.broadcast_to, ends, shapes, strict=True)), axis)

    return Bound(joined([part.low for part in parts]), joined([part.high for part in parts]))


def _summed(node: ir.Node, x: Bound) -> Bound:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    terms = math.inf
    if before is not None and after is not None and before.count(None) == after.count(None):
        whole, left = (math.prod(size for size in each if size) for each in (before, after))
        terms = whole / left if node.op_type != "CumSum" else math.inf if None in before else whole
    if node.op_type not in ("ReduceSum", "CumSum"):
        x = absolute(x).through(np.square) if node.op_type == "ReduceSumSquare" else absolute(x)
    return multiply(x, Bound.between(0, terms))
