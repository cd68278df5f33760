"""A node's types, by the type parameters of its schema."""

import onnx_ir as ir

from onnxfit.graph.schemas import Schema, type_string


def typed_values(node: ir.Node, schema: Schema) -> dict[str, list[ir.Value]]:
    """Group a node's typed inputs and outputs by type parameter, where each has one type."""
    found: dict[str, list[ir.Value]] = {}
    for slots, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for index, value in enumerate(values if slots else ()):
            slot = slots[min(index, len(slots) - 1)]
            if value is not None and value.type is not None and slot.homogeneous:
                found.setdefault(slot.parameter, []).append(value)
    return found


def types_of(node: ir.Node, schema: Schema | None) -> dict[str, str]:
    """Return a node's types as ``Profile.accepts`` takes them."""
    grouped = typed_values(node, schema) if schema else {}
    return {name: type_string(values[0].type) for name, values in grouped.items() if values[0].type}
