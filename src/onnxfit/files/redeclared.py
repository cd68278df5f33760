"""Values that a file declares twice, which ONNX forbids and some converters write."""

import itertools
from collections import Counter

import onnx

from onnxfit.errors import GraphError
from onnxfit.files.soundness import scopes


def repair_redeclared(proto: onnx.ModelProto) -> list[str]:
    """Give each value one declaration, and return the names that had several.

    The meaning is clear where a declaration repeats the one before, and where the nodes are in
    order and each value is read before its name is used again. Anything else is refused.
    """
    repaired, unclear = [], []
    for graph in scopes(proto):
        if isinstance(graph, onnx.GraphProto) and (repeated := _repeated(graph)):
            _drop_copies(graph, repeated)
            repaired += repeated
            unclear += [name for name in _repeated(graph) if not _rename(proto, graph, name)]
    if unclear:
        raise GraphError(
            {
                name: f"{name!r} is declared twice, and it is not clear which is meant"
                for name in unclear
            }
        )
    return repaired


def _given(graph: onnx.GraphProto) -> set[str]:
    return {item.name for items in (graph.input, graph.initializer) for item in items}


def _repeated(graph: onnx.GraphProto) -> list[str]:
    counts = Counter(name for node in graph.node for name in node.output)
    counts.update(_given(graph))
    return [name for name, count in counts.items() if name and count > 1]


def _drop_copies(graph: onnx.GraphProto, repeated: list[str]) -> None:
    makers: dict[str, onnx.NodeProto] = {}
    copies, uncertain = [], set(repeated)
    for index, node in enumerate(graph.node):
        earlier = makers.get(next(iter(node.output), ""))
        if earlier and _meaning(earlier) == _meaning(node) and uncertain.isdisjoint(node.input):
            copies.append(index)
        else:
            makers.update(dict.fromkeys(filter(None, node.output), node))
    for index in reversed(copies):
        del graph.node[index]


def _meaning(node: onnx.NodeProto) -> object:
    return node.domain, node.op_type, node.input, node.output, node.attribute


def _rename(proto: onnx.ModelProto, graph: onnx.GraphProto, name: str) -> bool:
    """Rename all declarations of a name but the last, unless its meaning is unclear."""
    _, *bodies = scopes(onnx.ModelProto(graph=graph))
    is_captured = any(name in node.input for body in bodies for node in body.node)
    if is_captured or name in _given(graph):
        return False
    taken = {each for scope in scopes(proto) for node in scope.node for each in node.output}
    taken |= _given(proto.graph) | _given(graph)
    fresh = (new for number in itertools.count(1) if (new := f"{name}_{number}") not in taken)
    left = sum(list(node.output).count(name) for node in graph.node)
    current, is_read = None, True
    for node in graph.node:
        if name in node.input:
            if current is None:
                return False
            node.input[:] = [current if each == name else each for each in node.input]
            is_read = True
        for index in [index for index, each in enumerate(node.output) if each == name]:
            if not is_read:
                return False
            left -= 1
            node.output[index] = current = next(fresh) if left else name
            is_read = False
    return is_read or any(info.name == name for info in graph.output)
