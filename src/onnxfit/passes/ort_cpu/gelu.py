"""The runtime fuses Gelu's approximation into one kernel, but only if its cube is a Pow."""

import math

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.shapes import rank
from onnxfit.passes.patterns import matches
from onnxfit.passes.rewrite import take_name
from onnxfit.passes.simplify.fuse.activations import TANH_GELU


def respell_gelu(model: ir.Model, node: ir.Node) -> ir.Value | None:
    output = node.outputs[0]
    match = next(matches(TANH_GELU, output), None) if output.dtype == ir.DataType.FLOAT else None
    if match is None or any(each.op_type == "Pow" for each in match.nodes()):
        return None
    x, b = match.values["x"], Builder(model, before=node)
    if rank(x) is None or rank(x) != rank(output):
        return None
    cubic = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return take_name(model, b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(cubic), 1)), output)
