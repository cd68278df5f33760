"""Fourier transforms and complex arithmetic. A complex tensor has a trailing axis of 2."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array, derived
from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.fourier import (
    complex_product,
    fft,
    imaginary_part,
    make_complex,
    real_part,
    rfft,
    transform_lengths,
)
from onnxfit.importers.tflite.ops.complex_numbers import magnitude
from onnxfit.importers.tflite.ops.elementwise import atan2
from onnxfit.importers.tflite.registry import complex_builtin, custom

_LONGEST_MATRIX = 1024
"""Up to this length, the inverse of a real transform is one product with its matrix."""


@flex("Complex")
def combine(b: Context, real: Value, imaginary: Value) -> Value:
    if b.dims(real) != b.dims(imaginary) or None in b.dims(real):
        real = b.Expand(real, b.sizes(imaginary))
        imaginary = b.Expand(imaginary, b.sizes(real))
    return make_complex(b, real, imaginary)


@flex("Conj")
def conjugate(b: Context, z: Value) -> Value:
    return b.Mul(z, [1.0, -1.0])


@flex("ConjugateTranspose")
def conjugate_transpose(b: Context, z: Value, perm: Value) -> Value:
    axes = b.static(perm, "a permutation")
    return conjugate(b, b.transpose(z, [*axes, len(axes)]))


@flex("Angle")
def angle(b: Context, z: Value) -> Value:
    return atan2(b, imaginary_part(b, z), real_part(b, z))


def _polar(b: Context, radius: Value, phase: Value) -> Value:
    return make_complex(b, b.Mul(radius, b.Cos(phase)), b.Mul(radius, b.Sin(phase)))


@complex_builtin("EXP")
def exponential(b: Context, z: Value) -> Value:
    return _polar(b, b.Exp(real_part(b, z)), imaginary_part(b, z))


@complex_builtin("LOG")
def logarithm(b: Context, z: Value) -> Value:
    return make_complex(b, b.Log(magnitude(b, z)), angle(b, z))


@complex_builtin("SQRT")
def square_root(b: Context, z: Value) -> Value:
    return _polar(b, b.Sqrt(magnitude(b, z)), b.Mul(angle(b, z), 0.5))


@complex_builtin("SQUARE")
def square(b: Context, z: Value) -> Value:
    return complex_product(b, z, z)


@complex_builtin("DIV")
def quotient(b: Context, z: Value, w: Value) -> Value:
    return b.Div(complex_product(b, z, conjugate(b, w)), b.ReduceSumSquare(w, axes=[-1]))


@flex("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "SparseMatMul")
def matrix_product(
    b: Context,
    x: Value,
    y: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Value:
    def product(left: Value, right: Value) -> Value:
        return b.MatMul(turned(left, adj_x or transpose_a), turned(right, adj_y or transpose_b))

    def turned(matrix: Value, wanted: bool) -> Value:
        count = b.rank(matrix)
        return b.transpose(matrix, [*range(count - 2), count - 1, count - 2]) if wanted else matrix

    if not b.output.is_complex:
        return product(b.cast(x, b.output.dtype), b.cast(y, b.output.dtype))
    x, y = conjugate(b, x) if adj_x else x, conjugate(b, y) if adj_y else y
    (xr, xi), (yr, yi) = ((real_part(b, z), imaginary_part(b, z)) for z in (x, y))
    real, imaginary = (
        b.Sub(product(xr, yr), product(xi, yi)),
        b.Add(product(xr, yi), product(xi, yr)),
    )
    return make_complex(b, real, imaginary)


def _axes(b: Context, rank: int) -> range:
    """Return the axes that this operator transforms: the last two for FFT2D."""
    return range(rank - (int(b.operator.name[-2]) if b.operator.name.endswith("D") else 1), rank)


@flex("FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D")
def complex_transform(b: Context, z: Value) -> Value:
    settings = {"inverse": 1} if "IFFT" in b.operator.name else {}
    for axis in _axes(b, b.rank(z) - 1):
        z = fft(b, z, axis, None, **settings)
    return z


@flex("RFFT", "RFFT2D", "RFFT3D")
def real_transform(b: Context, x: Value, lengths: Value) -> Value:
    *outer, last = axes = _axes(b, b.rank(x))
    sizes = transform_lengths(b, lengths, len(axes))
    z = rfft(b, x, last, sizes[-1])
    for axis, length in zip(outer, sizes, strict=False):
        z = fft(b, z, axis, length)
    return z


@flex("IRFFT", "IRFFT2D", "IRFFT3D")
def inverse_real_transform(b: Context, z: Value, lengths: Value) -> Value:
    *outer, last = axes = _axes(b, b.rank(z) - 1)
    *sizes, length = transform_lengths(b, lengths, len(axes))
    for axis, size in zip(outer, sizes, strict=True):
        z = fft(b, z, axis, size, inverse=1)
    bins = b.dims(z)[last]
    if isinstance(length, int) and length <= _LONGEST_MATRIX and bins and z.dtype == FLOAT:
        matrix = derived(
            lambda: _inverse_matrix(bins, length), ir.DataType.FLOAT, (2 * bins, length)
        )
        return b.MatMul(b.Reshape(z, [0] * last + [2 * bins]), b.const(matrix))
    # Each bin also stands for its mirror image, which adds as much again to the real part.
    size = b.const(length) if isinstance(length, int) else length
    twice = b.Mul(b.Range(0, b.Squeeze(b.sizes(z, last, last + 1)), 1), 2)
    counts = b.Add(b.Sign(b.Sub(size, twice)), b.Sign(twice))
    weights = b.Unsqueeze(b.Relu(b.Cast(counts, to=z.dtype)), axes=[1])
    return real_part(b, fft(b, b.Mul(z, weights), last, length, inverse=1))


def _inverse_matrix(bins: int, length: int) -> Array:
    twice = 2 * np.arange(bins)
    counts = np.sign(length - twice) + np.sign(twice)
    turns = np.outer(np.arange(bins), np.arange(length)) % length / length
    waves = counts[:, None] / length * np.exp(-2j * np.pi * turns).round(12)
    return np.stack([waves.real, waves.imag], 1).reshape(-1, length).astype(np.float32)


@flex("AudioSpectrogram")
@custom("AudioSpectrogram")
def spectrogram(
    b: Context, x: Value, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Value:
    """From [samples, channels] to [channels, frames, bins], under a periodic Hann window."""
    starts = b.Unsqueeze(b.Range(0, b.Sub(b.size(x, 0), window_size - 1), stride), [1])
    frames = b.Gather(b.Transpose(x), b.Add(starts, list(range(window_size))), axis=1)
    window = np.hanning(window_size + 1)[:-1].astype(np.float32)
    z = rfft(b, b.Mul(frames, window), 2, 1 << (window_size - 1).bit_length())
    return b.ReduceSumSquare(z, [-1], keepdims=0) if magnitude_squared else magnitude(b, z)


@flex("Mfcc")
@custom("Mfcc")
def cepstrum(
    b: Context,
    power: Value,
    rate: Value,
    *,
    lower_frequency_limit: float = 20.0,
    upper_frequency_limit: float = 4000.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Value:
    """Triangles that are evenly spaced in mels sum the magnitudes, and a DCT follows their logs."""
    (bins,), count = b.fixed_dims(power, 2), filterbank_channel_count
    ends = np.log1p(np.array([lower_frequency_limit, upper_frequency_limit]) / 700)
    width = b.Div(b.cast(b.reshape(rate, []), ir.DataType.DOUBLE), 2 * (bins - 1))
    hertz = b.Mul(np.arange(bins, dtype=np.float64)[:, None], width)
    places = b.Div(b.Sub(b.Log(b.Add(b.Div(hertz, 700), 1)), ends[0]), np.ptp(ends) / (count + 1))
    triangles = b.Relu(b.cast(b.Sub(1, b.Abs(b.Sub(places, np.arange(1.0, count + 1)))), FLOAT))
    is_used = b.Greater(b.Sub(hertz, b.Mul(width, 0.5)), lower_frequency_limit)
    bands = b.MatMul(b.Sqrt(power), b.Where(is_used, triangles, 0))
    angles = np.outer(np.arange(count) + 0.5, np.arange(dct_coefficient_count)) * np.pi / count
    waves = (np.cos(angles) * (2 / count) ** 0.5).astype(np.float32)
    fits = b.Greater(b.Mul(width, bins), upper_frequency_limit)  # Otherwise the kernel gives zeros.
    return b.MatMul(b.Log(b.Max(bands, 1e-12)), b.Where(fits, b.const(waves), 0))
