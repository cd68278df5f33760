"""Types and shapes of values: ONNX's inference node by node, with control flow and dynamic sizes.

What a file declares of its inner values is often stale, so it counts only where nothing can be
inferred: the type, the rank, and the sizes after a non-standard operator whose inputs are static.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.schemas import Schema, find_schema, parse_type
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.shapes.arithmetic import note_elements
from onnxfit.graph.shapes.inference import ask_onnx
from onnxfit.graph.shapes.sizes import Dim, Size, length, renew_sizes, sizes
from onnxfit.graph.shapes.symbolic import sharpen_shape

_Shape = Sequence[Dim] | None

_SHAPED_AS_INPUT = {
    *("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "QuantizeLinear", "DequantizeLinear"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "RotaryEmbedding"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "GroupNormalization"),
    "MeanVarianceNormalization",
}


def dims(value: ir.Value | None) -> list[int | None] | None:
    """Return a value's sizes, None for each dynamic one; or None if even its rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape]


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return a value's shape if all of it is known."""
    found = dims(value)
    if found is None or None in found:
        return None
    return tuple(size for size in found if size is not None)


def infer_shapes(model: ir.Model) -> None:
    """Fill in types and shapes throughout a sorted model, carrying on past nodes that fail.

    An output keeps the shape that it declares, unless that is provably wrong.
    """
    with inferred_outputs(model.graph):
        _infer_graph(model, model.graph)


def infer_node(model: ir.Model, node: ir.Node) -> None:
    """Fill in the types and shapes of one node's outputs, as far as its inputs tell."""
    outputs = [(v, v.shape) for v in node.outputs if v.is_graph_output() and v.graph is model.graph]
    infer_outputs(model, node)
    for value, declared in outputs:
        _restore(value, declared)


@contextmanager
def inferred_outputs(graph: ir.Graph) -> Iterator[None]:
    """Set the outputs' declared shapes aside for a while, so that nothing is derived from them."""
    declared = [value.shape for value in graph.outputs]
    for value in graph.inputs:
        renew_sizes(value)
    yield
    for value, shape in zip(graph.outputs, declared, strict=True):
        _restore(value, shape)


def infer_outputs(model: ir.Model, node: ir.Node) -> bool:
    """As ``infer_node``, but overwriting the graph's outputs too.

    Say whether the node is a sound standard one. Of those with bodies, only an If can count as one.
    """
    opset = model.opset_imports.get(node.domain, 1)
    schema = find_schema(node.domain, node.op_type, opset)
    for value in node.outputs:
        if length(value) is not None:
            value.meta.pop("elements", None)
    if bodies := subgraphs(node):
        return _infer_control_flow(model, node, bodies)
    inferred = ask_onnx(node, opset) if schema and schema.standard else None
    if inferred is None:
        _infer_from_schema(node, schema)
        return False
    for value, (kind, shape) in zip(node.outputs, inferred, strict=True):
        _assign(value, kind, shape)
    if schema and not all(kind for kind, _ in inferred):
        _bind_types(node, schema)
    if not node.domain:
        if node.op_type in _SHAPED_AS_INPUT and inferred[0][1] is None:
            _assign(node.outputs[0], None, sizes(node.inputs[0]))
        sharpen_shape(model, node)
        note_elements(model, node)
    return True


def _restore(value: ir.Value, declared: ir.Shape | None) -> None:
    if declared is None:
        return
    inferred, value.shape = value.shape, declared
    if inferred is not None:
        pairs = zip(dims(value) or (), inferred, strict=False)
        clash = any(a is not None and isinstance(b, int) and a != b for a, b in pairs)
        if clash or len(declared) != len(inferred):
            value.shape = inferred


def _assign(value: ir.Value, kind: ir.TypeProtocol | None, shape: _Shape) -> None:
    if kind is not None and kind != value.type:  # An equal one would drop the denotation.
        value.type = kind
    if shape is not None:
        if value.shape is None or sizes(value) != tuple(shape):
            value.shape = ir.Shape(shape)
    elif value.shape is not None:
        value.shape = ir.Shape([Size() for _ in value.shape])


def _infer_graph(model: ir.Model, graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        if (tensor := constant_tensor(value)) is not None:
            _assign(value, ir.TensorType(tensor.dtype), tensor.shape.numpy())
    for node in graph:
        infer_outputs(model, node)


def _infer_from_schema(node: ir.Node, schema: Schema | None) -> None:
    """Do what is possible for a vendor's operator, an unknown one, or one that ONNX rejects."""
    if schema is not None:
        _bind_types(node, schema)
    foreign = schema is None or schema.standard is None
    fixed = all(value is None or static_shape(value) is not None for value in node.inputs)
    for value in node.outputs:
        if foreign and fixed:
            renew_sizes(value)
        else:
            _assign(value, None, None)
    if schema and node.op_type in _SHAPED_AS_INPUT and node.inputs and node.outputs:
        _assign(node.outputs[0], None, sizes(node.inputs[0]))


def _bind_types(node: ir.Node, schema: Schema) -> None:
    """Type outputs by the schema alone."""
    bound: dict[str, ir.TypeProtocol] = {}
    for index, given in enumerate(node.inputs if schema.inputs else ()):
        if given is not None and given.type is not None:
            bound.setdefault(schema.input(index).parameter, given.type)
    named = attribute(node, "to") or attribute(node, "dtype")
    for index, value in enumerate(node.outputs):
        slot = schema.output(index)
        if not slot.homogeneous:
            continue
        if len(slot.allowed) == 1:
            value.type = parse_type(next(iter(slot.allowed))) or value.type
        elif slot.parameter in bound:
            value.type = bound[slot.parameter]
        elif schema.standard and isinstance(named, int) and named in list(ir.DataType):
            value.type = value.type or ir.TensorType(ir.DataType(named))


def _infer_control_flow(model: ir.Model, node: ir.Node, bodies: list[ir.Graph]) -> bool:
    """Infer a node's bodies and outputs. Say whether it is an If whose branches fit it."""
    op_type, body = "" if node.domain else node.op_type, bodies[0]
    given = len(node.inputs)
    if op_type == "If" and given == 1 and len(bodies) == 2:
        return _infer_if(model, node, bodies)
    if op_type == "Loop" and 2 <= given == len(body.inputs):
        _infer_loop(model, node, body)
    elif op_type == "Scan" and given == len(body.inputs):
        _infer_scan(model, node, body)
    elif op_type == "SequenceMap" and given == len(body.inputs):
        _infer_sequence_map(model, node, body)
    else:
        for each in bodies:
            with inferred_outputs(each):  # An operator such as BeamSearch reads what they declare.
                _infer_graph(model, each)
        _infer_from_schema(node, None)
    return False


def _infer_if(model: ir.Model, node: ir.Node, branches: list[ir.Graph]) -> bool:
    for branch in branches:
        _infer_graph(model, branch)
    for value, a, b in zip(node.outputs, *(each.outputs for each in branches), strict=False):
        shape = _common(sizes(a), sizes(b))
        if shape is None and a.shape is not None and b.shape is not None:
            value.shape = None
        _assign(value, a.type or b.type, shape)
    return all(len(branch.outputs) == len(node.outputs) for branch in branches)


def _infer_loop(model: ir.Model, node: ir.Node, body: ir.Graph) -> None:
    for value, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
        value.type = ir.TensorType(dtype)
    starts, carried, results = node.inputs[2:], body.inputs[2:], body.outputs[1:]
    # Suppose that each carried value keeps its shape, and give up what one pass refutes. Only
    # innermost loops are worth that: the passes would multiply with depth.
    innermost = not any(inner.op_type == "Loop" for inner in body.all_nodes())
    shapes: list[_Shape] = [sizes(start) if innermost else None for start in starts]
    while True:
        for value, start, shape in zip(carried, starts, shapes, strict=True):
            _assign(value, start.type if start else None, shape)
        _infer_graph(model, body)
        if not _weaken(shapes, starts, carried, results, body):
            break
    for value, inner, shape in zip(node.outputs, carried, shapes, strict=False):
        _assign(value, inner.type, shape)
    for value, result in zip(node.outputs, results, strict=False):
        value.type = result.type or value.type
    for value, result in list(zip(node.outputs, results, strict=False))[len(carried) :]:
        _assign(value, None, _stacked(result, 0))


def _weaken(
    shapes: list[_Shape],
    starts: Sequence[ir.Value | None],
    carried: Sequence[ir.Value],
    results: Sequence[ir.Value],
    body: ir.Graph,
) -> bool:
    """Keep of each supposed shape what the body's result bears out. Say whether any changed."""
    changed = False
    for index, (shape, start, result) in enumerate(zip(shapes, starts, results, strict=False)):
        if shape is None:
            continue
        if (found := sizes(result)) is None or len(found) != len(shape):
            shapes[index] = carried[index].shape = None
            for inner in body.all_nodes():  # Even their ranks came from the supposition.
                for value in inner.outputs:
                    value.shape = None
            changed = True
        elif any(
            a == s and a != b for a, b, s in zip(shape, found, sizes(start) or (), strict=True)
        ):
            shapes[index], changed = _common(shape, found), True
    return changed


def _infer_scan(model: ir.Model, node: ir.Node, body: ir.Graph) -> None:
    states = len(node.inputs) - attribute(node, "num_scan_inputs", 0)
    input_axes = dict(enumerate(attribute(node, "scan_input_axes", ()), states))
    output_axes = dict(enumerate(attribute(node, "scan_output_axes", ()), states))
    for index, (value, outer) in enumerate(zip(body.inputs, node.inputs, strict=True)):
        shape: _Shape = sizes(outer)
        if shape and index >= states:
            axis = input_axes.get(index, 0) % len(shape)
            shape = [*shape[:axis], *shape[axis + 1 :]]
        _assign(value, outer.type if outer else None, shape)
    _infer_graph(model, body)
    for index, (value, result) in enumerate(zip(node.outputs, body.outputs, strict=False)):
        kept = index < states
        shape = sizes(node.inputs[index]) if kept else _stacked(result, output_axes.get(index, 0))
        _assign(value, result.type, shape)


def _infer_sequence_map(model: ir.Model, node: ir.Node, body: ir.Graph) -> None:
    for value, outer in zip(body.inputs, node.inputs, strict=True):
        dtype = outer.dtype if outer else None
        _assign(value, None if dtype is None else ir.TensorType(dtype), _static_part(outer))
    _infer_graph(model, body)
    for value, result in zip(node.outputs, body.outputs, strict=False):
        _assign(value, result.type and ir.SequenceType(result.type), _static_part(result))


def _common(a: _Shape, b: _Shape) -> _Shape:
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else Size() for x, y in zip(a, b, strict=True)]


def _static_part(value: ir.Value | None) -> _Shape:
    """Return a shape without its dynamic sizes, which hold for one iteration only."""
    found = dims(value)
    return None if found is None else [Size() if size is None else size for size in found]


def _stacked(value: ir.Value, axis: int) -> _Shape:
    if (shape := _static_part(value)) is None:
        return None
    axis %= len(shape) + 1
    return [*shape[:axis], Size(), *shape[axis:]]
