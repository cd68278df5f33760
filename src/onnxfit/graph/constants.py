"""Reading constants and settings. Once a model is read, every constant is an initializer."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.graph.schemas import schema_of
from onnxfit.graph.tensors import Array


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a value's tensor without reading it, unless a caller could feed another."""
    tensor = None if value is None else value.const_value
    return None if tensor is None or value is None or value.is_graph_input() else tensor


def constant(value: ir.Value | None) -> Array | None:
    """Return a constant's contents, read-only, or None if it is not constant."""
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """Return the number in a constant of one element."""
    tensor = constant_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(np.ravel(tensor.numpy())[0])


def operand(node: ir.Node, index: int | None) -> ir.Value | None:
    """Return an input, or None if it is omitted."""
    return node.inputs[index] if index is not None and index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return an attribute's value."""
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def setting(model: ir.Model, node: ir.Node, name: str) -> Any:
    """Return what is an attribute at some opsets and an input at others, such as ``axes``.

    The result is a Python number, string or list; the schema's default or None if it is omitted;
    and the ``ir.Value`` itself if it is computed at run time.
    """
    if name in node.attributes:
        value = node.attributes[name].value
        return list(value) if isinstance(value, tuple) else value
    schema = schema_of(model, node)
    if schema is None:
        return None
    if (given := operand(node, schema.position(name))) is not None:
        return given if (array := constant(given)) is None else array.tolist()
    if schema.standard and name in schema.attributes:
        default = schema.standard.attributes[name].default_value
        if default.type:
            value = onnx.helper.get_attribute_value(default)
            return value.decode() if isinstance(value, bytes) else value
    return None
