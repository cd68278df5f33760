"""Comparisons and logic. Integers never pass through a float, and NaN compares false."""

import math

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.passes.legalize.lowerings.registry import (
    Lowered,
    dtype_of,
    given,
    lowers,
    on_integers,
    reduction_settings,
)

_BOOL, _INT32 = ir.DataType.BOOL, ir.DataType.INT32


@lowers("Greater", "Less", "GreaterOrEqual", "LessOrEqual")
def compare_by_maximum(b: Builder, node: ir.Node) -> Lowered:
    if not on_integers(node):
        return None
    x, y = given(node)
    larger = x if node.op_type in ("GreaterOrEqual", "Less") else y
    is_larger = b.Equal(b.Max(x, y), larger)
    return is_larger if node.op_type.endswith("OrEqual") else b.Not(is_larger)


@lowers("GreaterOrEqual", "LessOrEqual")
def compare_by_opposite(b: Builder, node: ir.Node) -> Lowered:
    opposite = "Less" if node.op_type == "GreaterOrEqual" else "Greater"
    return b.Not(b.op(opposite, *node.inputs)) if on_integers(node) else None


@lowers("GreaterOrEqual", "LessOrEqual")
def strictly_or_equal(b: Builder, node: ir.Node) -> Lowered:
    return b.Or(b.op(node.op_type.removesuffix("OrEqual"), *node.inputs), b.Equal(*node.inputs))


@lowers("Greater", "Less")
def mirrored(b: Builder, node: ir.Node) -> Lowered:
    return b.op("Less" if node.op_type == "Greater" else "Greater", *reversed(node.inputs))


@lowers("Equal")
def neither_greater_nor_less(b: Builder, node: ir.Node) -> Lowered:
    x, y = given(node)
    differs = b.Or(b.Greater(x, y), b.Less(x, y))
    if not on_integers(node):
        differs = b.Or(differs, b.Or(b.IsNaN(x), b.IsNaN(y)))
    return b.Not(differs)


@lowers("Or", "And")
def de_morgan(b: Builder, node: ir.Node) -> Lowered:
    return b.Not(b.op("And" if node.op_type == "Or" else "Or", *map(b.Not, node.inputs)))


@lowers("Or", "And")
def as_numbers(b: Builder, node: ir.Node) -> Lowered:
    numbers = [b.cast(value, _INT32) for value in given(node)]
    return b.cast(b.op("Max" if node.op_type == "Or" else "Mul", *numbers), _BOOL)


@lowers("Xor")
def one_but_not_both(b: Builder, node: ir.Node) -> Lowered:
    return b.And(b.Or(*node.inputs), b.Not(b.And(*node.inputs)))


@lowers("Not")
def one_minus(b: Builder, node: ir.Node) -> Lowered:
    return b.cast(b.Sub(1, b.cast(given(node)[0], _INT32)), _BOOL)


@lowers("ReduceMax", "ReduceMin")
def any_or_all(b: Builder, node: ir.Node) -> Lowered:
    """Comparing, unlike a cast back, is also right for what an empty reduction gives."""
    x = given(node)[0]
    if x.dtype != _BOOL:
        return None
    return b.Greater(b.op(node.op_type, b.cast(x, _INT32), **reduction_settings(b, node)), 0)


@lowers("IsNaN")
def unequal_to_itself(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    return b.Not(b.Equal(x, x))


@lowers("IsNaN")
def unordered(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    return b.Not(b.Or(b.Greater(x, 0), b.Less(x, 1)))


@lowers("IsInf")
def beyond_the_largest(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    positive, negative = (attribute(node, f"detect_{side}", 1) for side in ("positive", "negative"))
    if dtype_of(x).bitwidth < 16 or not (positive or negative):
        return None
    return b.Equal(b.Abs(x) if positive and negative else x, math.inf if positive else -math.inf)
