"""Store a quantised convolution's weights as int8 where they fit.

With int8 weights whose zero point is 0 the runtime has kernels that requantise as they go.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.scopes import all_nodes, owner
from onnxfit.graph.tensors import Array
from onnxfit.passes.ort_cpu.operands import byte_dequantizer, fits_int8, scale_axis, zero_points
from onnxfit.passes.rewrite import copy_node, first, is_sound, kind, set_input
from onnxfit.passes.weights import dense, derive

DEPTHWISE_STEP, DENSE_STEP, INPUT_STEP, FEWEST_OUTPUTS = 16, 8, 4, 16
"""The int8 kernels take channels in these steps, and no fewer outputs than this."""


@dataclass(frozen=True)
class IntegerConv:
    """A Conv of uint8 activations and constant 8-bit weights."""

    node: ir.Node
    dequantize: ir.Node
    stored: ir.TensorProtocol
    zeros: Array

    @property
    def is_signed(self) -> bool:
        return self.stored.dtype == ir.DataType.INT8

    @property
    def is_plain(self) -> bool:
        """Say whether the weights have one zero point, and at most a scale for each output."""
        return scale_axis(self.dequantize) in (None, 0) and not np.ptp(self.zeros)

    def centred(self) -> Array:
        """Return plain weights less their zero point, as int16."""
        return np.asarray(self.stored.numpy().astype(np.int16) - self.zeros.flat[0])

    def by_input_channel(self) -> Array:
        weights = self.centred().swapaxes(0, 1)
        return weights.reshape(len(weights), -1)

    def as_int8(self) -> ir.TensorProtocol:
        shape = self.stored.shape.numpy()
        return derive(
            lambda: self.centred().astype(np.int8), ir.DataType.INT8, shape, [self.stored]
        )

    def store(self, model: ir.Model, weights: ir.Value, zeros: Array) -> None:
        """Give the Conv other integers, with the same scales."""
        zero = Builder(model, before=self.node).const(zeros, weights.dtype)
        scale = self.dequantize.inputs[1]
        set_input(self.node, 1, copy_node(model, self.dequantize, self.node, weights, scale, zero))


def integer_conv(node: ir.Node) -> IntegerConv | None:
    if kind(node) != "Conv" or not is_sound(node):
        return None
    data, weights = map(byte_dequantizer, node.inputs[:2])
    if data is None or weights is None or first(data).dtype != ir.DataType.UINT8:
        return None
    stored, zeros = dense(first(weights)), zero_points(weights)
    if stored is None or zeros is None or not stored.size:
        return None
    return IntegerConv(node, weights, stored, zeros)


def with_halves(weights: Array, halved: Array) -> Array:
    """Halve some indices of the first axis, and append their other halves."""
    result = np.concatenate([weights, weights[halved] // 2])
    result[halved] -= result[len(weights) :]
    return result


def make_weights_signed(model: ir.Model) -> bool:
    made: dict[tuple[ir.Value, int], ir.Value] = {}  # Shared weights stay shared.
    for conv in filter(None, map(integer_conv, all_nodes(model.graph))):
        zero = int(conv.zeros.flat[0])
        if (conv.is_signed and not zero) or not conv.is_plain or not fits_int8(conv.centred()):
            continue
        source = first(conv.dequantize)
        if (key := (source, zero)) not in made:
            builder = Builder(model, owner(source))
            made[key] = builder.const(conv.as_int8(), name=f"{source.name}/int8")
        conv.store(model, made[key], np.zeros_like(conv.zeros))
    return bool(made)
