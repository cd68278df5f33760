"""Putting a fast form and a safe one into the branches of an If."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.kinds import REARRANGERS
from onnxfit.graph.names import fresh_name
from onnxfit.graph.shapes import dims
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
    model: ir.Model,
    chain: Sequence[ir.Node],
    rewrite: Callable[[ir.Node], ir.Value],
    *,
    needs_rows: bool = False,
) -> ir.Value:
    """Replace a chain of nodes by a rewrite that multiplies by zeros, which would spread a NaN.

    A run whose input has an infinity or a NaN takes the chain as it was. If the rewrite
    ``needs_rows``, so does one whose batch is empty.
    """
    x, b = first(chain[0]), Builder(model, before=chain[-1])
    conditions = [] if is_finite(x) else [b.Less(b.Abs(b.ReduceSum(x, keepdims=0)), math.inf)]
    if needs_rows and not (dims(x) or [0])[0]:
        conditions.append(b.Greater(b.Size(x), 0))
    if not conditions:
        return rewrite(chain[-1])

    def original(end: ir.Node) -> list[ir.Value]:
        value = x
        for node in chain:
            value = copy_node(model, node, end, value)
        return [value]

    return either(b, reduce(b.And, conditions), lambda end: [rewrite(end)], original)[0]
