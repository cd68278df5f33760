"""Registering a Flex operator, whose options are a TensorFlow ``NodeDef``."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from onnxfit.files.protobuf import Field, fields, read_varint
from onnxfit.importers.tflite.context import Context
from onnxfit.importers.tflite.registry import CUSTOM, Function, Operation
from onnxfit.importers.tflite.schema.model import Tensor

_ATTRIBUTE = 5
_LIST, _TEXT, _INTEGER, _FLOAT, _BOOLEAN, _TYPE = 1, 2, 3, 4, 5, 6
_TYPES = {
    1: "FLOAT", 2: "DOUBLE", 3: "INT32", 4: "UINT8", 5: "INT16", 6: "INT8", 9: "INT64", 10: "BOOL",
    7: "STRING", 14: "BFLOAT16", 17: "UINT16", 19: "FLOAT16", 22: "UINT32", 23: "UINT64",
}  # fmt: skip


def flex[F: Function](*names: str, opset: int = 0) -> Callable[[F], F]:
    """Register a function for operators under TensorFlow's names."""

    def register(function: F) -> F:
        for name in names:
            CUSTOM[f"Flex{name}"] = Operation(function, opset=opset, read_options=read_attributes)
        return function

    return register


def supported_operators() -> list[str]:
    names = (name.removeprefix("Flex") for name in CUSTOM if name.startswith("Flex"))
    return sorted(name for name in names if not name.startswith("Onnxfit"))


def op_name(b: Context) -> str:
    return b.operator.name.removeprefix("Flex")


def is_read(b: Context, tensor: Tensor) -> bool:
    """Say whether anything uses an operator's result."""
    graphs = b.translator.source.subgraphs
    return any(tensor in g.outputs or any(tensor in o.inputs for o in g.operators) for g in graphs)


def data_type(b: Context, number: int) -> ir.DataType:
    """Return the type that a member of TensorFlow's ``DataType`` stands for."""
    if number not in _TYPES:
        raise b.unsupported("on items that are not real numbers or text")
    return ir.DataType[_TYPES[number]]


def read_attributes(options: bytes) -> dict[str, Any]:
    """Return the attributes that are numbers, types or text, or lists of these."""
    from flatbuffers import flexbuffers

    node = bytes(flexbuffers.GetRoot(options).AsVector[1].AsStringBytes)
    attributes: dict[str, Any] = {}
    for entry in fields(node, 0, len(node)):
        if entry.number != _ATTRIBUTE:
            continue
        key, value = _inside(node, entry)
        name = node[key.payload : key.end].decode()
        for field in _inside(node, value):
            if field.number == _LIST:
                attributes[name] = [x for part in _inside(node, field) for x in _values(node, part)]
            else:
                attributes[name] = next(_values(node, field), None)
    return attributes


def _inside(message: bytes, field: Field) -> Iterator[Field]:
    return fields(message, field.payload, field.end)


def _values(message: bytes, field: Field) -> Iterator[Any]:
    """Yield the one value of a field, or those that are packed into it."""
    content = message[field.payload : field.end]
    if field.number == _TEXT:
        yield content.decode(errors="replace")
    elif field.number == _FLOAT:
        yield from (number for (number,) in struct.iter_unpack("<f", content))
    elif field.number in (_INTEGER, _BOOLEAN, _TYPE):
        position = 0
        while position < len(content):
            number, position = read_varint(content, position, len(content))
            yield number - (number >> 63 << 64)
