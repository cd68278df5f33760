"""Quantised arithmetic with a small constant, such as an input's mean and scale."""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.graph.tensors import INLINE_BYTES
from onnxfit.passes.ort_cpu.channels import channel_count
from onnxfit.passes.ort_cpu.operands import byte_dequantizer, zero_points
from onnxfit.passes.rewrite import copy_node, first, set_input, take_name
from onnxfit.passes.simplify.qdq.groups import is_per_tensor
from onnxfit.passes.weights import dense

_FEW_CHANNELS = 32


def add_negated(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """There is an integer kernel for Add and none for Sub, and ``255 - q`` negates a uint8."""
    if (found := _constant_side(node, 1)) is None:
        return None
    right, stored = found
    zeros = zero_points(right)
    if zeros is None or stored.dtype != ir.DataType.UINT8:
        return None
    b = Builder(model, before=node)
    mirrored, zero = (b.const(255 - each, stored.dtype) for each in (stored.numpy(), zeros))
    negated = copy_node(model, right, node, mirrored, right.inputs[1], zero)
    return take_name(model, b.Add(first(node), negated), node.outputs[0])


def repeat_along_row(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """Integer images have their channels last, where a number for each costs a call per pixel."""
    for side in (0, 1):
        found, image = _constant_side(node, side), node.inputs[1 - side]
        count = channel_count(image)
        if found is None or not 1 < count <= _FEW_CHANNELS:
            continue
        width = (dims(image) or [None])[-1] or 1
        if width > 1 and static_shape(node.inputs[side]) in ((count, 1, 1), (1, count, 1, 1)):
            row = Builder(model, before=node).Expand(first(found[0]), [1, count, 1, width])
            set_input(node, side, copy_node(model, found[0], node, row))
            return node.outputs[0]
    return None


def _constant_side(node: ir.Node, side: int) -> tuple[ir.Node, ir.TensorProtocol] | None:
    """Return one input's DequantizeLinear and its small constant, if both inputs are 8-bit."""
    dequantize = byte_dequantizer(node.inputs[side])
    if not dequantize or not is_per_tensor(dequantize):
        return None
    stored = dense(first(dequantize))
    if stored is None or stored.nbytes > INLINE_BYTES:
        return None
    return (dequantize, stored) if byte_dequantizer(node.inputs[1 - side]) else None
