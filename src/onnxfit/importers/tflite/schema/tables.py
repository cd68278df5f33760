"""Flatbuffer tables, read in place. LiteRT's generated accessors are slow and check no bounds."""

import mmap
import struct
from typing import Any

import numpy as np

from onnxfit.graph.tensors import Array

Content = bytes | mmap.mmap

_OFFSET, _SIGNED, _SHORT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")


class Damage(Exception):
    """The bytes are not what the schema says. The reader adds the file's name."""


class Table:
    """One table. A field is named by its position in the schema, and may be absent.

    A read outside the content raises ``Damage`` or ``struct.error``.
    """

    __slots__ = ("_fields", "content", "position")

    def __init__(self, content: Content, position: int) -> None:
        self.content, self.position = content, position
        layout = position - _SIGNED.unpack_from(content, position)[0]
        if layout < 0:
            raise Damage("a table points before the start of the file")
        # No table of the schema has more fields, and a damaged count would make each read slow.
        count = min(max(_SHORT.unpack_from(content, layout)[0] // 2 - 2, 0), 32)
        self._fields = struct.unpack_from(f"<{count}H", content, layout + 4)

    @classmethod
    def root(cls, content: Content) -> Table:
        return cls(content, _OFFSET.unpack_from(content)[0])

    def number(self, field: int, kind: str, default: int = 0) -> Any:
        """Read a scalar, whose ``kind`` is a format character of ``struct``."""
        at = self._locate(field)
        return struct.unpack_from(f"<{kind}", self.content, at)[0] if at else default

    def table(self, field: int) -> Table | None:
        at = self._follow(field)
        return Table(self.content, at) if at else None

    def span(self, field: int, width: int = 1, most: int | None = None) -> tuple[int, int]:
        """Return where a vector's elements start, and their count. An absent one is empty."""
        at = self._follow(field)
        if not at:
            return 0, 0
        count = _OFFSET.unpack_from(self.content, at)[0]
        if at + 4 + count * width > len(self.content):
            raise Damage("a vector runs past the end of the file")
        if most is not None and count > most:
            raise Damage(f"a list has {count:,} entries, and the limit is {most:,}")
        return at + 4, count

    def integers(self, field: int, most: int) -> tuple[int, ...]:
        """Read a vector of int32."""
        start, count = self.span(field, 4, most)
        return struct.unpack_from(f"<{count}i", self.content, start)

    def array(self, field: int, dtype: str) -> Array:
        """Copy out a vector of numbers."""
        start, count = self.span(field, np.dtype(dtype).itemsize)
        return np.frombuffer(self.content, dtype, count, start).copy()

    def tables(self, field: int, most: int) -> list[Table]:
        start, count = self.span(field, 4, most)
        offsets = struct.unpack_from(f"<{count}I", self.content, start)
        return [Table(self.content, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def text(self, field: int) -> str:
        start, count = self.span(field, most=1 << 20)
        return self.content[start : start + count].decode(errors="replace")

    def _locate(self, field: int) -> int:
        offset = self._fields[field] if field < len(self._fields) else 0
        return self.position + offset if offset else 0

    def _follow(self, field: int) -> int:
        at = self._locate(field)
        return at + _OFFSET.unpack_from(self.content, at)[0] if at else 0
