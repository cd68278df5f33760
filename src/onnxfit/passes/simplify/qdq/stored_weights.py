"""Rearrange a narrow weight as it is stored, not each time that it has been widened.

Transpose(Cast(w))  ->  Cast(Transpose(w)), of which the inner node then folds
"""

import math

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.shapes import rank, static_shape
from onnxfit.passes.rewrite import copy_node, first, take_name
from onnxfit.passes.simplify.layout.transposes import permutation
from onnxfit.passes.simplify.qdq.groups import is_per_tensor, transposed_parameters
from onnxfit.passes.weights import expander


def move_onto_weight(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """Move a Transpose, a Gather or any kind of Reshape before the widening of a weight."""
    widen = expander(node.inputs[0])
    if widen is None or any(constant_tensor(value) is None for value in node.inputs[1:]):
        return None
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    if before is None or after is None or math.prod(after) > math.prod(before):
        return None
    parameters: list[ir.Value | None] = []
    changes = {}
    if widen.op_type == "DequantizeLinear" and not is_per_tensor(widen):
        if (axis := _new_axis(node, widen, before, after)) is None:
            return None
        changes["axis"] = axis
        if node.op_type == "Transpose":
            parameters = transposed_parameters(model, widen, permutation(node) or (), node)
    moved = copy_node(model, node, node, first(widen))
    result = copy_node(model, widen, node, moved, *parameters, **changes)
    return take_name(model, result, node.outputs[0])


def _new_axis(
    node: ir.Node, dequantize: ir.Node, before: tuple[int, ...], after: tuple[int, ...]
) -> int | None:
    """Return where the axis that has its own scales ends up, if it stays whole."""
    axis: int = attribute(dequantize, "axis", 1) % len(before)
    if node.op_type == "Transpose":
        return (permutation(node) or ()).index(axis)
    if attribute(dequantize, "block_size"):
        return None
    if node.op_type == "Gather":
        elsewhere = attribute(node, "axis", 0) % len(before) != axis
        return axis if elsewhere and rank(node.inputs[1]) == 1 else None
    outer = math.prod(before[:axis])
    whole = (i for i, size in enumerate(after) if size == before[axis])
    return next((i for i in whole if math.prod(after[:i]) == outer), None)
