"""Operators on sliding windows that TFLite lacks."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.ops.pooling import average, largest
from onnxfit.importers.tflite.windows import same_padding


@flex("MaxPool3D", "AvgPool3D")
def pool_3d(
    b: Context,
    x: Value,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str = "NDHWC",
) -> Value:
    if data_format != "NDHWC" or {*ksize[::4], *strides[::4]} != {1}:
        raise b.unsupported("across the first or last axis")
    pool = average if b.operator.name == "FlexAvgPool3D" else largest
    return b.channels_last(pool(b, b.channels_first(x), padding, ksize[1:4], strides[1:4]))


@flex("ExtractImagePatches")
def patches(
    b: Context,
    images: Value,
    *,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
) -> Value:
    """Each patch is its rows, then columns, then channels, along the last axis."""
    (channels,) = b.fixed_dims(images, 3)
    for axis in (2, 1):  # The second pass moves an axis that the first has not touched.
        extent, stride = (ksizes[axis] - 1) * rates[axis] + 1, strides[axis]
        if padding == "SAME":
            amounts = same_padding(b, b.sizes(images, axis, axis + 1), [extent], [stride])
            images = b.Pad(images, b.vector(*amounts), axes=b.vector(axis))
        size = b.Squeeze(b.sizes(images, axis, axis + 1))
        starts = b.Unsqueeze(b.Range(0, b.Sub(size, extent - 1), stride), axes=[1])
        images = b.Gather(images, b.Add(starts, list(range(0, extent, rates[axis]))), axis=axis)
    grouped = b.Transpose(images, perm=[0, 1, 3, 2, 4, 5])
    return b.Reshape(grouped, [0, 0, 0, ksizes[1] * ksizes[2] * channels])
