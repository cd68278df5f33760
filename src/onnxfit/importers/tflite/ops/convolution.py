"""Convolutions and matrix products.

Quantised ones come out as DequantizeLinear on every operand, the operator, and QuantizeLinear,
with nothing between: the group that runtimes fuse into one integer kernel.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import constant, constant_tensor
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array, derived
from onnxfit.importers.tflite.context import INT32, INT64, Context, Value
from onnxfit.importers.tflite.registry import builtin
from onnxfit.importers.tflite.schema.model import Quantization
from onnxfit.importers.tflite.windows import padded, transposed_convolution

_WEIGHT_AXES = {
    "CONV_2D": [0, 3, 1, 2],
    "DEPTHWISE_CONV_2D": [3, 0, 1, 2],
    "CONV_3D": [4, 3, 0, 1, 2],
}
"""Where each operator's weights have ONNX's axes: out, in, and the window's."""


@builtin(*_WEIGHT_AXES)
def convolution(
    b: Context, x: Value, weights: Value, bias: Value | None = None, *, padding: str
) -> Value:
    weights = b.transpose(_real_weights(b, weights), _WEIGHT_AXES[b.operator.name])
    depth, *kernel = b.fixed_dims(weights, 1)
    groups = (b.dims(x)[-1] or b.input(0).shape[-1]) // depth
    steps = _steps(b, "dhw"[-len(kernel) :])
    x, attributes = padded(b, b.channels_first(x), padding, kernel, *steps)
    attributes["group"] = groups if groups > 1 else None
    y = _biased(b, _real_bias(b, bias, 0), lambda fused: b.Conv(x, weights, fused, **attributes))
    return b.channels_last(y)


@builtin("TRANSPOSE_CONV")
def transpose_conv(
    b: Context,
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    stride_h: int,
    stride_w: int,
) -> Value:
    """Weights are [out, height, width, in]."""
    return _convolve_transposed(
        b, shape, b.transpose(weights, [3, 0, 1, 2]), x, bias, [stride_h, stride_w]
    )


@builtin("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    b: Context, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    """Weights are [depth, height, width, out, in]."""
    weights = b.transpose(weights, [4, 3, 0, 1, 2])
    return _convolve_transposed(b, shape, weights, x, bias, *_steps(b, "dhw"))


@builtin("FULLY_CONNECTED")
def fully_connected(
    b: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: str = "DEFAULT",
) -> Value:
    """Weights are [out, in]. The input is cut into rows of that length, whatever its shape."""
    if weights_format != "DEFAULT":
        raise b.unsupported("with shuffled weights")
    weights, bias = _real_weights(b, weights), _real_bias(b, bias, 0)
    rows, depth = x, b.dims(weights)[1]
    if depth is None:
        rows = b.Reshape(x, b.vector(-1, b.sizes(weights, 1)))
    elif (dims(x) or [])[1:] != [depth]:
        rows = b.reshape(x, [-1, depth])
    is_batched = keep_num_dims and b.rank(x) != 2
    if not b.input(0).is_quantized and (is_batched or b.input(1).is_quantized):
        # ONNX Runtime fuses quantised weights under a float input only into a MatMul.
        y = b.MatMul(x if is_batched else rows, b.transpose(weights, [1, 0]))
        return y if bias is None else b.Add(y, bias)
    y = _biased(b, bias, lambda fused: b.Gemm(rows, weights, fused, transB=1))
    return b.Reshape(y, b.vector(b.sizes(x, 0, -1), b.sizes(weights, 0, 1))) if is_batched else y


@builtin("BATCH_MATMUL", stored=True)
def batch_matmul(
    b: Context, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False
) -> Value:
    def adjoint(value: Value) -> Value:
        *batch, rows, columns = range(b.rank(value))
        return b.transpose(value, [*batch, columns, rows])

    is_raw = b.output.dtype == INT32  # The sums of the stored integers, with no zero points.
    if not is_raw:
        x, y = b.real(x, b.input(0)), b.real(y, b.input(1))
    *stack, rows, columns = b.dims(y)
    if constant_tensor(y) is not None and set(stack) == {1} and b.rank(y) <= b.rank(x):
        y = b.reshape(y, [rows or 0, columns or 0])  # Runtimes pack only a plain matrix in advance.
    x, y = adjoint(x) if adj_x else x, adjoint(y) if adj_y else y
    return b.MatMulInteger(x, y) if is_raw else b.MatMul(x, y)


def _steps(b: Context, axes: str) -> tuple[list[int], list[int]]:
    """Return the strides and the dilations, which have an option for each axis."""
    given = b.operator.options
    return [given[f"stride_{a}"] for a in axes], [given[f"dilation_{a}_factor"] for a in axes]


def _convolve_transposed(
    b: Context,
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None,
    strides: Sequence[int],
    dilations: Sequence[int] | None = None,
) -> Value:
    # With a dynamic batch the shape is computed, and the file still knows its spatial part.
    known = b.output.dims if (array := constant(shape)) is None else array.tolist()
    spatial = [size for size in (known or ())[1:-1] if size is not None]
    sizes = spatial if len(spatial) == len(strides) else b.Slice(shape, [1], [-1])
    x = b.channels_first(x)
    y = _biased(
        b,
        _real_bias(b, bias, 2),
        lambda fused: transposed_convolution(b, x, weights, fused, sizes, strides, dilations),
    )
    return b.channels_last(y)


def _real_weights(b: Context, weights: Value) -> Value:
    """The first dynamic-range models labelled their signed weights UINT8."""
    tensor = b.input(1)
    data, quantization = tensor.data, tensor.quantization
    if b.input(0).is_quantized or tensor.type != "UINT8" or data is None or quantization is None:
        return weights
    signed = derived(lambda: data.numpy().view(np.int8), ir.DataType.INT8, tensor.shape)
    return b.dequantize(b.const(signed), _symmetric(quantization.scale))


def _symmetric(scale: Array) -> Quantization:
    return Quantization(scale, np.zeros(scale.shape, np.int32))


def _real_bias(b: Context, bias: Value | None, source: int) -> Value | None:
    """LiteRT adds an integer bias to the accumulator, whatever scale the file gives it."""
    if bias is None:
        return None
    if b.rank(bias) != 1:
        bias = b.reshape(bias, [-1])
    activations, weights = b.input(source).quantization, b.input(1).quantization
    if activations is None or weights is None or bias.dtype not in (INT32, INT64):
        return bias
    return b.dequantize(bias, _symmetric(np.asarray(activations.scale * weights.scale)))


def _biased(b: Context, bias: Value | None, product: Callable[[Value | None], Value]) -> Value:
    """Keep a 64-bit bias out of the product, where ONNX Runtime would squeeze it into 32 bits."""
    if bias is None or not any(tensor and tensor.type == "INT64" for tensor in b.operator.inputs):
        return product(bias)
    y = product(None)
    return b.Add(y, b.reshape(bias, [-1] + [1] * (b.rank(y) - 2)))
