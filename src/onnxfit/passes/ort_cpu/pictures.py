"""A picture with its channels last needs no Transpose before its first convolution.

Each row is read as one channel that is as many times as wide as the picture has channels. The
kernel's width, stride and padding grow alike, so the same products are summed, in one pass.
"""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.ort_cpu.operands import (
    PICTURE_CHANNELS,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    is_float_conv,
    is_ordinary_conv,
)
from onnxfit.passes.rewrite import copy_node, first, is_private, made_by, take_name
from onnxfit.passes.simplify.layout.transposes import permutation


def read_interleaved(model: ir.Model, conv: ir.Node) -> ir.Value | None:
    transpose = made_by(first(conv), "Transpose")
    if not transpose or list(permutation(transpose) or ()) != TO_CHANNELS_FIRST:
        return None
    if not is_private(first(conv)) or not is_float_conv(conv) or not is_ordinary_conv(conv):
        return None
    outputs, channels, height, width = static_shape(conv.inputs[1]) or ()
    if channels > PICTURE_CHANNELS or height * width == 1:
        return None
    b = Builder(model, before=conv)
    row = (dims(first(conv)) or [None])[-1]
    # On an empty batch, Reshape cannot work a size out.
    lengths = b.const([0, 0, row * channels]) if row else _row_shape(b, first(transpose), channels)
    rows = b.Reshape(first(transpose), lengths)
    kernels = b.Transpose(conv.inputs[1], perm=TO_CHANNELS_LAST)
    down, across = attribute(conv, "strides", [1, 1])
    top, left, bottom, right = attribute(conv, "pads", [0, 0, 0, 0])
    result = copy_node(
        model,
        conv,
        conv,
        b.Unsqueeze(rows, axes=[1]),
        b.Reshape(kernels, [outputs, 1, height, width * channels]),
        kernel_shape=None,
        strides=[down, across * channels],
        pads=[top, left * channels, bottom, right * channels],
    )
    return take_name(model, result, conv.outputs[0])


def _row_shape(b: Builder, picture: ir.Value, channels: int) -> ir.Value:
    return b.Mul(b.Gather(b.Shape(picture), [0, 1, 2]), [1, 1, channels])
