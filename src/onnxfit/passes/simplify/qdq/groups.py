"""Keep QDQ groups whole, so that a runtime can fuse each into one integer kernel.

A Transpose between an operator and its QuantizeLinear or DequantizeLinear moves to the integers.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand, scalar
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.rewrite import copy_node, first, is_private, kind, made_by, take_name
from onnxfit.passes.simplify.layout.transposes import inverse, permutation

_SMALL_INTEGERS = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


def is_per_tensor(node: ir.Node) -> bool:
    """Say whether a QuantizeLinear or DequantizeLinear has one scale for all elements."""
    return static_shape(operand(node, 1)) in ((), (1,)) and not attribute(node, "block_size")


def zero_point(node: ir.Node) -> float | None:
    """Return a node's only zero point, if it is constant."""
    return 0 if operand(node, 2) is None else scalar(operand(node, 2))


def transposed_parameters(
    model: ir.Model, node: ir.Node, perm: Sequence[int], before: ir.Node
) -> list[ir.Value | None]:
    """Return the scales and zero points for transposed data: only those of blocks change."""
    if not attribute(node, "block_size"):
        return list(node.inputs[1:])
    builder = Builder(model, before=before)
    return [value and builder.Transpose(value, perm=perm) for value in node.inputs[1:]]


def cancel_requantization(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """``QuantizeLinear(DequantizeLinear(q))`` is ``q`` when both have the same parameters."""
    inner = made_by(node.inputs[0], "DequantizeLinear")
    if inner is None or not is_per_tensor(node) or not is_per_tensor(inner):
        return None
    source, scale = first(inner), constant(inner.inputs[1])
    if source.dtype != node.outputs[0].dtype or first(node).dtype != ir.DataType.FLOAT:
        return None
    if source.dtype not in _SMALL_INTEGERS or scale is None or scale.dtype != np.float32:
        return None
    same = scale.item() == scalar(node.inputs[1]) and zero_point(node) == zero_point(inner)
    ordinary = 1e-30 < scale.item() < 1e30 and zero_point(node) is not None
    return source if same and ordinary else None


def quantize_first(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """``QuantizeLinear(Transpose(x))`` becomes ``Transpose(QuantizeLinear(x))``."""
    transpose = made_by(node.inputs[0], "Transpose")
    perm = transpose and permutation(transpose)
    if not transpose or not perm or not is_private(first(node)) or not holds_plain_integers(node):
        return None
    if made_by(transpose.inputs[0], "DequantizeLinear"):
        return None  # The Transpose is a whole group by itself.
    quantized = copy_node(model, node, node, first(transpose), **_axis(node, perm))
    return take_name(model, copy_node(model, transpose, node, quantized), node.outputs[0])


def dequantize_last(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """``Transpose(DequantizeLinear(q))`` becomes ``DequantizeLinear(Transpose(q))``."""
    dequantize, perm = made_by(node.inputs[0], "DequantizeLinear"), permutation(node)
    if not dequantize or not perm or first(dequantize).const_value is not None:
        return None
    whole_group = all(kind(user) == "QuantizeLinear" for user in node.outputs[0].consumers())
    if whole_group or not holds_plain_integers(dequantize):
        return None
    moved = copy_node(model, node, node, first(dequantize))
    result = copy_node(model, dequantize, node, moved, **_axis(dequantize, inverse(perm)))
    return take_name(model, result, node.outputs[0])


def holds_plain_integers(node: ir.Node) -> bool:
    """Say whether a node's quantised side has a type that every Transpose takes, and no blocks."""
    side = node.outputs[0] if node.op_type == "QuantizeLinear" else first(node)
    return side.dtype in _SMALL_INTEGERS and not attribute(node, "block_size")


def _axis(node: ir.Node, destinations: Sequence[int]) -> dict[str, int]:
    return {} if is_per_tensor(node) else {"axis": destinations[attribute(node, "axis", 1)]}
