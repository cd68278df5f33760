"""The runtime never folds a DequantizeLinear, so a float layer would redo it on every run.

Conv(x, DequantizeLinear(w, scale, zero))  ->  Conv(x, (Cast(w) - zero) * scale)

That is folded on loading, after which the weights can be packed. The file keeps the integers.
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, constant_tensor
from onnxfit.graph.kinds import CONVOLUTIONS
from onnxfit.graph.shapes import rank
from onnxfit.passes.ort_cpu.operands import BYTES, scale_axis, zero_points
from onnxfit.passes.rewrite import first, kind, made_by, take_name

_RECURRENT = ("LSTM", "GRU", "RNN")


def dequantize_once(model: ir.Model, node: ir.Node) -> ir.Value | None:
    stored, output, scale = first(node), node.outputs[0], constant(node.inputs[1])
    if constant_tensor(stored) is None or scale is None or attribute(node, "block_size"):
        return None
    if stored.dtype not in (*BYTES, ir.DataType.INT32) or output.dtype != ir.DataType.FLOAT:
        return None
    zeros = zero_points(node)
    if zeros is None or not all(map(_packs_floats, output.consumers())):
        return None
    axis = scale_axis(node)
    shape = () if axis is None else (-1,) + (1,) * ((rank(stored) or 0) - axis - 1)
    b = Builder(model, before=node)
    values = b.cast(stored, ir.DataType.FLOAT)
    if zeros.any():
        values = b.Sub(values, zeros.astype(np.float32).reshape(shape))
    return take_name(model, b.Mul(values, scale.astype(np.float32).reshape(shape)), output)


def _packs_floats(reader: ir.Node) -> bool:
    """In a quantised layer, the runtime would round float weights to a scale of its own."""
    if kind(reader) in CONVOLUTIONS:
        return made_by(reader.inputs[0], "DequantizeLinear") is None
    return kind(reader) in _RECURRENT
