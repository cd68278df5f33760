"""Activations, more briefly than their function bodies and at any opset."""

import math

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.passes.legalize.lowerings.registry import Lowered, given, lowers


@lowers("Relu")
def relu(b: Builder, node: ir.Node) -> Lowered:
    return b.Max(node.inputs[0], 0)


@lowers("HardSigmoid")
def hard_sigmoid(b: Builder, node: ir.Node) -> Lowered:
    line = b.Add(b.Mul(node.inputs[0], attribute(node, "alpha", 0.2)), attribute(node, "beta", 0.5))
    return b.Clip(line, min=0, max=1)


@lowers("HardSwish")
def hard_swish(b: Builder, node: ir.Node) -> Lowered:
    return b.Mul(node.inputs[0], b.HardSigmoid(node.inputs[0], alpha=1 / 6, beta=0.5))


@lowers("PRelu", "LeakyRelu")
def leaky(b: Builder, node: ir.Node) -> Lowered:
    x = node.inputs[0]
    slope = node.inputs[1] if node.op_type == "PRelu" else attribute(node, "alpha", 0.01)
    return b.Add(b.Relu(x), b.Mul(b.Min(x, 0), slope))


@lowers("Gelu")
def gelu(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    if attribute(node, "approximate", "none") == "tanh":
        slope = math.sqrt(2 / math.pi)
        curve = b.Tanh(b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715 * slope), slope)))
    else:
        curve = b.Erf(b.Div(x, math.sqrt(2)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1))
