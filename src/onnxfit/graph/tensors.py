"""Weights that stay in their file until they are written, and are never held whole in memory."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]

INLINE_BYTES = 4096
"""Up to this size a tensor may be a shape or an axis list, which inference has to see."""

_MOST_THREADS = 4
_CHUNK_BYTES = 1 << 20  # Stays in the processor's cache between reading and narrowing.


class MappedTensor(ir.LazyTensor):
    """Little-endian bytes at an offset in a file. It holds no descriptor between uses."""

    def __init__(
        self, path: Path, offset: int, dtype: ir.DataType, shape: Sequence[int], name: str = ""
    ) -> None:
        super().__init__(self._open, dtype, ir.Shape(shape, frozen=True), name=name)
        self.path, self.offset = path, offset

    def _open(self) -> ir.TensorProtocol:
        if self.nbytes > _CHUNK_BYTES:
            raw = np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, self.nbytes))
        else:
            raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(raw, self.dtype, shape=self.shape)
        return ir.Tensor(raw.view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype)


class InlineTensor(ir.serde.TensorProtoTensor):
    """A small tensor inside a file. Passes ask for its shape and type many times over."""

    def __init__(self, stored: ir.serde.TensorProtoTensor) -> None:
        super().__init__(stored.raw)
        self._shape, self._dtype = stored.shape, stored.dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._shape

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._dtype


class RecastTensor(ir.LazyTensor):
    """Another float tensor, times a factor, in another float type."""

    def __init__(self, source: ir.TensorProtocol, dtype: ir.DataType, factor: float = 1.0) -> None:
        super().__init__(
            lambda: ir.Tensor(self.recast(source.numpy()), dtype),
            dtype,
            ir.Shape(source.shape.numpy(), frozen=True),
            name=source.name,
        )
        self.source, self.factor = source, factor

    def recast(self, values: Array) -> Array:
        if self.factor != 1:
            values = values.astype(np.float32, copy=False) * np.float32(self.factor)
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(self.dtype.numpy())


class SparseTensor(ir.LazyTensor):
    """A sparse initializer, which reads as dense and is written as sparse."""

    def __init__(
        self, values: ir.TensorProtocol, indices: ir.TensorProtocol, shape: Sequence[int]
    ) -> None:
        super().__init__(self._dense, values.dtype, ir.Shape(shape, frozen=True), name=values.name)
        self.values, self.indices = values, indices

    def _dense(self) -> ir.TensorProtocol:
        dense = np.zeros(self.shape.numpy(), self.dtype.numpy())
        indices = self.indices.numpy()
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = self.values.numpy()
        else:
            dense[tuple(indices.T)] = self.values.numpy()
        return ir.Tensor(dense, self.dtype)


def recast(tensor: ir.TensorProtocol, dtype: ir.DataType, factor: float = 1.0) -> ir.TensorProtocol:
    """Return a float tensor times a factor in another type, computed as it is written."""
    if isinstance(tensor, SparseTensor):
        values = RecastTensor(tensor.values, dtype, factor)
        return SparseTensor(values, tensor.indices, tensor.shape.numpy())
    if isinstance(tensor, RecastTensor) and tensor.dtype == ir.DataType.FLOAT:
        return recast(tensor.source, dtype, factor * tensor.factor)  # Widening lost nothing.
    return tensor if (tensor.dtype, factor) == (dtype, 1) else RecastTensor(tensor, dtype, factor)


def derived(
    compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]
) -> ir.TensorProtocol:
    """Return a tensor that is computed on each use, so that a model never holds all of them."""
    if math.prod(shape) * dtype.itemsize <= INLINE_BYTES:
        return ir.Tensor(np.asarray(compute()), dtype)
    return ir.LazyTensor(lambda: ir.Tensor(compute(), dtype), dtype, ir.Shape(shape, frozen=True))


def in_parallel[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Work through large tensors on a few threads. Files and numpy both let go of the GIL."""
    if len(items) < 2:
        return list(map(work, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, items))


def chunks(tensor: ir.TensorProtocol, row: int = 1) -> Iterator[Array]:
    """Yield a tensor's stored elements in flat pieces of whole rows, each valid until the next.

    Types narrower than a byte come as packed bytes.
    """
    packed = tensor.dtype.bitwidth < 8
    step = row * max(_CHUNK_BYTES // 4 // row, 1)
    if isinstance(tensor, RecastTensor):
        yield from map(tensor.recast, chunks(tensor.source, row))
    elif isinstance(tensor, MappedTensor):
        # Reading into one buffer keeps the file's pages out of this process's memory.
        size = step * max(tensor.dtype.bitwidth // 8, 1)
        buffer = np.empty(min(tensor.nbytes, size), np.uint8)
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            for start in range(0, tensor.nbytes, size):
                piece = buffer[: tensor.nbytes - start]
                if file.readinto(piece.data) != len(piece):
                    raise OSError(f"{tensor.path} shrank while it was being read")
                yield piece if packed else piece.view(tensor.dtype.numpy())
    elif packed:
        yield np.frombuffer(tensor.tobytes(), np.uint8)
    else:
        flat = np.ravel(tensor.numpy())
        yield from (flat[start : start + step] for start in range(0, flat.size, step))
