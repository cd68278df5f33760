"""Fourier transforms. A complex tensor is a float tensor with a trailing axis of 2."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array, derived
from onnxfit.importers.tflite.context import Context

_LONGEST_MATRIX = 512
"""Up to this length a product with the transform's matrix is faster than ONNX Runtime's DFT."""

_LONGEST_UNEVEN_MATRIX = 2048
"""For a length that is no power of two, that DFT is far slower still, and loses two digits."""


def real_part(b: Builder, z: ir.Value) -> ir.Value:
    return _part(b, z, 0)


def imaginary_part(b: Builder, z: ir.Value) -> ir.Value:
    return _part(b, z, 1)


def make_complex(b: Builder, real: ir.Value, imaginary: ir.Value) -> ir.Value:
    z = b.Concat(b.Unsqueeze(real, axes=[-1]), b.Unsqueeze(imaginary, axes=[-1]), axis=-1)
    z.meta["parts"] = real, imaginary
    return z


def complex_product(b: Builder, z: ir.Value, w: ir.Value) -> ir.Value:
    p, q, r, s = (_part(b, factor, index) for factor in (z, w) for index in (0, 1))
    return make_complex(b, b.Sub(b.Mul(p, r), b.Mul(q, s)), b.Add(b.Mul(p, s), b.Mul(q, r)))


def rfft(b: Builder, x: ir.Value, axis: int, length: int | ir.Value) -> ir.Value:
    """Transform a real tensor's last axis, which is ``axis``, into ``length // 2 + 1`` bins."""
    samples = (dims(x) or [None])[-1]
    if not isinstance(length, int) or samples is None or not _suits_matrix(length):
        return fft(b, b.Unsqueeze(x, axes=[-1]), axis, length, onesided=1)
    if samples > length:
        x, samples = b.Slice(x, starts=[0], ends=[length], axes=[-1]), length
    bins = length // 2 + 1
    matrix = derived(lambda: _matrix(samples, length), ir.DataType.FLOAT, (samples, 2 * bins))
    return b.Reshape(b.MatMul(x, b.const(matrix)), [0] * axis + [bins, 2])


def fft(
    b: Builder, x: ir.Value, axis: int, length: int | ir.Value | None = None, **settings: int
) -> ir.Value:
    """Transform a complex tensor, cut or padded to a length, along an axis counted from 0."""
    z = b.DFT(x, np.int64(length) if isinstance(length, int) else length, axis=axis, **settings)
    if z.shape is None and x.shape is not None:  # Inference gives up on a computed length.
        z.shape = ir.Shape([*x.shape[:axis], None, *x.shape[axis + 1 : -1], 2])
    return z


def transform_lengths(b: Context, lengths: ir.Value, count: int) -> list[int | ir.Value]:
    if (known := b.array(lengths)) is not None:
        return list(known.tolist())
    return [b.Gather(b.int64(lengths), np.int64(index)) for index in range(count)]


def _part(b: Builder, z: ir.Value, index: int) -> ir.Value:
    """A chain of operators works on the two parts, and the joins between them go unused."""
    parts: tuple[ir.Value, ir.Value] | None = z.meta.get("parts")
    return parts[index] if parts else b.Gather(z, np.int64(index), axis=-1)


def _suits_matrix(length: int) -> bool:
    return length <= (_LONGEST_MATRIX if length.bit_count() == 1 else _LONGEST_UNEVEN_MATRIX)


def _matrix(samples: int, length: int) -> Array:
    turns = np.outer(np.arange(samples), np.arange(length // 2 + 1)) % length / length
    # Rounding makes the zeros exact, so that the first and last bins are real, with a clear phase.
    return np.asarray(np.exp(-2j * np.pi * turns).round(12), np.complex64).view(np.float32)
