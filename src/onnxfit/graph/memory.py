"""How much memory a model's activations take."""

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import fed_inputs, read_values
from onnxfit.graph.shapes import dims
from onnxfit.graph.shapes.sizes import Size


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
    if all((sizes := dims(each)) is not None and None not in sizes for each in graph.inputs):
        return f"about {size}"
    return f"at least {size}, and more as its dynamic dimensions grow"


def largest_value(model: ir.Model) -> tuple[str, float]:
    """Return the name and the least bytes of the largest value that every run computes."""
    sizes = [(name_of(value), _bytes(value)) for node in model.graph for value in node.outputs]
    return max(sizes, key=lambda entry: entry[1], default=("", 0))


def _bytes(value: ir.Value) -> float:
    if value.dtype is None or value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return 0
    return math.prod(size for size in dims(value) or () if size is not None) * value.dtype.itemsize


def most_elements(
    graph: ir.Graph, largest_axes: Mapping[tuple[str, int], int]
) -> Callable[[ir.Value], float]:
    """Return a bound on each value's size, from those on the inputs' axes. It may be infinite."""
    known: dict[object, float] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, Size) and (most := largest_axes.get((name_of(value), axis))):
                known[size.unknowns[0]] = max(known.get(size.unknowns[0], 0), most)

    def bound(size: object) -> float:
        if not isinstance(size, Size):
            return size if isinstance(size, int) and size >= 0 else math.inf
        if size.broadcast_from and size.unknowns[0] not in known:
            known[size.unknowns[0]] = max(map(bound, size.broadcast_from))
        return size.factor * math.prod(known.get(each, math.inf) for each in size.unknowns)

    return lambda value: (
        math.inf if value.shape is None else math.prod(map(bound, value.shape.dims))
    )
