"""How much memory a model's activations take."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.graph.scopes import fed_inputs, read_values
from onnxfit.graph.shapes import dims


def describe_peak_memory(model: ir.Model) -> str:
    """Estimate the most bytes that are alive at once, as a phrase."""
    graph = model.graph
    last_reader = {value: node for node in graph for value in read_values(node)}
    alive = peak = sum(map(_bytes, fed_inputs(graph)))
    for node in graph:
        alive += sum(map(_bytes, node.outputs))
        peak = max(peak, alive)
        done = {v for v in read_values(node) if last_reader[v] is node and v.const_value is None}
        alive -= sum(_bytes(value) for value in done if not value.is_graph_output())
    size = f"{peak / 1e9:,.1f} GB" if peak >= 1e9 else f"{peak / 1e6:,.1f} MB"
    if all((sizes := dims(port)) is not None and None not in sizes for port in graph.inputs):
        return f"about {size}"
    return f"at least {size}, and more as its dynamic dimensions grow"


def _bytes(value: ir.Value) -> float:
    if value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED) or value.dtype is None:
        return 0
    return math.prod(size or 1 for size in dims(value) or ()) * value.dtype.itemsize
