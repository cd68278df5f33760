"""Writing an ONNX model, a piece of a weight at a time."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.errors import OutputError
from onnxfit.files import protobuf
from onnxfit.files.limits import PROTOBUF_BYTES
from onnxfit.files.skeleton import Skeleton, serialize
from onnxfit.graph.tensors import MappedTensor, RecastTensor, chunks, in_parallel

ExternalData = Literal["auto", "never"] | int
Narrowing = tuple[str, int, int, float, int]
"""A file, an offset and a count of float32 numbers; their factor; and where their float16 go."""
Narrower = Callable[[Path, Sequence[Narrowing]], None]
"""Writes those into a file. numpy takes ten to thirty times as long as ONNX Runtime's Cast."""

_PENDING = "\0pending\0"
_RAW_DATA = 9
_LARGE_BYTES, _LARGE_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64  # Windows maps at 64 KiB.


def write_onnx(
    model: ir.Model,
    path: Path,
    external_data: ExternalData = "auto",
    narrower: Narrower | None = None,
) -> list[Path]:
    """Write a model, and return its file followed by its data files.

    A number for ``external_data`` is the most bytes in a data file; no tensor is split.
    """
    if isinstance(external_data, str):
        pieces = _as_one_file(model)
        if (total := protobuf.size(pieces)) <= PROTOBUF_BYTES:
            _write(path, pieces, narrower)
            return [path]
        if external_data == "never":
            raise OutputError(
                f"the result takes {total / 1e9:.1f} GB, and one ONNX file holds 2 GB;"
                " leave out --external-data never"
            )
    most_bytes = None if external_data == "auto" else int(external_data)
    data = _DataFiles(first_data_file(path).name, most_bytes)
    _write(path, [serialize(model, data.place).SerializeToString()])
    for name, contents in data.files.items():
        _write(path.with_name(name), contents, narrower)
    return [path, *map(path.with_name, data.files)]


def first_data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}_data")


class WeightStore:
    """Gives each weight a place on disk, so that a child process can map a model in memory."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / f"weights-{os.urandom(6).hex()}"  # Stores share folders.
        self._root = Path(self._path.anchor)
        self._lock = threading.Lock()
        self._places: dict[int, tuple[ir.TensorProtocol, tuple[str, int]]] = {}

    def skeleton(self, model: ir.Model) -> Skeleton:
        with self._lock:
            return Skeleton(serialize(model, self._place), self._root)

    def _place(self, tensor: ir.TensorProtocol) -> tuple[str, int]:
        # The tensor is kept beside its place, so that no other one comes to have its id.
        if id(tensor) not in self._places:
            path, offset = self._stored(tensor)
            self._places[id(tensor)] = tensor, (path.relative_to(self._root).as_posix(), offset)
        return self._places[id(tensor)][1]

    def _stored(self, tensor: ir.TensorProtocol) -> tuple[Path, int]:
        if isinstance(tensor, MappedTensor):
            path = tensor.path.resolve()
            if path.is_relative_to(self._root):
                return path, tensor.offset
        with self._path.open("ab") as file:
            file.write(_padding(file.tell(), tensor))
            offset = file.tell()
            _write_tensor(file, tensor)
        return self._path, offset


class _DataFiles:
    def __init__(self, name: str, most_bytes: int | None) -> None:
        self.files: dict[str, list[protobuf.Piece]] = {}
        self._first = self._name = name
        self._most_bytes, self._size = most_bytes, 0

    def place(self, tensor: ir.TensorProtocol) -> tuple[str, int]:
        padding = _padding(self._size, tensor)
        end = self._size + len(padding) + tensor.nbytes
        if self._size and self._most_bytes and end > self._most_bytes:
            self._name, self._size, padding = f"{self._first}_{len(self.files)}", 0, b""
        self.files.setdefault(self._name, []).extend([padding, tensor])
        offset = self._size + len(padding)
        self._size = offset + tensor.nbytes
        return self._name, offset


def _padding(position: int, tensor: ir.TensorProtocol) -> bytes:
    return bytes(-position % (_LARGE_ALIGNMENT if tensor.nbytes > _LARGE_BYTES else _ALIGNMENT))


def _as_one_file(model: ir.Model) -> list[protobuf.Piece]:
    tensors: list[ir.TensorProtocol] = []

    def postpone(tensor: ir.TensorProtocol) -> tuple[str, int]:
        tensors.append(tensor)
        return _PENDING, len(tensors) - 1

    encoded, mark = serialize(model, postpone).SerializeToString(), _PENDING.encode()

    def embed(start: int, end: int) -> list[protobuf.Piece]:
        header = onnx.TensorProto.FromString(encoded[start:end])
        if not header.external_data:
            return [encoded[start:end]]
        tensor = tensors[int(header.external_data[1].value)]
        header.ClearField("external_data")
        header.ClearField("data_location")
        return [header.SerializeToString(), *protobuf.delimited(_RAW_DATA, [tensor])]

    return protobuf.rewrite_tensors(encoded, lambda a, b: encoded.find(mark, a, b) >= 0, embed)


def _write(path: Path, pieces: list[protobuf.Piece], narrower: Narrower | None = None) -> None:
    """Every piece's place is known, so large tensors are converted and written side by side."""

    def write_at(place: tuple[int, ir.TensorProtocol]) -> None:
        with path.open("r+b") as own:
            own.seek(place[0])
            _write_tensor(own, place[1])

    large, narrowed = [], []
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            elif narrower and (job := _as_narrowing(piece, file.tell())):
                narrowed.append(job)
                file.seek(piece.nbytes, os.SEEK_CUR)
            elif piece.nbytes > _LARGE_BYTES:
                large.append((file.tell(), piece))
                file.seek(piece.nbytes, os.SEEK_CUR)
            else:
                _write_tensor(file, piece)
    in_parallel(write_at, sorted(large, key=lambda place: -place[1].nbytes))
    if narrower and narrowed:
        narrower(path, narrowed)


def _as_narrowing(tensor: ir.TensorProtocol, place: int) -> Narrowing | None:
    if not (isinstance(tensor, RecastTensor) and isinstance(source := tensor.source, MappedTensor)):
        return None
    if (source.dtype, tensor.dtype) != (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return None
    return str(source.path), source.offset, source.size, float(tensor.factor), place


def _write_tensor(file: BinaryIO, tensor: ir.TensorProtocol) -> None:
    for chunk in chunks(tensor):
        file.write(chunk.view(np.uint8).data)
