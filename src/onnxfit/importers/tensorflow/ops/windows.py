"""Pools, patches and morphology."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.ops.pooling import average, largest
from onnxfit.importers.tflite.windows import Padding, padded, same_padding


@dataclass(frozen=True)
class Layout:
    """An operator's ``data_format``. Its other attributes have an entry for every axis."""

    b: Context
    name: str

    @property
    def channels(self) -> int:
        return 1 if self.name.startswith(("NC", "CHANNELS_FIRST")) else -1

    def to_onnx(self, x: Value) -> Value:
        return x if self.channels == 1 else self.b.channels_first(x)

    def from_onnx(self, y: Value) -> Value:
        return y if self.channels == 1 else self.b.channels_last(y)

    def spatial(self, entries: Sequence[int]) -> list[int]:
        return list(entries[2:] if self.channels == 1 else entries[1:-1])

    def padding(self, kind: str, pairs: Sequence[int]) -> Padding:
        return self.spatial(pairs[::2]) + self.spatial(pairs[1::2]) if kind == "EXPLICIT" else kind


@flex("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(
    b: Context,
    x: Value,
    *window: Value,
    padding: str,
    ksize: Sequence[int] = (),
    strides: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value:
    layout, reduce = Layout(b, data_format), average if op_name(b).startswith("Avg") else largest
    ksize, strides = [b.static(each, "a window") for each in window] or (ksize, strides)
    x = b.cast(x, FLOAT) if x.dtype and x.dtype.is_integer() else x
    if {ksize[0], strides[0]} != {1}:
        raise b.unsupported("across the batch")
    if {ksize[layout.channels], strides[layout.channels]} != {1}:  # Then they are one more axis.
        y = reduce(b, b.Unsqueeze(x, [1]), padding, list(ksize[1:]), list(strides[1:]))
        return b.Squeeze(y, [1])
    margins = layout.padding(padding, explicit_paddings)
    return layout.from_onnx(
        reduce(b, layout.to_onnx(x), margins, *map(layout.spatial, (ksize, strides)))
    )


@flex("MaxPoolWithArgmax")
def pool_with_places(
    b: Context,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool = False,
) -> list[Value]:
    """A place counts elements with the channels last, and ONNX's with the channels first."""
    wide, settings = padded(
        b, b.channels_first(x), padding, ksize[1:3], strides[1:3], fill=-math.inf
    )
    y, flat = map(b.channels_last, b.node("MaxPool", wide, outputs=2, **settings).outputs)
    height, width, channels = (b.size(x, axis) for axis in (1, 2, 3))
    rows, columns = (
        b.Mod(b.Div(flat, b.size(wide, 3)), b.size(wide, 2)),
        b.Mod(flat, b.size(wide, 3)),
    )
    top, left = (b.Div(b.Sub(b.size(wide, axis + 1), b.size(x, axis)), 2) for axis in (1, 2))
    rows = b.Sub(rows, top)
    if include_batch_in_index:
        rows = b.Add(rows, b.Mul(b.Unsqueeze(b.positions(x), [1, 2, 3]), height))
    pixels = b.Add(b.Mul(rows, width), b.Sub(columns, left))
    return [y, b.Add(b.Mul(pixels, channels), b.positions(x, 3))]


@flex("MaxPoolGrad")
def unpool(
    b: Context,
    x: Value,
    _y: Value,
    gradient: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
) -> Value:
    """Each value goes to where its window had its largest."""
    if data_format != "NHWC" or padding == "EXPLICIT":
        raise b.unsupported("with channels first, or with padding of its own")
    _, places = pool_with_places(
        b, x, ksize=ksize, strides=strides, padding=padding, include_batch_in_index=True
    )
    zeros = b.Expand(b.const(0, x.dtype), b.vector(b.Size(x)))
    flat = b.ScatterElements(
        zeros, b.Reshape(places, [-1]), b.Reshape(gradient, [-1]), reduction="add"
    )
    return b.Reshape(flat, b.sizes(x))


def _windows(
    b: Context, x: Value, window: Sequence[Sequence[int]], padding: str, fill: float
) -> Value:
    """Return [batch, *places, *window, channels]. ``window`` has sizes, strides and dilations."""
    for axis in reversed(axes := range(1, b.rank(x) - 1)):  # Each pass leaves the earlier axes.
        size, stride, rate = (entries[axis] for entries in window)
        extent = (size - 1) * rate + 1
        if padding == "SAME":
            amounts = same_padding(b, b.sizes(x, axis, axis + 1), [extent], [stride])
            x = b.Pad(x, b.vector(*amounts), fill or None, axes=b.vector(axis))
        starts = b.Unsqueeze(b.Range(0, b.Sub(b.size(x, axis), extent - 1), stride), axes=[1])
        x = b.Gather(x, b.Add(starts, list(range(0, extent, rate))), axis=axis)
    return b.Transpose(
        x, perm=[0, *(2 * a - 1 for a in axes), *(2 * a for a in axes), 2 * len(axes) + 1]
    )


@flex("ExtractImagePatches", "ExtractVolumePatches")
def patches(
    b: Context,
    x: Value,
    *,
    ksizes: Sequence[int],
    strides: Sequence[int],
    padding: str,
    rates: Sequence[int] = (1,) * 5,
) -> Value:
    """Each patch is its rows, then columns, then channels, along the last axis."""
    grouped, channels = _windows(b, x, (ksizes, strides, rates), padding, 0), b.dims(x)[-1]
    return b.Reshape(
        grouped, [0] * (b.rank(x) - 1) + [math.prod(ksizes) * channels if channels else -1]
    )


@flex("Dilation2D")
def dilate(
    b: Context,
    x: Value,
    heights: Value,
    *,
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
) -> Value:
    """The largest of each window, after adding a structuring element. Erosion is its negative."""
    rows, columns = b.fixed_dims(b.column(heights, 0))
    lowest = -np.inf if b.output.dtype.is_floating_point() else -(2**30)
    x, heights = (
        each if b.output.dtype.is_floating_point() else b.int64(each) for each in (x, heights)
    )
    if (
        (known := b.array(heights)) is not None
        and x.dtype == FLOAT
        and (known == known[:1, :1]).all()
    ):
        x, settings = padded(
            b, b.channels_first(x), padding, [rows, columns], strides[1:3], rates[1:3], lowest
        )
        if max(settings.get("pads") or [0]) < min(rows, columns):  # ONNX Runtime asks for this.
            return b.Add(b.channels_last(b.MaxPool(x, **settings)), known[0, 0])
        x = b.channels_last(x)
    windows = _windows(b, x, ([1, rows, columns], strides, rates), padding, lowest)
    return b.ReduceMax(b.Add(windows, heights), [3, 4], keepdims=0)
