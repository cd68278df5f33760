"""Reading a TFLite file, and refusing one that is damaged or past the limits."""

import mmap
import re
import struct
from collections.abc import Sequence, Sized
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit.errors import InputError, MissingRuntimeError
from onnxfit.importers.tflite.schema.model import Model, Operator, Signature, Subgraph, Tensor
from onnxfit.importers.tflite.schema.tables import Content, Damage, Table
from onnxfit.importers.tflite.schema.tensor_reader import Buffer, read_tensors

MOST_ENTRIES = 2_000_000
"""Of tensors, operators, operands and buffers, in the whole file."""

_ENUMERATIONS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "combiner": "CombinerType",
    "type": "LSHProjectionType",
    "reduce_function": "ReduceWindowFunction",
}


def read_model(path: Path) -> Model:
    """Read all of a file but its weights."""
    try:
        with path.open("rb") as file:
            if file.read(8)[4:] != b"TFL3":
                raise InputError(f"{path} is not a TFLite model: it lacks the TFL3 identifier")
            # The mapping is closed when its last view goes.
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return _Reader(path, content).model()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except struct.error:
        cause = "a table lies past the end of the file"
    except Damage as error:
        cause = str(error)
    raise InputError(f"{path} is damaged or cut short: {cause}. Download or export it again")


@cache
def schema() -> Any:
    """Return LiteRT's generated schema, which names the operators and reads their options."""
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError:
        raise MissingRuntimeError(
            "reading TFLite models needs the package ai-edge-litert: pip install ai-edge-litert."
            " It has no wheel for Intel macOS, Windows on Arm or musl Linux"
        ) from None
    return schema_py_generated


@cache
def enumeration(name: str) -> dict[int, str]:
    """Return the members of one of the schema's enumerations, by number."""
    members = vars(getattr(schema(), name))
    return {number: member for member, number in members.items() if not member.startswith("_")}


class _Reader:
    def __init__(self, path: Path, content: Content) -> None:
        self._path, self._content = path.absolute(), content
        self._root = Table.root(content)
        self._entries_left = MOST_ENTRIES
        self._codes = [_operator_code(table) for table in self._tables(self._root, 1)]
        self._buffers = [self._buffer(table) for table in self._tables(self._root, 4)]

    def model(self) -> Model:
        subgraphs = [self._subgraph(table) for table in self._tables(self._root, 2)]
        if not subgraphs:
            raise Damage("it has no graph")
        for subgraph in subgraphs:
            for operator in subgraph.operators:
                for index in operator.subgraphs:
                    _entry(subgraphs, index, "subgraph")
        signatures = {
            table.text(2): self._signature(table, subgraphs)
            for table in self._tables(self._root, 7)
        }
        metadata = {
            table.text(0): self._bytes(_entry(self._buffers, table.number(1, "I"), "buffer"))
            for table in self._root.tables(6, most=256)
        }
        return Model(self._path, self._root.text(3), subgraphs, signatures, metadata)

    def _tables(self, table: Table, field: int) -> list[Table]:
        return self._counted(table.tables(field, MOST_ENTRIES))

    def _indices(self, table: Table, field: int) -> tuple[int, ...]:
        return self._counted(table.integers(field, MOST_ENTRIES))

    def _counted[S: Sized](self, entries: S) -> S:
        """Tables may share a list, so a small file can declare any amount of work."""
        self._entries_left -= len(entries)
        if self._entries_left < 0:
            raise Damage(f"it declares over {MOST_ENTRIES:,} tensors, operators and operands")
        return entries

    def _buffer(self, table: Table) -> Buffer:
        # Past 2 GB, data follows the flatbuffer. An offset of 1 is the converter's placeholder.
        offset = table.number(1, "Q")
        start, size = (offset, table.number(2, "Q")) if offset > 1 else table.span(0)
        return self._within(Buffer(start, size))

    def _within(self, buffer: Buffer) -> Buffer:
        if buffer.start + buffer.size > len(self._content):
            raise Damage("its weights run past the end of the file")
        return buffer

    def _bytes(self, buffer: Buffer) -> bytes:
        return self._content[buffer.start : buffer.start + buffer.size]

    def _subgraph(self, table: Table) -> Subgraph:
        types = enumeration("TensorType")
        tensors = read_tensors(self._path, self._tables(table, 0), self._buffers, types)
        return Subgraph(
            table.text(4),
            tensors,
            self._listed(table, 1, tensors),
            self._listed(table, 2, tensors),
            [self._operator(entry, tensors) for entry in self._tables(table, 3)],
        )

    def _listed(self, table: Table, field: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_entry(tensors, index, "tensor") for index in self._indices(table, field)]

    def _operator(self, table: Table, tensors: Sequence[Tensor]) -> Operator:
        name, is_custom = _entry(self._codes, table.number(0, "I"), "operator code")
        inputs = [
            None if index == -1 else _entry(tensors, index, "tensor")
            for index in self._indices(table, 1)
        ]
        operator = Operator(name, inputs, self._listed(table, 2, tensors), is_custom=is_custom)
        operator.intermediates = self._listed(table, 8, tensors)
        if name == "QUANTIZE":
            for tensor in filter(None, (*inputs, *operator.outputs)):
                tensor.is_requantized = True
        if is_custom:
            offset = table.number(9, "Q")
            start, size = (offset, table.number(10, "Q")) if offset > 1 else table.span(5)
            operator.custom_options = self._bytes(self._within(Buffer(start, size)))
        else:
            first = _options("BuiltinOptions", table.number(3, "B"), table.table(4))
            second = _options("BuiltinOptions2", table.number(11, "B"), table.table(12))
            operator.options = first | second
        return operator

    def _signature(self, table: Table, subgraphs: Sequence[Subgraph]) -> Signature:
        index = table.number(4, "I")
        tensors = _entry(subgraphs, index, "subgraph").tensors
        inputs, outputs = (
            {
                pair.text(0): _entry(tensors, pair.number(1, "I"), "tensor")
                for pair in self._tables(table, field)
            }
            for field in (0, 1)
        )
        return Signature(index, inputs, outputs)


def _entry[T](entries: Sequence[T], index: int, kind: str) -> T:
    if not 0 <= index < len(entries):
        raise Damage(f"it refers to {kind} {index}, and has {len(entries)}")
    return entries[index]


def _operator_code(table: Table) -> tuple[str, bool]:
    code = max(table.number(0, "b"), table.number(3, "i"))  # The first field ends at 127.
    name = enumeration("BuiltinOperator").get(code, f"builtin {code}")
    return (table.text(1), True) if name == "CUSTOM" else (name, False)


def _options(union: str, kind: int, table: Table | None) -> dict[str, Any]:
    name = enumeration(union).get(kind, "NONE")
    if table is None or name == "NONE":
        return {}
    try:
        fields = vars(getattr(schema(), f"{name}T").InitFromBuf(table.content, table.position))
    except TypeError, ValueError, OverflowError:  # How flatbuffers reports a wild offset.
        raise Damage(f"a table of {name} cannot be read") from None
    options = {}
    for key, value in fields.items():
        if value is not None:
            options[_snake_case(key)] = _plain(_snake_case(key), value)
    return options


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if key not in _ENUMERATIONS:
        return value
    if (member := enumeration(_ENUMERATIONS[key]).get(value)) is None:
        raise Damage(f"an operator's {key} is {value}, which means nothing")
    return member


@cache
def _snake_case(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()
