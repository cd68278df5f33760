"""The float types of a graph: finding the 16-bit ones, and widening them."""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.edit import replace_value
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import all_nodes, all_values
from onnxfit.graph.tensors import recast

FLOAT = ir.DataType.FLOAT
NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (FLOAT, *NARROW)

PRECISIONS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": FLOAT}

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""Attributes that name an output's element type."""


def tensor_type(value: ir.Value | None) -> ir.DataType | None:
    """Return the element type of a tensor, and None for anything else, such as a sequence."""
    kind = None if value is None else value.type
    return kind.dtype if type(kind) is ir.TensorType else None


def set_element_type(value: ir.Value, dtype: ir.DataType) -> None:
    """Retype a value, and its tensor if it has one. Clones share type objects, so make new ones."""
    value.type = _with_element(value.type, dtype)
    if value.const_value is not None and value.const_value.dtype != dtype:
        value.const_value = recast(value.const_value, dtype)


def narrow_compute_type(model: ir.Model) -> ir.DataType | None:
    """Return the coarsest 16-bit type that a model rounds to. Stored weights do not count."""
    found = {value.dtype for value in all_values(model.graph) if constant_tensor(value) is None}
    return next((dtype for dtype in reversed(NARROW) if dtype in found), None)


def is_opaque(model: ir.Model, node: ir.Node) -> bool:
    """Say whether a node has to keep its exact types: it is unknown, or it reads bit patterns."""
    return node.op_type == "BitCast" or schema_of(model, node) is None


def widen(model: ir.Model) -> bool:
    """Widen every 16-bit float, inputs and outputs too. Opaque nodes stay between casts."""
    narrow = {value: value.dtype for value in all_values(model.graph) if value.dtype in NARROW}
    if not narrow:
        return False
    for value in narrow:
        set_element_type(value, FLOAT)
    for node in all_nodes(model.graph):
        if is_opaque(model, node):
            _put_between_casts(model, node, narrow)
        elif node.attributes:
            _widen_attributes(node)
    return True


def _widen_attributes(node: ir.Node) -> None:
    for name, given in list(node.attributes.data.items()):
        if given.type is ir.AttributeType.TENSOR and given.value.dtype in NARROW:
            node.attributes[name] = ir.AttrTensor(name, recast(given.value, FLOAT))
        elif given.type is ir.AttributeType.TYPE_PROTO and given.value.type.dtype in NARROW:
            wide = ir.TypeAndShape(_with_element(given.value.type, FLOAT), given.value.shape)
            node.attributes[name] = ir.AttrTypeProto(name, wide)
        elif name in TYPE_ATTRIBUTES and given.value in NARROW:
            node.attributes[name] = ir.AttrInt64(name, int(FLOAT))


def _with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if type(kind) is not ir.TensorType and isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_with_element(kind.elem_type, dtype))
    return ir.TensorType(dtype, denotation=kind.denotation if kind else None)


def _put_between_casts(model: ir.Model, node: ir.Node, former: dict[ir.Value, ir.DataType]) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None and (dtype := former.get(value)):
            node.replace_input_with(index, Builder(model, before=node).cast(value, dtype))
    for value in node.outputs:
        if dtype := former.get(value):
            set_element_type(value, dtype)
            wide = Builder(model, after=node).cast(value, FLOAT)
            former[wide] = dtype
            replace_value(model, value, wide)
