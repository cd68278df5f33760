"""A 1x1 convolution and a Resize commute, so the convolution can have the smaller image.

Conv(Resize(x))             ->  Resize(Conv(x))
Conv(Concat(Resize(x), y))  ->  Add(Conv(y), Resize(Conv(x)))

The coefficients of each resized pixel sum to one, so the bias passes through too.
"""

import math

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, operand, setting
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.ort_cpu.channels import channel_count, is_channelwise, resized_axes
from onnxfit.passes.ort_cpu.operands import has_qdq_opset, is_float_conv, is_ordinary_conv
from onnxfit.passes.rewrite import copy_node, first, is_private, is_sound, made_by, take_name
from onnxfit.passes.weights import replaceable


def convolve_first(model: ir.Model, conv: ir.Node) -> ir.Value | None:
    if not has_qdq_opset(model) or not _is_pointwise(conv) or not is_private(first(conv)):
        return None
    concat = made_by(first(conv), "Concat")
    if concat and is_sound(concat) and attribute(concat, "axis") in (1, -3):
        result = _through_concat(model, conv, concat)
    elif resize := _enlarger(model, first(conv), conv):
        result = _resized(model, resize, copy_node(model, conv, conv, first(resize)), conv)
    else:
        return None
    return result and take_name(model, result, conv.outputs[0])


def _is_pointwise(conv: ir.Node) -> bool:
    if not is_float_conv(conv) or not is_ordinary_conv(conv) or any(attribute(conv, "pads", [])):
        return False
    return {*(static_shape(conv.inputs[1]) or ())[2:], *attribute(conv, "strides", [])} == {1}


def _enlarger(model: ir.Model, image: ir.Value, conv: ir.Node) -> ir.Node | None:
    """Return the Resize that makes an image, if it would have no more to do after the Conv."""
    resize, count = made_by(image, "Resize"), channel_count(image)
    if resize is None or not is_sound(resize) or not is_private(image):
        return None
    if not 0 < channel_count(conv.outputs[0]) <= count == channel_count(first(resize)):
        return None
    before, after = (
        math.prod(size or 0 for size in (dims(each) or ())[2:]) for each in (first(resize), image)
    )
    return resize if 0 < before < after and is_channelwise(model, resize, count) else None


def _through_concat(model: ir.Model, conv: ir.Node, concat: ir.Node) -> ir.Value | None:
    parts = [part for part in concat.inputs if part]
    resizes = [_enlarger(model, part, conv) for part in parts]
    if len(parts) != 2 or sum(map(bool, resizes)) != 1 or not all(map(channel_count, parts)):
        return None
    if replaceable(conv.inputs[1]) is None:
        return None
    b, counts = Builder(model, before=conv), [channel_count(part) for part in parts]
    weights = b.node("Split", conv.inputs[1], counts, axis=1, outputs=2).outputs
    side = int(resizes[0] is None)
    resize = resizes[side]
    assert resize is not None
    enlarged = _resized(model, resize, b.Conv(first(resize), weights[side]), conv)
    return b.Add(b.Conv(parts[1 - side], weights[1 - side], operand(conv, 2)), enlarged)


def _resized(model: ir.Model, resize: ir.Node, image: ir.Value, before: ir.Node) -> ir.Value:
    sizes, axes = setting(model, resize, "sizes"), resized_axes(resize)
    if not sizes or 1 not in axes:
        return copy_node(model, resize, before, image)
    sizes[axes.index(1)] = channel_count(image)
    return copy_node(model, resize, before, image, sizes=sizes)
