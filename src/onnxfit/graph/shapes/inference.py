"""ONNX's own inference for one node, remembered for every node that asks the same question."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.graph.schemas import find_schema, parse_type, type_string
from onnxfit.graph.shapes.sizes import Dim, Literal, Size, elements, literal, sizes

# A dynamic size is a string that numbers it within the node, so that repeated layers look alike.
_Shape = tuple[int | str | None, ...] | None
_Input = tuple[ir.DataType | str, _Shape, Literal | None] | None
_Answer = tuple[ir.TypeProtocol | None, _Shape]
Inferred = tuple[ir.TypeProtocol | None, list[Dim] | None]

_Kind = ir.AttributeType
_PLAIN = {_Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRING, _Kind.STRINGS}
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
# The last three are what C++'s own exceptions become.
_OBJECTIONS = (
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError),
    *(ValueError, IndexError, RuntimeError),
)
_SIZED_BY_FLOATS = {"Resize", "Upsample", "Range", "OneHot"}


def attribute_key(node: ir.Node) -> tuple[tuple[str, ir.AttributeType, Hashable], ...]:
    """Return the attributes of a node that has no body, in a form that can be hashed."""
    return tuple(
        [
            (name, given.type, given.value if given.type in _PLAIN else _serialized(given))
            for name, given in node.attributes.data.items()
        ]
    )


def _serialized(attribute: ir.Attr) -> bytes:
    return ir.serde.serialize_attribute(attribute).SerializeToString()


def ask_onnx(node: ir.Node, opset: int) -> list[Inferred] | None:
    """Return each output's type and shape, or None if an input is untyped or ONNX objects."""
    labels: dict[Size, str] = {}
    inputs: list[Any] = []
    for value in node.inputs:
        if value is None:
            inputs.append(None)
            continue
        if (kind := value.type) is None:
            return None
        shape: Any = sizes(value)
        if type(kind) is not ir.TensorType:
            # The tensors of a sequence need not share their dynamic sizes.
            shape = shape and tuple(size if type(size) is int else None for size in shape)
            inputs.append((type_string(kind), shape, None))
            continue
        if shape:
            shape = tuple(
                [s if type(s) is int else labels.setdefault(s, str(len(labels))) for s in shape]
            )
        dtype = kind.dtype
        sizing = dtype in _INDEX_TYPES or node.op_type in _SIZED_BY_FLOATS
        inputs.append((dtype, shape, _content(value) if sizing else None))
    outputs = tuple([bool(value.name) for value in node.outputs])
    answers = _infer(node.domain, node.op_type, opset, attribute_key(node), tuple(inputs), outputs)
    if answers is None:
        return None
    known = {label: size for size, label in labels.items()}
    return [
        (kind, None if shape is None else [_size(size, known) for size in shape])
        for kind, shape in answers
    ]


def _size(size: int | str | None, known: dict[str, Size]) -> Dim:
    if isinstance(size, int):
        return size
    return known[size] if size in known else Size()


def _content(value: ir.Value) -> Literal | None:
    if value.const_value is not None:
        return literal(value)
    numbers = elements(value)
    if not numbers or not all(type(number) is int for number in numbers):
        return None
    assert value.dtype is not None and value.shape is not None
    content = np.array(numbers, value.dtype.numpy()).tobytes()
    return Literal(value.dtype, tuple(value.shape.numpy()), content)


@lru_cache(maxsize=4096)
def _infer(
    domain: str,
    op_type: str,
    opset: int,
    attributes: tuple[tuple[str, ir.AttributeType, Any], ...],
    inputs: tuple[_Input, ...],
    outputs: tuple[bool, ...],
) -> list[_Answer] | None:
    schema = find_schema(domain, op_type, opset)
    assert schema is not None and schema.standard is not None
    node = onnx.NodeProto(op_type=op_type, domain=domain)
    node.output.extend(f"out{index}" if named else "" for index, named in enumerate(outputs))
    for name, kind, content in attributes:
        if kind in _PLAIN:
            ir.serde.serialize_attribute_into(node.attribute.add(), ir.Attr(name, kind, content))
        else:
            node.attribute.add().ParseFromString(content)
    types, data = {}, {}
    for index, given in enumerate(inputs):
        node.input.append(name := f"in{index}" if given else "")
        if given:
            spelling, shape, content = given
            types[name] = _type_proto(spelling, shape)
            if content is not None:
                data[name] = onnx.TensorProto(
                    data_type=content.dtype, dims=content.shape, raw_data=content.content
                )
    imports = [onnx.helper.make_opsetid(domain, opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema.standard, node, types, data, opset_imports=imports
        )
    except _OBJECTIONS:
        return None
    return [_answer(found.get(name, onnx.TypeProto())) for name in node.output]


def _type_proto(spelling: ir.DataType | str, shape: _Shape) -> onnx.TypeProto:
    if isinstance(spelling, ir.DataType):
        return onnx.helper.make_tensor_type_proto(spelling, shape)
    return ir.serde.serialize_value(
        ir.Value(
            name="", type=parse_type(spelling), shape=None if shape is None else ir.Shape(shape)
        )
    ).type


def _answer(proto: onnx.TypeProto) -> _Answer:
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            tensor = proto.tensor_type
            shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
            return ir.TensorType(ir.DataType(tensor.elem_type)), shape
        case "sequence_type":
            inner, shape = _answer(proto.sequence_type.elem_type)
            return inner and ir.SequenceType(inner), shape
        case "optional_type":
            inner, shape = _answer(proto.optional_type.elem_type)
            return inner and ir.OptionalType(inner), shape
    return None, None


def _dimension(proto: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return proto.dim_param or None
