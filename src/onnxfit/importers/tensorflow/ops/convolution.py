"""Convolutions and batch normalisation, in either layout. Weights are [*window, in, out]."""

from collections.abc import Sequence

import numpy as np

from onnxfit.graph.shapes.sizes import elements
from onnxfit.importers.tensorflow.ops.arithmetic import along_channels
from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tensorflow.ops.builtins import as_builtin
from onnxfit.importers.tensorflow.ops.windows import Layout
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.windows import padded, transposed_convolution


def _onnx_weights(b: Context, weights: Value) -> tuple[Value, int | None]:
    """Return [out, in, *window], and the number of groups if the operator is depthwise."""
    *window, depth, count = b.fixed_dims(weights)
    groups = None
    if "Depthwise" in op_name(b):
        weights, groups = b.reshape(weights, [*window, 1, depth * count]), depth
    return b.transpose(weights, [len(window) + 1, len(window), *range(len(window))]), groups


@flex("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(
    b: Context,
    x: Value,
    weights: Value,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
) -> Value:
    layout, count = Layout(b, data_format), b.rank(weights) - 2
    if None in b.dims(weights):  # Computed weights, as in a tracker's cross-correlation.
        return _by_computed_weights(b, layout, x, weights, strides, padding, dilations)
    (weights, groups), x = _onnx_weights(b, weights), layout.to_onnx(x)
    depth, *kernel = b.fixed_dims(weights, 1)
    steps = layout.spatial(strides), layout.spatial(dilations or [1] * (count + 2))
    x, settings = padded(b, x, layout.padding(padding, explicit_paddings), kernel, *steps)
    groups = groups or (b.dims(x)[1] or depth) // depth
    return layout.from_onnx(b.Conv(x, weights, group=groups if groups > 1 else None, **settings))


def _by_computed_weights(
    b: Context,
    layout: Layout,
    x: Value,
    weights: Value,
    strides: Sequence[int],
    padding: str,
    dilations: Sequence[int],
) -> Value:
    count, groups = b.rank(weights) - 2, None
    if "Depthwise" in op_name(b):
        groups = b.dims(weights)[-2] or b.dims(layout.to_onnx(x))[1]
        weights = b.Reshape(weights, [0] * count + [1, -1])
    if padding == "EXPLICIT" or ("Depthwise" in op_name(b) and not groups):
        raise b.unsupported("with weights of a dynamic size")
    y = b.Conv(
        layout.to_onnx(x),
        b.transpose(weights, [count + 1, count, *range(count)]),
        strides=layout.spatial(strides),
        dilations=layout.spatial(dilations) if {*dilations} - {1} else None,
        auto_pad="SAME_UPPER" if padding == "SAME" else None,
        group=groups,
    )
    return layout.from_onnx(y)


@flex("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed(
    b: Context,
    shape: Value,
    weights: Value,
    x: Value,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
) -> Value:
    layout, (weights, groups) = Layout(b, data_format), _onnx_weights(b, weights)
    depth, *kernel = b.fixed_dims(weights, 1)
    x, steps = layout.to_onnx(x), layout.spatial(strides)
    gaps = layout.spatial(dilations) if {*dilations} - {1} else None
    known, axes = elements(shape) or (), list(range(len(kernel)))
    if len(known) != len(kernel):  # Otherwise it lists only the spatial sizes.
        channels = known[layout.channels] if known else None
        groups = groups or (channels // depth if isinstance(channels, int) else 1)
        axes = layout.spatial(range(len(kernel) + 2))
    fixed = [size for axis in axes if known and isinstance(size := known[axis], int)]
    sizes = fixed if len(fixed) == len(axes) else b.Gather(b.int64(shape), axes)
    groups = groups if groups != 1 else None
    if isinstance(margins := layout.padding(padding, explicit_paddings), list):
        before, after = margins[: len(axes)], margins[len(axes) :]
        whole = b.Add(b.vector(sizes), np.add(before, after).tolist())
        y = transposed_convolution(b, x, weights, None, whole, steps, gaps, groups)
        return layout.from_onnx(
            b.Slice(y, before, b.Add(b.vector(sizes), before), list(range(2, 2 + len(axes))))
        )
    return layout.from_onnx(transposed_convolution(b, x, weights, None, sizes, steps, gaps, groups))


@flex("FusedPadConv2D", "FusedResizeAndPadConv2D")
def after_mirroring(
    b: Context,
    x: Value,
    *rest: Value,
    mode: str,
    strides: Sequence[int],
    padding: str,
    resize_align_corners: bool = False,
) -> Value:
    """What ``optimize_for_inference`` leaves."""
    *size, margins, weights = rest
    if size:
        x = as_builtin(b, "RESIZE_BILINEAR", x, *size, align_corners=resize_align_corners)
    x = as_builtin(b, "MIRROR_PAD", x, margins, mode=mode)
    return convolution(b, x, weights, strides=strides, padding=padding)


@flex("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    b: Context,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,
) -> list[Value]:
    """In training mode, which layer and instance norms use too, the batch gives the statistics."""

    def spread(vector: Value) -> Value:
        return along_channels(b, vector, x, data_format)

    running = [mean, variance]
    if is_training:
        channels = Layout(b, data_format).channels % b.rank(x)
        axes = [axis for axis in range(b.rank(x)) if axis != channels]
        mean = b.ReduceMean(x, axes)
        x = b.Sub(x, mean)
        variance = b.ReduceMean(b.Mul(x, x), axes)
        y = b.Add(b.Mul(b.Div(x, b.Sqrt(b.Add(variance, epsilon))), spread(scale)), spread(offset))
        mean, variance = b.Reshape(mean, [-1]), b.Reshape(variance, [-1])
        count = b.cast(b.Div(b.Size(x), b.Size(mean)), b.operator.outputs[1].dtype)
        news = [mean, b.Mul(variance, b.Div(count, b.Max(b.Sub(count, 1), 1)))]
        if (share := exponential_avg_factor) != 1:
            news = [
                b.Add(b.Mul(old, 1 - share), b.Mul(new, share))
                for old, new in zip(running, news, strict=True)
            ]
        running = news
    else:
        factor = b.Div(scale, b.Sqrt(b.Add(variance, epsilon)))
        y = b.Add(b.Mul(x, spread(factor)), spread(b.Sub(offset, b.Mul(mean, factor))))
    return [y, *running, mean, variance, variance][: len(b.operator.outputs)]


@flex("BatchNormWithGlobalNormalization")
def oldest_batch_norm(
    b: Context,
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value,
    scale: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    scale = scale if scale_after_normalization else b.const(1, x.dtype)
    return batch_norm(
        b, x, scale, offset, mean, variance, epsilon=variance_epsilon, is_training=False
    )[0]
