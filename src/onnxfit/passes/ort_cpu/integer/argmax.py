"""ArgMax takes one element at a time, which is slow for a label at every pixel.

Whole planes of bytes are compared much faster. Each class gets a rank that falls with its index,
and the best rank among the classes that equal the maximum gives the first of them, as ArgMax does.
Older releases have no arithmetic on bytes but the quantised kind, so that is what does the work.
"""

import math

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes import dims
from onnxfit.passes.ort_cpu.operands import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, has_qdq_opset
from onnxfit.passes.rewrite import first, take_name

_MOST_CLASSES, _SMALLEST_PLANE = 255, 4096
_STEEP = 2.0**15
"""One step of a score outweighs every rank, and float32 still holds the sums exactly."""


def compare_planes(model: ir.Model, node: ir.Node) -> ir.Value | None:
    scores, shape, result = first(node), dims(first(node)), dims(node.outputs[0])
    if scores.dtype != ir.DataType.UINT8 or not shape or attribute(node, "select_last_index"):
        return None
    axis = attribute(node, "axis", 0) % len(shape)
    count, plane = shape[axis] or 0, math.prod(size or 0 for size in shape[axis + 1 :])
    if not 1 < count <= _MOST_CLASSES or plane < _SMALLEST_PLANE or not has_qdq_opset(model):
        return None
    if result is None or result.count(None) > 1 or 0 in result:
        return None
    b, zero, top = Builder(model, before=node), np.uint8(0), np.uint8(255)

    def largest(planes: ir.Value) -> ir.Value:
        """The runtime pools with the channels last, so it drops both Transposes."""
        pooled = b.MaxPool(b.Transpose(planes, perm=TO_CHANNELS_FIRST), kernel_shape=[count, 1])
        return b.Transpose(pooled, perm=TO_CHANNELS_LAST)

    def real(steps: ir.Value, scale: float = 1, zero_point: np.uint8 = zero) -> ir.Value:
        return b.DequantizeLinear(steps, np.float32(scale), zero_point)

    planes, one = b.Reshape(scores, [-1, count, 1, plane]), np.float32(1)
    behind = b.QuantizeLinear(b.Add(real(planes, _STEEP), real(largest(planes), -_STEEP)), one, top)
    ranks = b.const(np.arange(count, 0, -1, dtype=np.uint8).reshape(-1, 1, 1))
    best = largest(b.QuantizeLinear(b.Add(real(behind, 1, top), real(ranks)), one, zero))
    index = b.Sub(count, b.cast(best, ir.DataType.INT64))
    return take_name(model, b.Reshape(index, [size or -1 for size in result]), node.outputs[0])
