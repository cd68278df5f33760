"""Rewiring a graph without disturbing its inputs and outputs."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.scopes import all_graphs, owner, subgraphs


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make every node that reads one value read another, except the node that makes the other."""
    for user, index in old.uses():
        if user is not new.producer():
            user.replace_input_with(index, new)


def replace_value(model: ir.Model, old: ir.Value, new: ir.Value) -> None:
    """Put one value in the place of an equal one. A graph output keeps its name and shape."""
    redirect(old, new)
    if not old.is_graph_output():
        return
    graph = owner(old)
    if new.producer() is None or new.is_graph_output() or new.graph is not graph:
        new = Builder(model, graph, prefix=name_of(old)).Identity(new)
    new.type = old.type if new.type is None or new.dtype == old.dtype else new.type
    if old.shape is not None:
        new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    if not old.is_graph_input():
        name, old.name = name_of(old), fresh_name(model, f"{old.name}/inner")
        new.name = name
    for index, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[index] = new


def following(model: ir.Model, value: ir.Value, *, infer: bool = True) -> Builder:
    """Return a builder that puts nodes as soon as a value exists."""
    if (producer := value.producer()) is not None:
        return Builder(model, after=producer, infer=infer)
    graph = owner(value)
    return Builder(model, graph, before=next(iter(graph), None), prefix=name_of(value), infer=infer)


def interpose(old: ir.Value, extend: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Pass a value through new nodes, whose result takes its readers and, if it can, its name."""
    readers = old.uses()
    new = extend(old)
    for user, index in readers:
        user.replace_input_with(index, new)
    if old.producer() is not None:
        old.name, new.name = new.name, old.name
        new.doc_string, old.doc_string = old.doc_string, None
        new.metadata_props.update(old.metadata_props)
    elif old.is_graph_output():
        return new  # An input that is also an output has one name, so one value.
    if old.is_graph_output():
        outputs = owner(old).outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new
    return new


def replace_node(model: ir.Model, node: ir.Node, *results: ir.Value | None) -> None:
    """Remove a node, putting values in the place of its outputs. None stands for an unused one."""
    for old, new in zip(node.outputs, results, strict=False):
        if new is not None:
            replace_value(model, old, new)
    remove_node(node)


def remove_node(node: ir.Node) -> None:
    """Remove a node whose outputs are unused, letting go of all that it and its bodies read."""
    for body in subgraphs(node):
        for inner in body.all_nodes():
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
    owner(node).remove(node, safe=True)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers of a sorted model that no output depends on."""
    _remove_unused_nodes(model.graph)
    for graph in all_graphs(model.graph):
        for name, value in list(graph.initializers.items()):
            if not is_used(value) and not value.is_graph_input():
                del graph.initializers[name]


def _remove_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for body in subgraphs(node):
                _remove_unused_nodes(body)
        else:
            remove_node(node)
