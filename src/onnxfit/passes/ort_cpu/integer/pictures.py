"""The int8 kernels read four channels at a time, and copy a patch for each pixel with fewer.

With the channels last, a row of a picture is also a shorter row with four channels. Where the
stride is a whole number of those, the kernel is regrouped alike, and zeros fill its ends.
"""

import math

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.fixed import is_fixed
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.ort_cpu.integer.signed_weights import DENSE_STEP, FEWEST_OUTPUTS, INPUT_STEP
from onnxfit.passes.ort_cpu.operands import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    byte_dequantizer,
    has_qdq_opset,
    is_ordinary_conv,
    scale_axis,
    with_channels_last,
    zero_points,
)
from onnxfit.passes.rewrite import copy_node, first, take_name
from onnxfit.passes.simplify.qdq.groups import is_per_tensor


def read_in_fours(model: ir.Model, conv: ir.Node) -> ir.Value | None:
    image, weights = map(byte_dequantizer, conv.inputs[:2])
    if not image or not weights or not has_qdq_opset(model) or not _suits(conv, image, weights):
        return None
    outputs, channels, rows, columns = static_shape(first(weights)) or ()
    height, width = (size or 0 for size in (dims(first(conv)) or ())[2:])
    down, across = attribute(conv, "strides", [1, 1])
    top, left, bottom, right = attribute(conv, "pads", [0, 0, 0, 0])
    zero = zero_points(image)
    if across * channels % INPUT_STEP or not height or not width or zero is None:
        return None
    lead = -left * channels % INPUT_STEP
    stride, begin, length = (
        math.ceil(size * channels / INPUT_STEP) for size in (across, left, width)
    )
    span = math.ceil((lead + columns * channels) / INPUT_STEP)
    last = (left + width + right - columns) // across
    end = last * stride + span - begin - length
    if end <= -stride:  # The filled row would give one result more.
        return None
    b = Builder(model, before=conv)

    def regroup(x: ir.Value, shape: list[int], count: int, before: int, fill: int) -> ir.Value:
        flat, after = b.Reshape(x, shape), count * INPUT_STEP - before - shape[2]
        if before or after:
            flat = b.Pad(flat, [0, 0, before, 0, 0, after], fill)
        return b.Reshape(flat, [*shape[:2], count, INPUT_STEP])

    kernel = b.Transpose(first(weights), perm=TO_CHANNELS_LAST)
    kernel = regroup(kernel, [outputs, rows, columns * channels], span, lead, 0)
    shape, fill = [0, height, width * channels], int(zero.flat[0])
    result = copy_node(
        model,
        conv,
        conv,
        with_channels_last(b, first(conv), lambda x: regroup(x, shape, length, 0, fill)),
        copy_node(model, weights, conv, b.Transpose(kernel, perm=TO_CHANNELS_FIRST)),
        kernel_shape=None,
        strides=[down, stride],
        pads=[top, begin, bottom, max(end, 0)],
    )
    return take_name(model, result, conv.outputs[0])


def _suits(conv: ir.Node, image: ir.Node, weights: ir.Node) -> bool:
    """Say whether only its few input channels keep a Conv from the int8 kernels."""
    shape, zeros = static_shape(first(weights)) or (), zero_points(weights)
    if len(shape) != 4 or len(dims(first(conv)) or ()) != 4 or not is_ordinary_conv(conv):
        return False
    if (first(image).dtype, first(weights).dtype) != (ir.DataType.UINT8, ir.DataType.INT8):
        return False
    if zeros is None or zeros.any() or scale_axis(weights) not in (None, 0):
        return False
    has_outputs = shape[0] >= FEWEST_OUTPUTS and shape[0] % DENSE_STEP == 0
    return (
        shape[1] < INPUT_STEP and has_outputs and is_per_tensor(image) and is_fixed(first(weights))
    )
