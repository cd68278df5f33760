"""Use int8 weights only on a processor that multiplies them by uint8 activations exactly.

On x86 without VNNI the kernels use ``pmaddubsw``, which adds two products in a saturating int16.
Depthwise kernels, and all that have uint8 weights, widen first, but the latter take twice as long.
So the model asks the processor, with one product that would saturate:

    weights = If(is_exact, DequantizeLinear(int8), DequantizeLinear(int8 + 128))

Both branches give the same numbers. The runtime folds the question and the If when it loads the
model, and then fuses what is left.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.names import fresh_name
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.ort_cpu.integer.unsigned import SHIFT, flip_sign
from onnxfit.passes.ort_cpu.operands import has_qdq_opset, is_integer_product, zero_points
from onnxfit.passes.rewrite import first, kind, made_by, set_input

_TRIAL_SIDE = 8  # A single row or column would take a kernel of its own.


def guard_saturation(model: ir.Model) -> bool:
    risky = {node: found for node in all_nodes(model.graph) if (found := _risky_weights(node))}
    if not risky or not has_qdq_opset(model):
        return False
    is_exact = _trial(model)
    for node, dequantize in risky.items():
        b, (stored, scale, *_) = Builder(model, before=node), dequantize.inputs
        zeros = zero_points(dequantize)
        assert stored is not None
        assert zeros is not None
        signed = stored, scale, operand(dequantize, 2)
        shifted_zeros = b.const(zeros + SHIFT, ir.DataType.UINT8)
        unsigned = flip_sign(b, stored, ir.DataType.UINT8), scale, shifted_zeros
        one, other = (_branch(b, dequantize, operands) for operands in (signed, unsigned))
        set_input(node, 1, b.If(is_exact, then_branch=one, else_branch=other))
    return True


def _risky_weights(node: ir.Node) -> ir.Node | None:
    """Return the DequantizeLinear of the int8 weights that a node multiplies by uint8."""
    if not is_integer_product(node) or _is_depthwise(node):
        return None
    data, weights = (made_by(value, "DequantizeLinear") for value in node.inputs[:2])
    if data is None or weights is None or zero_points(weights) is None:
        return None
    types = first(data).dtype, first(weights).dtype
    return weights if types == (ir.DataType.UINT8, ir.DataType.INT8) else None


def _is_depthwise(node: ir.Node) -> bool:
    shape = static_shape(node.inputs[1]) or ()
    return kind(node) == "Conv" and shape[:2] == (attribute(node, "group", 1), 1)


def _trial(model: ir.Model) -> ir.Value:
    b = Builder(model, before=model.graph[0], prefix="exact_int8")
    shape = (_TRIAL_SIDE, _TRIAL_SIDE)
    sums = b.MatMulInteger(np.full(shape, 255, np.uint8), np.full(shape, 127, np.int8))
    return b.Equal(b.ReduceMin(sums, keepdims=0), _TRIAL_SIDE * 255 * 127)


def _branch(b: Builder, dequantize: ir.Node, operands: tuple[ir.Value | None, ...]) -> ir.Graph:
    name = fresh_name(b.model, f"{b.prefix}/weights")
    graph = ir.Graph([], [], nodes=[], name=name)
    axis = attribute(dequantize, "axis")
    graph.outputs.append(
        Builder(b.model, graph, prefix=name).DequantizeLinear(*operands, axis=axis)
    )
    return graph
