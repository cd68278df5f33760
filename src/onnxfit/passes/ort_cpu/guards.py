"""Putting a fast form and a safe one into the branches of an If."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.kinds import REARRANGERS
from onnxfit.graph.names import fresh_name
from onnxfit.passes.rewrite import copy_node, first, made_by

Branch = Callable[[ir.Node], Sequence[ir.Value]]
"""Puts nodes before the one that it is given, and returns their results."""


def either(b: Builder, condition: ir.Value, *branches: Branch) -> Sequence[ir.Value]:
    """Add an If, and return its outputs."""
    graphs = []
    for build in branches:
        end = ir.Node("", "End", [], num_outputs=0, name=fresh_name(b.model, f"{b.prefix}/branch"))
        graphs.append(graph := ir.Graph([], [], nodes=[end], name=end.name))
        graph.outputs.extend(build(end))
        graph.remove(end)
    count = len(graphs[0].outputs)
    return b.node(
        "If", condition, outputs=count, then_branch=graphs[0], else_branch=graphs[1]
    ).outputs


def is_finite(value: ir.Value) -> bool:
    """Say whether a value is made from integers."""
    while node := made_by(value, *REARRANGERS):
        value = first(node)
    return made_by(value, "DequantizeLinear") is not None


def where_finite(
    model: ir.Model, chain: Sequence[ir.Node], rewrite: Callable[[ir.Node], ir.Value]
) -> ir.Value:
    """Replace a chain of nodes by a rewrite that multiplies by zeros, which would spread a NaN.

    A run whose input has an infinity or a NaN takes the chain as it was.
    """
    x, b = first(chain[0]), Builder(model, before=chain[-1])
    if is_finite(x):
        return rewrite(chain[-1])

    def original(end: ir.Node) -> list[ir.Value]:
        value = x
        for node in chain:
            value = copy_node(model, node, end, value)
        return [value]

    condition = b.Less(b.Abs(b.ReduceSum(x, keepdims=0)), math.inf)
    return either(b, condition, lambda end: [rewrite(end)], original)[0]
