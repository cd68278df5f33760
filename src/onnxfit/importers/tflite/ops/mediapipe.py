"""MediaPipe's custom operators."""

import math
import struct
from typing import NamedTuple

import numpy as np

from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.registry import custom
from onnxfit.importers.tflite.windows import padded, transposed_convolution

# Some options are structs of LiteRT's C interface, with its numbering.
_PADDINGS = {1: "SAME", 2: "VALID"}
_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")


class _Pooling(NamedTuple):
    padding: str
    strides: tuple[int, int]
    window: tuple[int, int]
    activation: str


def _pooling(options: bytes) -> _Pooling:
    padding, stride_x, stride_y, width, height, activation = struct.unpack_from("<6i", options)
    return _Pooling(
        _PADDINGS[padding], (stride_y, stride_x), (height, width), _ACTIVATIONS[activation]
    )


def _image_size(b: Context, image: Value) -> tuple[int, int]:
    height, width, _ = b.fixed_dims(image, 1)
    return height, width


@custom("Convolution2DTransposeBias")
def transpose_convolution(
    b: Context, x: Value, weights: Value, bias: Value, *, custom_options: bytes
) -> Value:
    """MediaPipe's own kernel and XNNPACK size odd images differently, so the file decides."""
    padding, stride_x, stride_y = struct.unpack_from("<3i", custom_options)
    strides, is_as_stored = [stride_y, stride_x], b.dims(x)[1:] == list(b.input(0).shape[1:])
    x, weights = b.channels_first(x), b.transpose(weights, [3, 0, 1, 2])
    sizes: list[int] | Value = list(b.output.shape[1:3])
    if not (is_as_stored and sizes):
        overhang = np.subtract(b.fixed_dims(weights, 2), strides) * (_PADDINGS[padding] == "VALID")
        sizes = b.Add(b.Mul(b.sizes(x, 2), strides), overhang.tolist())
    return b.channels_last(transposed_convolution(b, x, weights, bias, sizes, strides))


@custom("MaxPoolingWithArgmax2D")
def max_pooling_with_argmax(b: Context, x: Value, *, custom_options: bytes) -> list[Value]:
    """An index counts within its window, row by row, and is a float 0.1 above the integer."""
    padding, strides, window, activation = _pooling(custom_options)
    size = height, width = _image_size(b, x)
    x, attributes = padded(b, b.channels_first(x), padding, window, strides)
    pooled, flat = b.node("MaxPool", x, outputs=2, **attributes).outputs
    pads = attributes.get("pads") or [0] * 4
    tops, lefts = (
        np.arange(-pads[axis], size[axis] + pads[axis + 2] - window[axis] + 1, strides[axis])
        for axis in (0, 1)
    )
    row, column = b.Mod(b.Div(flat, width), height), b.Mod(flat, width)
    origins = (tops[:, None] * window[1] + lefts).astype(np.int64)
    index = b.Sub(b.Add(b.Mul(row, window[1]), column), origins)
    results = b.activation(pooled, activation), b.Add(b.cast(index, FLOAT), 0.1)
    return [b.channels_last(result) for result in results]


@custom("MaxUnpooling2D")
def max_unpooling(b: Context, x: Value, indices: Value, *, custom_options: bytes) -> Value:
    _, strides, (rows, columns), _ = _pooling(custom_options)
    if indices.dtype != FLOAT or strides != (rows, columns):
        raise b.unsupported("with integer indices, or with strides that differ from its window")
    height, width = _image_size(b, x)
    places = np.arange(rows * columns, dtype=np.float32).reshape(rows, 1, columns, 1)
    is_chosen = b.Equal(b.Unsqueeze(b.Floor(indices), axes=[2, 4]), places)
    spread = b.Where(is_chosen, b.Unsqueeze(x, axes=[2, 4]), 0)
    return b.Reshape(spread, b.vector(0, height * rows, width * columns, b.sizes(x, 3)))


@custom("Landmarks2TransformMatrix", "Landmarks2TransformMatrixV2")
def landmarks_to_transform_matrix(
    b: Context,
    landmarks: Value,
    *,
    left_rotation_idx: int,
    right_rotation_idx: int,
    subset_idxs: list[int] | None = None,
    target_rotation_radians: float = 0.0,
    output_height: int = 0,
    output_width: int = 0,
    scale_x: float = 0.0,
    scale_y: float = 0.0,
) -> Value:
    """The 4x4 map from a crop's pixels to the turned box around some of the landmarks."""
    if subset_idxs is None:
        raise b.unsupported("in its first version")
    points = b.Slice(b.Reshape(landmarks, [-1, 3]), starts=[0], ends=[2], axes=[1])
    left, right = (b.Gather(points, b.vector(i)) for i in (left_rotation_idx, right_rotation_idx))
    # The nudge gives two equal points the angle 0, as atan2 does.
    line = b.Add(b.Sub(right, left), [1e-18, 0])
    cos, sin = math.cos(target_rotation_radians), math.sin(target_rotation_radians)
    turn = [[cos, -sin, sin, cos], [sin, cos, -cos, sin]]
    direction = b.Div(line, b.ReduceL2(line))
    axes = b.Reshape(b.MatMul(direction, np.array(turn, np.float32)), [2, 2])  # One in each row.

    along = b.Gemm(b.Gather(points, np.array(subset_idxs, np.int64)), axes, transB=1)
    low, high = b.ReduceMin(along, axes=[0]), b.ReduceMax(along, axes=[0])
    size = b.Mul(b.Sub(high, low), [scale_x, scale_y])
    corner = b.MatMul(b.Mul(b.Sub(b.Add(low, high), size), 0.5), axes)
    steps = b.Mul(axes, b.Reshape(b.Div(size, [output_width, output_height]), [2, 1]))
    entries = b.Reshape(b.Concat(steps, corner, np.array([[0, 1]], np.float32), axis=0), [8])
    layout = [[0, 2, 6, 4], [1, 3, 6, 5], [6, 6, 7, 6], [6, 6, 6, 7]]
    return b.Gather(entries, np.array([layout], np.int64))


@custom("TransformLandmarks")
def transform_landmarks(b: Context, landmarks: Value, matrix: Value) -> Value:
    """Maps x and y, and leaves any z as it is."""
    if b.rank(landmarks) != 3:
        raise b.unsupported("in its first version")
    if b.dims(landmarks)[-1] == 2:
        return _mapped(b, landmarks, matrix)
    points, depth = b.node("Split", landmarks, split=[2, 1], axis=-1, outputs=2).outputs
    return b.Concat(_mapped(b, points, matrix), depth, axis=-1)


@custom("TransformTensorBilinear")
def transform_tensor_bilinear(
    b: Context, x: Value, matrix: Value, *, output_height: int = 0, output_width: int = 0
) -> Value:
    """Samples at the mapped centres of pixels. Past the outermost centres it gives 0."""
    if not output_height:
        raise b.unsupported("in its first version")
    last = np.array(_image_size(b, x)[::-1], np.float32) - 1
    centres = np.stack(np.meshgrid(np.arange(output_width), np.arange(output_height)), -1) + 0.5
    places = b.Sub(_mapped(b, b.const(centres[None], FLOAT), matrix), 0.5)
    margin = b.ReduceMin(b.Min(places, b.Sub(last, places)), axes=[3], keepdims=0)
    is_inside = b.Unsqueeze(b.GreaterOrEqual(margin, 0), axes=[1])
    grid = b.Sub(b.Mul(places, 2 / np.maximum(last, 1)), 1)
    sampled = b.GridSample(b.channels_first(x), grid, align_corners=1)
    return b.channels_last(b.Mul(sampled, b.cast(is_inside, FLOAT)))


def _mapped(b: Context, points: Value, matrix: Value) -> Value:
    """Apply the part of a 4x4 matrix that moves x and y in their plane."""
    entries = b.Reshape(matrix, [16])
    linear = b.Gather(entries, np.array([[0, 4], [1, 5]], np.int64))
    return b.Add(b.MatMul(points, linear), b.Gather(entries, np.array([3, 7], np.int64)))
