"""Just enough of protobuf's encoding to lift tensors out of an ONNX file, and to put them back.

The protobuf library can only parse and write a message whole, which copies every weight.
"""

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.errors import InputError
from onnxfit.files.limits import MOST_NESTING, MOST_NODES

Buffer = bytes | mmap.mmap
Piece = bytes | ir.TensorProtocol
"""Part of an encoded message. A tensor stands for its raw bytes."""

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

# The fields of each message that can lead to a tensor.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_MOST_FIELDS = 4 * MOST_NODES  # A graph also lists initializers and annotations.


class MalformedError(InputError):
    """The bytes are not a protobuf message."""


class Field(NamedTuple):
    number: int
    encoding: int
    start: int
    """Where its tag begins."""
    payload: int
    end: int


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message that lies between two offsets."""
    while start < end:
        tag, payload = read_varint(buffer, start, end)
        encoding = tag & 7
        if encoding == DELIMITED:
            length, payload = read_varint(buffer, payload, end)
            stop = payload + length
        elif encoding == VARINT:
            stop = read_varint(buffer, payload, end)[1]
        elif encoding in (FIXED32, FIXED64):
            stop = payload + (4 if encoding == FIXED32 else 8)
        else:
            raise MalformedError(f"it is damaged at byte {start:,}")
        if tag < 8:
            raise MalformedError(f"it is damaged at byte {start:,}")
        if stop > end:
            if end == len(buffer):
                raise MalformedError(f"it is cut short: it has {end:,} bytes and needs {stop:,}")
            raise MalformedError(f"it is damaged at byte {start:,}")
        yield Field(tag >> 3, encoding, start, payload, stop)
        start = stop


def rewrite_tensors(
    buffer: Buffer,
    wanted: Callable[[int, int], bool],
    rewrite: Callable[[int, int], list[Piece]],
) -> list[Piece]:
    """Re-encode a model with some of its tensor messages replaced.

    Only messages whose span is ``wanted`` are entered; the rest are copied as they are.
    """

    def visit(kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if kind == "tensor":
            return rewrite(start, end)
        if depth > 3 * (MOST_NESTING + 2):
            raise InputError(f"its graphs are nested more than {MOST_NESTING} deep")
        pieces: list[Piece] = []
        children, copied, nodes = _CHILDREN[kind], start, 0
        for count, field in enumerate(fields(buffer, start, end)):
            child = children.get(field.number) if field.encoding == DELIMITED else None
            nodes += child == "node"
            if nodes > MOST_NODES or count > _MOST_FIELDS:
                raise InputError(f"it is past the limit of {MOST_NODES:,} nodes")
            if child and wanted(field.payload, field.end):
                inner = visit(child, field.payload, field.end, depth + 1)
                pieces += [buffer[copied : field.start], *delimited(field.number, inner)]
                copied = field.end
        return [*pieces, buffer[copied:end]]

    return visit("model", 0, len(buffer), 0)


def delimited(number: int, pieces: list[Piece]) -> list[Piece]:
    """Wrap pieces as one field."""
    return [_encode(number << 3 | DELIMITED) + _encode(size(pieces)), *pieces]


def size(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def read_varint(buffer: Buffer, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(end, start + 10)):
        byte = buffer[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise MalformedError(f"it is damaged or cut short at byte {start:,}")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
