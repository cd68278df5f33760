"""Quantisation as float arithmetic, and integer products as groups of quantisers.

Between a lowered quantiser and its readers the steps stay floats, so no 8-bit value is made.
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, constant_tensor, operand, scalar
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.graph.tensors import derived
from onnxfit.passes.legalize.lowerings.registry import Lowered, dtype_of, given, lowers
from onnxfit.passes.legalize.retyping import cast, cast_exactly, less_zero_point, plus_zero_point

_INT8 = ir.DataType.INT8


@lowers("DequantizeLinear")
def dequantize(b: Builder, node: ir.Node) -> Lowered:
    x, scale, *zero_point = (_per_channel(b, node, index) for index in range(len(given(node))))
    if x is None or scale is None or None in zero_point:
        return None
    # A weight is widened by a node, so that the file keeps its integers.
    steps = cast(b, x, FLOAT) if x.producer() else b.cast(x, FLOAT)
    if zero := scalar(operand(node, 2)):
        steps = less_zero_point(b, steps, zero)
    elif (points := constant(operand(node, 2))) is None or points.any():
        for each in filter(None, zero_point):
            steps = b.Sub(steps, cast(b, each, FLOAT))
    return b.cast(b.Mul(steps, cast(b, scale, FLOAT)), dtype_of(node.outputs[0]))


@lowers("QuantizeLinear")
def quantize(b: Builder, node: ir.Node) -> Lowered:
    """``verify/unround.py`` knows this by its Round, and a Clip to the span of a type."""
    x, scale, *zero_point = (_per_channel(b, node, index) for index in range(len(given(node))))
    dtype = dtype_of(node.outputs[0])
    if x is None or scale is None or None in zero_point or not dtype.is_integer():
        return None
    if attribute(node, "precision", 0) not in (0, FLOAT) or dtype_of(scale) != FLOAT:
        return None
    steps, zero = b.Div(b.cast(x, FLOAT), scale), scalar(operand(node, 2))
    steps = b.Round(steps)
    for each in filter(None, zero_point if zero is None else ()):
        steps = b.Add(steps, cast(b, each, FLOAT))
    zero = zero or 0.0
    steps = b.Clip(steps, min=dtype.min - zero, max=dtype.max - zero)
    return cast_exactly(b, plus_zero_point(b, steps, zero), dtype)


@lowers("Cast")
def dequantize_by_one(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    if x.dtype not in (ir.DataType.INT8, ir.DataType.UINT8):
        return None
    if (wanted := dtype_of(node.outputs[0])).is_integer() and wanted.bitwidth < 32:
        return None  # An integer that does not fit wraps around, and a float need not.
    real = b.DequantizeLinear(x, np.float32(1), b.const(0, x.dtype))
    return b.cast(real, wanted)


def _per_channel(b: Builder, node: ir.Node, index: int) -> ir.Value | None:
    """Shape a scale or zero point to broadcast against the data."""
    value, count = _in_bytes(b, operand(node, index)), rank(node.inputs[0])
    if index == 0 or static_shape(value) == ():
        return value
    if static_shape(value) == (1,):
        return b.Reshape(value, [])
    if count is None:
        return None
    axis = attribute(node, "axis", 1) % count
    if not (block := attribute(node, "block_size")):
        return b.Reshape(value, [-1, *[1] * (count - 1 - axis)])
    size = (dims(node.inputs[0]) or [])[axis]
    return None if size is None else b.Gather(value, np.arange(size) // block, axis=axis)


def _in_bytes(b: Builder, value: ir.Value | None) -> ir.Value | None:
    """Few runtimes read integers of under 8 bits."""
    tensor = constant_tensor(value)
    if tensor is None or not tensor.dtype.is_integer() or tensor.dtype.bitwidth >= 8:
        return value
    return b.const(derived(lambda: tensor.numpy().astype(np.int8), _INT8, tensor.shape.numpy()))


@lowers("QLinearConv", "QLinearMatMul")
def product_between_quantizers(b: Builder, node: ir.Node) -> Lowered:
    inputs, op_type = given(node), node.op_type.removeprefix("QLinear")
    x_scale, w_scale = inputs[1], inputs[4]
    if static_shape(x_scale) not in ((), (1,)) or rank(w_scale) not in (0, 1):
        return None
    if any(dtype_of(inputs[index]) != FLOAT for index in (1, 4, 6)):
        return None

    def real(*parts: ir.Value, axis: int) -> ir.Value:
        return b.DequantizeLinear(
            *parts, axis=None if static_shape(parts[1]) in ((), (1,)) else axis
        )

    operands = [real(*inputs[0:3], axis=0), real(*inputs[3:6], axis=0 if op_type == "Conv" else -1)]
    operands += [real(bias, b.Mul(x_scale, w_scale), axis=0) for bias in inputs[8:]]
    settings = {name: each.value for name, each in node.attributes.items()}
    return b.QuantizeLinear(b.op(op_type, *operands, **settings), *inputs[6:8])
