"""There is an integer kernel for Add and none for Sub.

Sub(Dequantize(x), Dequantize(c, zero))  ->  Add(Dequantize(x), Dequantize(255 - c, 255 - zero))
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.tensors import INLINE_BYTES
from onnxfit.legalize.tuning.operands import byte_dequantizer, zero_points
from onnxfit.simplify.rewrite import copy_node, first, take_name
from onnxfit.simplify.weights import dense


def add_negated(model: ir.Model, node: ir.Node) -> ir.Value | None:
    right = byte_dequantizer(node.inputs[1])
    if right is None or byte_dequantizer(node.inputs[0]) is None:
        return None
    stored, zeros = dense(first(right)), zero_points(right)
    if stored is None or zeros is None:
        return None
    if stored.dtype != ir.DataType.UINT8 or stored.nbytes > INLINE_BYTES:
        return None
    b = Builder(model, before=node)
    mirrored, zero = (b.const(np.uint8(255 - each)) for each in (stored.numpy(), zeros))
    negated = copy_node(model, right, node, mirrored, right.inputs[1], zero)
    return take_name(model, b.Add(first(node), negated), node.outputs[0])
