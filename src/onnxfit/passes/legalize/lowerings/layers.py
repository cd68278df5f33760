"""Normalisation and matrix products."""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.edit import is_used
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.shapes import rank, static_shape
from onnxfit.passes.legalize.lowerings.registry import Lowered, dtype_of, given, lowers, on_integers
from onnxfit.passes.legalize.retyping import cast


@lowers("LayerNormalization", "RMSNormalization")
def normalize_last_axes(b: Builder, node: ir.Node) -> Lowered:
    """The variance is taken about the mean: the function body's ``E[x*x] - E[x]^2`` cancels."""
    x, scale, *bias = given(node)
    axis, count = attribute(node, "axis", -1), rank(x)
    if axis >= 0 and count is None:
        return None
    axes = list(range(axis, 0 if axis < 0 else count or 0))
    stash = ir.DataType(attribute(node, "stash_type", 1))
    wide = b.cast(x, dtype_of(x) if dtype_of(x).bitwidth > stash.bitwidth else stash)
    mean = b.ReduceMean(wide, axes=axes) if node.op_type == "LayerNormalization" else None
    centred = wide if mean is None else b.Sub(wide, mean)
    variance = b.ReduceMean(b.Mul(centred, centred), axes=axes)
    deviation = b.Sqrt(b.Add(variance, attribute(node, "epsilon", 1e-5)))
    result = b.Mul(b.cast(b.Div(centred, deviation), dtype_of(scale)), scale)
    if bias:
        result = b.Add(result, *bias)
    if mean is None or not any(map(is_used, node.outputs[1:])):
        return result
    return [result, b.cast(mean, stash), b.cast(b.Reciprocal(deviation), stash)]


@lowers("GroupNormalization")
def normalize_groups(b: Builder, node: ir.Node) -> Lowered:
    x, scale, bias = given(node)
    groups, count, schema = attribute(node, "num_groups"), rank(x), schema_of(b.model, node)
    if count is None or schema is None:
        return None
    grouped, shape = b.Reshape(x, [0, groups, -1]), static_shape(x) or b.Shape(x)
    epsilon = attribute(node, "epsilon", 1e-5)
    if schema.since < 21:  # Scale and bias are per group.
        return b.Reshape(b.InstanceNormalization(grouped, scale, bias, epsilon=epsilon), shape)
    plain = b.InstanceNormalization(grouped, [1] * groups, [0] * groups, epsilon=epsilon)
    scale, bias = (b.Reshape(value, [-1, *[1] * (count - 2)]) for value in (scale, bias))
    return b.Add(b.Mul(b.Reshape(plain, shape), scale), bias)


@lowers("BatchNormalization")
def scale_and_shift(b: Builder, node: ir.Node) -> Lowered:
    x, *statistics = given(node)
    count = rank(x)
    if count is None or attribute(node, "training_mode") or not attribute(node, "spatial", 1):
        return None
    wide = max((ir.DataType.FLOAT, dtype_of(x)), key=lambda dtype: dtype.bitwidth)
    scale, bias, mean, variance = (
        b.Reshape(cast(b, value, wide), [-1, *[1] * (count - 2)]) for value in statistics
    )
    factor = b.Div(scale, b.Sqrt(b.Add(variance, attribute(node, "epsilon", 1e-5))))
    return b.cast(b.Add(b.Mul(b.Sub(b.cast(x, wide), mean), factor), bias), dtype_of(x))


@lowers("Gemm")
def gemm(b: Builder, node: ir.Node) -> Lowered:
    left, right, *bias = given(node)
    alpha, beta = attribute(node, "alpha", 1), attribute(node, "beta", 1)
    if on_integers(node) and (alpha, beta) != (1, 1):
        return None
    if attribute(node, "transA"):
        order = list(range(rank(left) or 2))
        left = b.Transpose(left, perm=[*order[:-2], *reversed(order[-2:])])
    right = b.Transpose(right) if attribute(node, "transB") else right
    result = b.MatMul(left, right)
    result = result if alpha == 1 else b.Mul(result, alpha)
    if not bias or beta == 0:
        return result
    return b.Add(result, bias[0] if beta == 1 else b.Mul(bias[0], beta))
