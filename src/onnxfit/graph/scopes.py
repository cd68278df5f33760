"""Walking a graph together with the graphs nested in its nodes."""

from collections.abc import Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
NESTING = frozenset({"If", "Loop", "Scan", "SequenceMap", "FlexAttention"})
"""The standard operators that hold graphs."""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs directly inside a node."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type is _GRAPH:
            found.append(attribute.value)
        elif attribute.type is _GRAPHS:
            found.extend(attribute.value)
    return found


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return every node in order, each before those nested in it. The list is a snapshot."""
    found = []
    for node in graph:
        found.append(node)
        if _may_nest(node):
            for inner in subgraphs(node):
                found.extend(all_nodes(inner))
    return found


def with_nested(node: ir.Node) -> list[ir.Node]:
    """Return a node, and every node in its bodies."""
    return [node, *(inner for body in subgraphs(node) for inner in all_nodes(body))]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Return a graph and every graph nested in it, outermost first."""
    bodies = (body for node in filter(_may_nest, graph) for body in subgraphs(node))
    return [graph, *(inner for body in bodies for inner in all_graphs(body))]


def _may_nest(node: ir.Node) -> bool:
    """Rule most nodes out without a look at their attributes."""
    return node.op_type in NESTING or bool(node.domain)


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield each value that one graph defines, leaving out omitted outputs and nested graphs."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    yield from (value for node in graph for value in node.outputs if value.name)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield each value of a graph and of those nested in it."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    bodies: list[ir.Graph] = []
    for node in graph:
        for value in node.outputs:
            if value.name:
                yield value
        if _may_nest(node):
            bodies += subgraphs(node)
    for body in bodies:
        yield from all_values(body)


def read_values(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the values from outside it that its bodies read."""
    found = [value for value in node.inputs if value is not None]
    for body in subgraphs(node) if _may_nest(node) else ():
        inside = set(all_values(body))
        reads = (value for inner in all_nodes(body) for value in inner.inputs)
        found.extend(value for value in reads if value is not None and value not in inside)
    return found


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs that a caller has to feed: those with no initializer as a default."""
    return [value for value in graph.inputs if value.const_value is None]


def owner(item: ir.Node | ir.Value) -> ir.Graph:
    """Return the graph that holds a node or defines a value."""
    graph = item.graph
    assert isinstance(graph, ir.Graph), f"{item.name} is in no graph"
    return graph
