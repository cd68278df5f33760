"""The form in which every pass expects a model, and leaves it."""

import numpy as np
import onnx_ir as ir

from onnxfit.errors import GraphError, InputError
from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import replace_node
from onnxfit.graph.names import make_names_unique, name_of
from onnxfit.graph.scopes import all_nodes, owner, subgraphs
from onnxfit.graph.shapes import infer_shapes

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def normalize(model: ir.Model) -> None:
    """Leave a model sorted, uniquely named and typed, with no functions and no Constant nodes."""
    arrange(model)
    infer_shapes(model)


def arrange(model: ir.Model) -> bool:
    """Do all of ``normalize`` but the types, and say whether the nodes had to be sorted."""
    if model.functions:
        from onnx_ir.passes.common import InlinePass

        InlinePass()(model)
    was_unsorted = sort_nodes(model.graph)
    make_names_unique(model)
    for node in all_nodes(model.graph):
        if node.op_type == "Constant" and not node.domain:
            _lift_constant(model, node)
    return was_unsorted


def sort_nodes(graph: ir.Graph) -> bool:
    """Put each node after those that it reads from, and say whether any had to move."""
    if _is_sorted(graph, set()):
        return False
    try:
        graph.sort()
    except ValueError:
        raise GraphError({"": "the graph has a cycle: a node depends on its own output"}) from None
    return True


def _is_sorted(graph: ir.Graph, done: set[ir.Node | None]) -> bool:
    done.add(None)
    for node in graph:
        if not all(value is None or value.producer() in done for value in node.inputs):
            return False
        if not all(_is_sorted(body, done) for body in subgraphs(node)):
            return False
        done.add(node)
    return True


def _lift_constant(model: ir.Model, node: ir.Node) -> None:
    given = next(iter(node.attributes.values()), None)
    if given is None or not node.outputs:
        raise InputError(f"the Constant node {node.name} has no value")
    if given.name == "value":
        tensor = given.value
    elif given.name in _CONSTANT_TYPES:
        tensor = ir.Tensor(np.array(given.value, _CONSTANT_TYPES[given.name]))
    else:
        return
    old = node.outputs[0]
    if old.is_graph_output():
        replace_node(model, node, Builder(model, before=node).const(tensor))
        return
    graph, kind, shape = owner(node), ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    new = ir.Value(name=name_of(old), type=kind, shape=shape, const_value=tensor)
    replace_node(model, node, new)
    graph.register_initializer(new)
