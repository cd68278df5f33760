"""Finding the node that a runtime refuses, by giving it ever shorter beginnings of the graph."""

import bisect
from collections.abc import Callable

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone
from onnxfit.graph.edit import remove_node, remove_unused
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import QUANTIZERS
from onnxfit.graph.scopes import fed_inputs, read_values


def first_refused(model: ir.Model, is_refused: Callable[[ir.Model], bool]) -> ir.Node | None:
    """Return the first node that the runtime cannot have, or None if no node is to blame."""
    nodes, varying = list(model.graph), set(fed_inputs(model.graph))
    ends: list[tuple[int, ir.Node]] = []
    group: list[ir.Node] = []
    for index, node in enumerate(nodes):
        if not varying.isdisjoint(read_values(node)):
            varying.update(node.outputs)
            group.append(node)
            if not _is_mid_group(node):
                ends.append((index, next((n for n in group if n.op_type not in QUANTIZERS), node)))
                group.clear()
    names = {value.name for value in varying}
    found = bisect.bisect(ends, False, key=lambda end: is_refused(_up_to(model, end[0], names)))
    return ends[found][1] if found < len(ends) else None


def _is_mid_group(node: ir.Node) -> bool:
    """A runtime may take an operator only together with its quantisers."""
    readers = {reader.op_type for reader in node.outputs[0].consumers()}
    return bool(readers) and (node.op_type == "DequantizeLinear" or readers == {"QuantizeLinear"})


def _up_to(model: ir.Model, last: int, varying: set[str | None]) -> ir.Model:
    """Return the nodes up to one, with what they pass on as outputs."""
    graph = (part := clone(model)).graph
    kept, rest = graph[: last + 1], graph[last + 1 :]
    wanted = {*graph.outputs, *(value for node in rest for value in read_values(node))}
    passed_on = [v for node in kept for v in node.outputs if v in wanted and v.name in varying]
    for index, value in enumerate(passed_on):
        # Few runtimes can return every type that they compute in.
        dtype = tensor_type(value)
        is_quantized = dtype is not None and dtype.is_integer() and dtype.bitwidth < 32
        if dtype and not is_quantized and not value.is_graph_output():
            passed_on[index] = Builder(part).cast(value, FLOAT)
    graph.outputs[:] = passed_on
    for node in reversed(rest):
        remove_node(node)
    remove_unused(part)
    for value in fed_inputs(graph):
        if not value.uses():
            graph.inputs.remove(value)
    return part
