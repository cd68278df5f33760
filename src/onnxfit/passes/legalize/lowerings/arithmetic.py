"""Elementwise arithmetic and reductions."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, operand, scalar
from onnxfit.graph.shapes import static_shape
from onnxfit.graph.tensors import derived
from onnxfit.passes.legalize.lowerings.registry import (
    Lowered,
    dtype_of,
    given,
    lowers,
    on_integers,
    reduction_settings,
)


@lowers("Abs")
def absolute(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    return b.Max(x, b.Neg(x)) if dtype_of(x).is_signed() else x


@lowers("Neg")
def negate(b: Builder, node: ir.Node) -> Lowered:
    return b.Mul(node.inputs[0], -1)


@lowers("Sign")
def sign(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    if on_integers(node):
        return b.Max(b.Min(x, 1), -1) if dtype_of(x).is_signed() else b.Min(x, 1)
    # Zero and NaN stay as they are.
    return b.Where(b.Greater(x, 0), 1, b.Where(b.Less(x, 0), -1, x))


@lowers("Reciprocal")
def reciprocal(b: Builder, node: ir.Node) -> Lowered:
    return b.Div(1, node.inputs[0])


@lowers("Ceil", "Floor")
def round_the_other_way(b: Builder, node: ir.Node) -> Lowered:
    return b.Neg(b.op("Floor" if node.op_type == "Ceil" else "Ceil", b.Neg(node.inputs[0])))


@lowers("Pow")
def small_power(b: Builder, node: ir.Node) -> Lowered:
    x, exponent = given(node)
    power = scalar(exponent)
    if power not in (1, 2, 3, 4) or x.shape is None or x.shape != node.outputs[0].shape:
        return None
    return reduce(b.Mul, [x] * int(power))


@lowers("Mod")
def remainder(b: Builder, node: ir.Node) -> Lowered:
    if not on_integers(node):
        return None
    x, y = given(node)
    truncated = b.Sub(x, b.Mul(b.Div(x, y), y))
    if attribute(node, "fmod", 0) or not dtype_of(x).is_signed():
        return truncated
    opposed = b.Equal(b.Mul(b.Sign(truncated), b.Sign(y)), -1)
    return b.Where(opposed, b.Add(truncated, y), truncated)


@lowers("Sum", "Mean")
def total(b: Builder, node: ir.Node) -> Lowered:
    result = reduce(b.Add, given(node))
    return b.Div(result, len(node.inputs)) if node.op_type == "Mean" else result


@lowers("Max", "Min")
def extreme_by_comparing(b: Builder, node: ir.Node) -> Lowered:
    def pick(x: ir.Value, y: ir.Value) -> ir.Value:
        first = b.op("Greater" if node.op_type == "Max" else "Less", x, y)
        return b.Where(first if on_integers(node) else b.Or(first, b.IsNaN(x)), x, y)

    return reduce(pick, given(node))


@lowers("Max", "Min")
def extreme_by_wrapping(b: Builder, node: ir.Node) -> Lowered:
    """Runtimes lack Where for uint64, and no other type holds it. Its differences wrap back."""
    if (dtype := dtype_of(given(node)[0])) != ir.DataType.UINT64:
        return None

    def pick(x: ir.Value, y: ir.Value) -> ir.Value:
        first = b.op("Greater" if node.op_type == "Max" else "Less", x, y)
        return b.Add(y, b.Mul(b.Sub(x, y), b.cast(first, dtype)))

    return reduce(pick, given(node))


@lowers("Clip")
def clip(b: Builder, node: ir.Node) -> Lowered:
    x = given(node)[0]
    for op_type, name, position in (("Max", "min", 1), ("Min", "max", 2)):
        if (bound := attribute(node, name, operand(node, position))) is not None:
            x = b.op(op_type, x, bound)
    return x


@lowers("CumSum")
def running_total(b: Builder, node: ir.Node) -> Lowered:
    """Add the input to itself, shifted by 1, 2, 4 and so on."""
    x, where = given(node)
    shape, known = static_shape(x), scalar(where)
    if shape is None or known is None:
        return None
    axis, reverse = int(known) % len(shape), attribute(node, "reverse")

    def shifted(value: ir.Value, by: int) -> ir.Value:
        sizes = [*shape[:axis], by, *shape[axis + 1 :]]
        zeros = b.const(derived(lambda: np.zeros(sizes, dtype_of(x).numpy()), dtype_of(x), sizes))
        start = by if reverse else 0
        kept = b.Slice(value, starts=[start], ends=[start + shape[axis] - by], axes=[axis])
        return b.Concat(*((kept, zeros) if reverse else (zeros, kept)), axis=axis)

    result = shifted(x, 1) if attribute(node, "exclusive") and shape[axis] else x
    for step in range(max(shape[axis] - 1, 0).bit_length()):
        result = b.Add(result, shifted(result, 2**step))
    return result


@lowers("ReduceMax", "ReduceMin")
def extreme_of_complement(b: Builder, node: ir.Node) -> Lowered:
    """``-1 - x`` reverses the order of signed integers, and unlike ``-x`` never overflows."""
    x = given(node)[0]
    if not (dtype_of(x).is_integer() and dtype_of(x).is_signed()):
        return None
    opposite = "ReduceMin" if node.op_type == "ReduceMax" else "ReduceMax"
    return b.Sub(-1, b.op(opposite, b.Sub(-1, x), **reduction_settings(b, node)))
