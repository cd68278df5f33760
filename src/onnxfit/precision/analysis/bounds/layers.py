"""Bounds of norms, and of the products that follow them. A product's holds for its running sums."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.graph.tensors import Array, chunks
from onnxfit.passes.simplify.layout.transposes import permutation
from onnxfit.precision.analysis.bounds.bound import (
    UNBOUNDED,
    ZERO,
    Ball,
    Bound,
    add,
    multiply,
    negate,
    reciprocal,
)

LAST_AXIS_NORMS = {
    # Where each keeps its scale and its bias.
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), (1, 2)),
    "SimplifiedLayerNormalization": (1, None),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2, None),
    "EmbedLayerNormalization": (5, 6),
}
_ONE = Bound.between(1, 1)


def normalized(shape: Sequence[int], scale: Bound | None, bias: Bound | None) -> Bound:
    """What a norm makes is no longer than the root of its width."""
    root = math.sqrt(math.prod(shape))
    ball = Ball(np.full(shape[-1], root), np.zeros(shape[-1]))
    unit = Bound(np.array(-root), np.array(root), ball)
    return add(multiply(unit, scale or _ONE), bias or ZERO)


def last_axis_norm(node: ir.Node, bounds: Sequence[Bound | None]) -> Bound:
    scale, bias = LAST_AXIS_NORMS[node.op_type]
    sizes = dims(node.inputs[0]) if "axis" in node.attributes else None
    shape = sizes[attribute(node, "axis") :] if sizes else static_shape(node.inputs[scale])
    if not shape or not all(shape) or (sizes is None and attribute(node, "axis", -1) != -1):
        return UNBOUNDED
    shift = bounds[bias] if operand(node, bias) and bias else None
    return normalized([size or 0 for size in shape], bounds[scale], shift)


def channel_norm(node: ir.Node, bounds: Sequence[Bound | None]) -> Bound:
    sizes = dims(node.inputs[0])
    if not sizes or attribute(node, "training_mode"):
        return UNBOUNDED
    x, *rest = (bound or UNBOUNDED for bound in bounds)
    scale, bias, *statistics = (_per_channel(each, len(sizes), sizes[1]) for each in rest)
    if node.op_type == "BatchNormalization":
        mean, variance = statistics
        deviation = variance.through(lambda end: np.sqrt(end + attribute(node, "epsilon", 1e-5)))
        unit = multiply(add(x, negate(mean)), reciprocal(deviation))
    else:
        channels = (sizes[1] or math.inf) / attribute(node, "num_groups", sizes[1] or 1)
        root = math.sqrt(channels * math.prod(size or math.inf for size in sizes[2:]))
        unit = Bound.between(-root, root)
    return add(multiply(unit, scale), bias)


def product(node: ir.Node, bounds: Sequence[Bound | None]) -> Bound:
    x, weights, bias = (*(bound or ZERO for bound in bounds), ZERO)[:3]
    count = rank(node.outputs[0]) or 0
    if node.op_type.startswith("Conv"):
        if not count:
            return UNBOUNDED
        reach = _convolution(node, x, weights, count)
        bias = _per_channel(bias, count, None)
    else:
        reach = _matrix_product(node, x, weights) * abs(attribute(node, "alpha", 1.0))
        bias = multiply(bias, Bound.between(*[attribute(node, "beta", 1.0)] * 2))
    reach = np.nan_to_num(reach, nan=math.inf, posinf=math.inf)
    is_magnitude = x.is_magnitude and weights.is_magnitude and attribute(node, "alpha", 1) >= 0
    # Zero is included since a runtime may add the bias first or last.
    ends = Bound.between(np.minimum(bias.low, 0), np.maximum(bias.high, 0))
    return add(Bound.between(0 if is_magnitude else -reach, reach), ends)


def _matrix_product(node: ir.Node, x: Bound, weights: Bound) -> Array:
    tensor, left, right = constant_tensor(node.inputs[1]), *map(dims, node.inputs[:2])
    is_plain = not attribute(node, "transA")
    if tensor is not None and len(tensor.shape) == 2 and is_plain:
        return _by_weights(tensor, x, -1, 1 if attribute(node, "transB") else 0)
    turn = node.inputs[1].producer() if node.inputs[1] and node.op_type == "MatMul" else None
    if (
        permutation(turn) == (1, 0)
        and turn
        and (tied := constant_tensor(turn.inputs[0])) is not None
    ):
        return _by_weights(tied, x, -1, 1)
    if not left or not right or len(right) < 2 or node.op_type == "Gemm" or len(left) < 2:
        terms = (left or [None])[-1 if is_plain else 0] or math.inf
        return np.array(x.peak * weights.peak * terms)
    if x.sums_to_one:
        return weights.merged([-2]).magnitude
    if not (depth := left[-1] or right[-2]):
        return np.array(math.inf)
    rows, columns = (
        np.atleast_2d(x.merged([-2]).magnitude),
        np.atleast_2d(weights.merged([-1]).magnitude),
    )
    rows = np.broadcast_to(rows, (*rows.shape[:-1], depth))
    return np.asarray(rows @ np.broadcast_to(columns, (*columns.shape[:-2], depth, 1)))


def _convolution(node: ir.Node, x: Bound, weights: Bound, count: int) -> Array:
    tensor, shape = constant_tensor(node.inputs[1]), static_shape(node.inputs[1])
    if not shape or not math.isfinite(x.peak):
        return np.array(math.inf)
    groups, taps = attribute(node, "group", 1), math.prod(shape[2:])
    if tensor is None or node.op_type == "ConvTranspose":
        depth = shape[1] if node.op_type == "Conv" else shape[0] // groups
        return np.array(x.peak * weights.peak * depth * taps)
    reach = _by_weights(tensor, x if groups == 1 else x.merged(), 1 - count, 1, taps)
    return reach.reshape(-1, *[1] * (count - 2))


def _by_weights(
    tensor: ir.TensorProtocol, x: Bound, axis: int, summed: int, taps: int = 1
) -> Array:
    """Bound each output of a matrix of weights, whose axis ``summed`` meets the ``axis`` of x."""
    rows, width = tensor.shape.numpy()[0], math.prod(tensor.shape.numpy()[1:])
    depth = width // taps if summed else rows
    ball = x.ball if x.ball and x.ball.axis == axis and x.ball.radius.size == depth else None
    if not tensor.size or not (ball or math.isfinite(x.peak)):
        return np.array(math.inf)

    def vector(values: Array) -> Array:
        return np.repeat(np.broadcast_to(values, depth), taps).astype(np.float32)

    offsets = vector(ball.offset if ball else x.along(axis))
    terms: list[tuple[np.ufunc, Array]] = [(np.abs, offsets)] if offsets.any() else []
    terms += [(np.square, vector(ball.radius**2))] if ball else []
    sums: dict[np.ufunc, Array] = {
        function: np.zeros(rows if summed else width) for function in (np.abs, np.square)
    }
    start = 0
    for chunk in chunks(tensor, width):
        block = chunk.reshape(-1, width).astype(np.float32, copy=False)
        span, start = slice(start, start + len(block)), start + len(block)
        for function, factors in terms:
            if summed:
                sums[function][span] = function(block) @ factors
            else:
                sums[function] += factors[span] @ function(block)
    # Each tap of a kernel meets another pixel, and so another ball.
    return np.asarray(sums[np.abs] + np.sqrt(taps * sums[np.square]))


def _per_channel(bound: Bound, count: int, channels: int | None) -> Bound:
    if bound.low.ndim != 1 or channels not in (None, bound.low.size):
        return bound.merged()
    return bound.moved(lambda end: end.reshape(-1, *[1] * (count - 2)))
