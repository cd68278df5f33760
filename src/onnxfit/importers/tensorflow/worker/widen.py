"""Taking a model that computes in 16 bits to float32, as every other source is imported."""

import tensorflow as tf

from .freeze import tidy
from .scopes import Node, Scope, make_node, node_name

_NARROW = {dtype.as_datatype_enum: dtype for dtype in (tf.float16, tf.bfloat16)}
_FLOAT = tf.float32.as_datatype_enum
_STORAGE = ("Const", "Cast", "Identity", "Placeholder")


def widen(graph: Scope) -> list[str]:
    """Widen all but the inputs and outputs, and return the types that the arithmetic was in."""
    nodes = [node for scope in graph.nested() for node in scope.nodes.values()]
    found = {kind for node in nodes if node.op not in _STORAGE for kind in _narrow_types(node)}
    if not found:
        return []
    input_types, output_types = (
        [_NARROW.get(graph.dtype(tensor)) for tensor in side]
        for side in (graph.inputs, graph.outputs)
    )
    for node in nodes:
        for attribute in node.attr.values():
            if attribute.type in _NARROW:
                attribute.type = _FLOAT
            elif kinds := attribute.list.type:
                kinds[:] = [_FLOAT if kind in _NARROW else kind for kind in kinds]
    for scope in graph.nested():
        for node in list(scope.nodes.values()):
            if node.op == "Cast" and node.attr["SrcT"].type == node.attr["DstT"].type:
                scope.put(make_node("Identity", node.name, node.input, T=node.attr["DstT"]))
        tidy(scope)
    for index, (tensor, dtype) in enumerate(zip(graph.outputs, output_types, strict=False)):
        if dtype is not None:
            graph.outputs[index] = graph.add(
                "Cast", "narrow", [tensor], SrcT=tf.float32, DstT=dtype
            )
    for index, (tensor, dtype) in enumerate(zip(graph.inputs, input_types, strict=False)):
        if dtype is not None:
            narrow = graph.add("Placeholder", "input", dtype=dtype, shape=graph.shape(tensor))
            graph.put(make_node("Cast", node_name(tensor), [narrow], SrcT=dtype, DstT=tf.float32))
            graph.inputs[index] = narrow
    return sorted(_NARROW[kind].name for kind in found)


def _narrow_types(node: Node) -> set[int]:
    return {attribute.type for attribute in node.attr.values()} & _NARROW.keys()
