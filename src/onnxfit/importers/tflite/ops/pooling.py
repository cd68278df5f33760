"""Pooling. Padding never counts towards an average."""

import math

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin
from onnxfit.importers.tflite.windows import Padding, padded


@builtin("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def pool_2d(
    b: Context,
    x: Value,
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
) -> Value:
    x, window = b.channels_first(x), (padding, [filter_height, filter_width], [stride_h, stride_w])
    if b.operator.name == "L2_POOL_2D":
        return b.channels_last(b.Sqrt(average(b, b.Mul(x, x), *window)))
    return b.channels_last(
        (largest if b.operator.name == "MAX_POOL_2D" else average)(b, x, *window)
    )


def largest(b: Context, x: Value, padding: Padding, kernel: list[int], strides: list[int]) -> Value:
    x, attributes = padded(b, x, padding, kernel, strides, fill=-math.inf)
    return b.MaxPool(x, **attributes)


def average(b: Context, x: Value, padding: Padding, kernel: list[int], strides: list[int]) -> Value:
    if padding == "VALID" and b.dims(x)[2:] == kernel:
        return b.GlobalAveragePool(x)
    wider, attributes = padded(b, x, padding, kernel, strides)
    mean = b.AveragePool(wider, **attributes)
    if wider is x:
        return mean
    # A Pad node's zeros were counted, so divide by the share of each window that is real.
    ones = b.Expand(1.0, b.vector([1, 1], b.sizes(x, 2)))
    return b.Div(mean, b.AveragePool(padded(b, ones, padding, kernel, strides)[0], **attributes))
