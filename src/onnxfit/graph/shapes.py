"""Types and shapes of values, by ONNX's own inference."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.schemas import Schema, parse_type, schema_of
from onnxfit.graph.scopes import all_nodes, subgraphs
from onnxfit.graph.tensors import INLINE_BYTES


def dims(value: ir.Value | None) -> list[int | None] | None:
    """Return a value's sizes, None for each dynamic one; or None if even its rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape]


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return a value's shape if all of it is known."""
    sizes = dims(value)
    if sizes is None or None in sizes:
        return None
    return tuple(size for size in sizes if size is not None)


def infer_shapes(model: ir.Model) -> None:
    """Fill in types and shapes throughout a sorted model, carrying on past nodes that fail."""
    for node in all_nodes(model.graph):
        infer_node(model, node)


def infer_node(model: ir.Model, node: ir.Node) -> None:
    """Fill in the types and shapes of one node's outputs, as far as its inputs tell."""
    schema = schema_of(model, node)
    if schema is None or subgraphs(node):
        return
    if schema.standard and all(value is None or value.type for value in node.inputs):
        inferred = _ask_onnx(model, node, schema.standard)
        for value in node.outputs:
            if (found := inferred.get(value.name or "")) is not None:
                value.type = ir.serde.deserialize_type_proto_for_type(found) or value.type
                if (shape := ir.serde.deserialize_type_proto_for_shape(found)) is not None:
                    value.shape = shape
    _bind_types(node, schema)


def _ask_onnx(
    model: ir.Model, node: ir.Node, schema: onnx.defs.OpSchema
) -> dict[str, onnx.TypeProto]:
    given: Sequence[ir.Value] = [value for value in node.inputs if value is not None]
    types, data = {}, {}
    for value in given:
        name = value.name or ""
        types[name] = ir.serde.serialize_value(value).type
        tensor = constant_tensor(value)
        if tensor is not None and len(tensor.shape) <= 1 and tensor.nbytes <= INLINE_BYTES:
            data[name] = ir.serde.serialize_tensor(tensor)
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}


def _bind_types(node: ir.Node, schema: Schema) -> None:
    """Type outputs by the schema alone, which also serves vendor operators."""
    bound = {schema.input(i).parameter: v.type for i, v in enumerate(node.inputs) if v and v.type}
    for index, value in enumerate(node.outputs):
        slot = schema.output(index)
        if value.type is None and slot.homogeneous:
            only = parse_type(next(iter(slot.allowed))) if len(slot.allowed) == 1 else None
            value.type = bound.get(slot.parameter, only)
