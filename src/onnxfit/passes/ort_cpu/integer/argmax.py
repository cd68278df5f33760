"""ArgMax takes one element at a time, which is slow for a label at every pixel.

Whole planes of bytes are compared much faster. Each class gets a rank that falls with its index,
and the best rank among the classes that equal the maximum gives the first of them, as ArgMax does.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes import dims
from onnxfit.passes.ort_cpu.operands import BYTE_ARITHMETIC_OPSET
from onnxfit.passes.rewrite import first, take_name

_MOST_CLASSES, _SMALLEST_PLANE = 255, 4096


def compare_planes(model: ir.Model, node: ir.Node) -> ir.Value | None:
    scores, shape = first(node), dims(first(node))
    if scores.dtype != ir.DataType.UINT8 or not shape or attribute(node, "select_last_index"):
        return None
    axis = attribute(node, "axis", 0) % len(shape)
    count, plane = shape[axis] or 0, math.prod(size or 1 for size in shape[axis + 1 :])
    b = Builder(model, before=node)
    if not 1 < count <= _MOST_CLASSES or plane < _SMALLEST_PLANE or b.opset < BYTE_ARITHMETIC_OPSET:
        return None

    def largest(planes: ir.Value) -> ir.Value:
        return b.Max(*b.node("Split", planes, [1] * count, axis=axis, outputs=count).outputs)

    ranks = np.arange(count, 0, -1, dtype=np.uint8).reshape(-1, *[1] * (len(shape) - axis - 1))
    is_best = b.cast(b.Equal(scores, largest(scores)), ir.DataType.UINT8)
    index = b.Sub(count, largest(b.Mul(is_best, ranks)))
    if not attribute(node, "keepdims", 1):
        index = b.Squeeze(index, axes=[axis])
    return take_name(model, b.cast(index, ir.DataType.INT64), node.outputs[0])
