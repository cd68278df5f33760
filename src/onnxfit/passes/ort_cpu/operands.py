"""Looking at the weights and the quantisation around a node."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand
from onnxfit.graph.fixed import is_fixed
from onnxfit.graph.shapes import infer_outputs, rank, static_shape
from onnxfit.graph.tensors import Array
from onnxfit.passes.rewrite import copy_node, first, kind, made_by, set_input
from onnxfit.passes.simplify.qdq.groups import is_per_tensor

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)

QDQ_OPSET = 13
"""From here on scales may be per channel, and Pad, Clip and their kin take integers."""

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
PICTURE_CHANNELS = 4


def has_qdq_opset(model: ir.Model) -> bool:
    return model.opset_imports.get("", 0) >= QDQ_OPSET


def is_contiguous_conv(conv: ir.Node) -> bool:
    """Say whether a Conv has no dilation, and its padding spelt out."""
    is_dilated = set(attribute(conv, "dilations", [1])) != {1}
    return not is_dilated and attribute(conv, "auto_pad", "NOTSET") == "NOTSET"


def is_ordinary_conv(conv: ir.Node) -> bool:
    return is_contiguous_conv(conv) and attribute(conv, "group", 1) == 1


def is_float_conv(conv: ir.Node) -> bool:
    """Say whether a Conv is one for the blocked layout: float32, 2-D, with fixed weights."""
    weights = conv.inputs[1]
    if first(conv).dtype != ir.DataType.FLOAT or len(static_shape(weights) or ()) != 4:
        return False
    return all(map(is_fixed, conv.inputs[1:]))


def byte_dequantizer(value: ir.Value | None) -> ir.Node | None:
    """Return the DequantizeLinear that makes a value from 8-bit integers, without blocks."""
    node = made_by(value, "DequantizeLinear")
    if node is None or first(node).dtype not in BYTES or attribute(node, "block_size"):
        return None
    return node


def with_channels_last(
    b: Builder, image: ir.Value, change: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Rearrange the integers of a dequantised image in the layout that the runtime gives them."""
    dequantize = image.producer()
    assert dequantize is not None
    changed = change(b.Transpose(first(dequantize), perm=TO_CHANNELS_LAST))
    return b.DequantizeLinear(b.Transpose(changed, perm=TO_CHANNELS_FIRST), *dequantize.inputs[1:])


def is_integer_product(node: ir.Node) -> bool:
    return kind(node) in ("Conv", "MatMul", "Gemm") and all(map(byte_dequantizer, node.inputs[:2]))


def fits_int8(weights: Array) -> bool:
    return bool(weights.min(initial=0) >= -128 and weights.max(initial=0) <= 127)


def zero_points(node: ir.Node) -> Array | None:
    """Return a quantising node's zero points as int16, in the shape of its scales, if constant."""
    if operand(node, 2) is None:
        shape = static_shape(node.inputs[1])
        return None if shape is None else np.zeros(shape, np.int16)
    given = constant(node.inputs[2])
    return None if given is None else given.astype(np.int16)


def scale_axis(dequantize: ir.Node) -> int | None:
    """Return the axis that has a scale for each index, if there is one."""
    if is_per_tensor(dequantize):
        return None
    axis: int = attribute(dequantize, "axis", 1)
    return axis % (rank(first(dequantize)) or 1)


def has_channel_bias(conv: ir.Node) -> bool:
    """Say whether ``change_outputs`` can rearrange the bias of a quantised Conv."""
    bias = operand(conv, 2)
    node = made_by(bias, "DequantizeLinear")
    if node is None:
        return is_fixed(bias)
    return all(map(is_fixed, node.inputs)) and not attribute(node, "block_size")


def change_outputs(
    model: ir.Model, conv: ir.Node, index: int, change: Callable[[Builder, ir.Value], ir.Value]
) -> None:
    """Rearrange the first axis of a Conv's weights or bias, along with any scales for it."""
    if (value := operand(conv, index)) is None:
        return
    builder = Builder(model, before=conv)
    if (node := made_by(value, "DequantizeLinear")) is None:
        set_input(conv, index, change(builder, value))
        return
    parts = node.inputs[:1] if scale_axis(node) is None else node.inputs
    changed = [part and change(builder, part) for part in parts]
    set_input(conv, index, copy_node(model, node, conv, *changed))
    infer_outputs(model, conv)
