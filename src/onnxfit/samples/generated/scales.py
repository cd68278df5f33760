"""The scale of an input that a graph's own constants imply, feature by feature.

A model that standardises its input says where the values lie. So does a first layer into which that
was folded: its bias is what cancels the means, and its weights are what undoes the deviations.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant, constant_tensor, operand
from onnxfit.graph.shapes import rank
from onnxfit.graph.tensors import Array

_WIDEST = 1024
"""Of a layer that is solved for its input."""
_FAR = 16.0
"""How many deviations from zero, or how large a deviation, shows that an input is raw."""
_FEWEST_KERNELS = 4
_RARE = 64.0
"""Tabular data has tails this many deviations long."""


class Scale(NamedTuple):
    """Each broadcasts against the input."""

    mean: Array
    deviation: Array

    @property
    def is_far(self) -> bool:
        offsets = np.abs(self.mean) / self.deviation
        return bool(offsets.max() > _FAR or self.deviation.max() > _FAR)


def implied_scale(value: ir.Value) -> Scale | None:
    gain, offset, is_shifted = np.ones(()), np.zeros(()), False
    found = None
    with np.errstate(all="ignore"):
        while len(users := [n for n in value.consumers() if n.op_type != "Shape"]) == 1:
            node = users[0]
            if (step := _affine(node, value)) is None:
                found = (_folded(node) or _centred(node)) if node.inputs[0] is value else None
                break
            try:
                gain, offset = gain * step[0], offset * step[0] + step[1]
            except ValueError:
                return None
            is_shifted |= bool(np.any(step[1]))
            value = node.outputs[0]
        if found is None and not (is_shifted and np.any(gain != 1)):
            return None
        mean, deviation = found or (0, 1)
        scale = Scale(*np.broadcast_arrays((mean - offset) / gain, np.abs(deviation / gain)))
    return scale if np.isfinite(scale).all() else None


def hides_scaling(node: ir.Node, ceiling: float) -> bool:
    """Say whether a first layer takes out an offset or a scale that 16 bits would not survive."""
    if node.op_type == "Conv":
        kernels = _small(operand(node, 1))
        if kernels is None or kernels[0, 0].size == 1:
            return False
        taps = kernels.reshape(*kernels.shape[:2], -1)
        return bool(taps.any() and np.all(np.abs(taps.sum(-1)) <= 1e-5 * np.abs(taps).sum(-1)))
    if (scale := _folded(node)) is None:
        return False
    reach = np.abs(scale.mean) + _RARE * scale.deviation
    return bool(np.max(np.abs(scale.mean) / scale.deviation) > _FAR or reach.max() > ceiling)


def _affine(node: ir.Node, value: ir.Value) -> tuple[Array | float, Array | float] | None:
    """Return the gain and the offset that a node gives a value."""
    kind, is_first = node.op_type, node.inputs[0] is value
    if kind in ("Cast", "Identity"):
        return 1.0, 0.0
    if kind == "Scaler":
        gain = np.array(attribute(node, "scale", 1.0))
        return gain, -gain * np.array(attribute(node, "offset", 0.0))
    if kind == "BatchNormalization" and is_first:
        mean, variance = _small(operand(node, 3)), _small(operand(node, 4))
        if mean is None or variance is None:
            return None
        shape = (-1, *[1] * ((rank(value) or 2) - 2))
        gain = (variance + attribute(node, "epsilon", 1e-5)).reshape(shape) ** -0.5
        return gain, -gain * mean.reshape(shape)
    other = _small(operand(node, int(is_first))) if kind in ("Add", "Sub", "Mul", "Div") else None
    if other is None or (kind == "Div" and not is_first):
        return None
    if kind == "Sub":
        return (1.0, -other) if is_first else (-1.0, other)
    return (1.0, other) if kind == "Add" else (other if kind == "Mul" else 1 / other, 0.0)


def _folded(node: ir.Node) -> Scale | None:
    weights = _small(operand(node, 1)) if node.op_type in ("Gemm", "MatMul") else None
    if weights is None or weights.ndim != 2 or attribute(node, "transA") or not weights.size:
        return None
    weights = weights.T if attribute(node, "transB") else weights
    bias, users = _small(operand(node, 2)), node.outputs[0].consumers()
    if bias is None and len(users) == 1 and users[0].op_type == "Add":
        bias = _small(users[0].inputs[int(users[0].inputs[0] is node.outputs[0])])
    features, width = weights.shape
    lengths = np.linalg.norm(weights, axis=1)
    # An ordinary layer turns features of deviation 1 into results of deviation 1.
    deviation = np.sqrt(width / features) / np.where(
        lengths > 1e-8 * lengths.max(), lengths, np.inf
    )
    has_offsets = bias is not None and bias.size == width and np.median(np.abs(bias)) > _FAR / 4
    # One number for every channel is an offset that is put in, and no mean that is taken out.
    has_offsets = has_offsets and bias is not None and (width == 1 or np.ptp(bias) > 0)
    if features > _WIDEST or not (has_offsets or deviation.max() > _FAR * 4):
        return None
    deviation, mean = np.where(deviation > 0, deviation, 1), np.zeros(features)
    if bias is not None and has_offsets:
        balanced = weights * deviation[:, None]
        solved = deviation * np.linalg.lstsq(balanced.T, -bias.ravel(), rcond=1e-3)[0]
        mean = solved if _cancels(solved @ weights, bias.ravel()) else mean
    scale = Scale(mean, deviation)
    return scale if scale.is_far else None


def _centred(node: ir.Node) -> Scale | None:
    """A Conv whose biases follow the sums of its kernels takes out one mean, as that of pixels."""
    if node.op_type != "Conv":
        return None
    kernels, bias = _small(operand(node, 1)), _small(operand(node, 2))
    if kernels is None or bias is None or len(bias) < _FEWEST_KERNELS:
        return None
    sums = kernels.reshape(len(kernels), -1).sum(1)
    mean = -(sums @ bias) / (sums @ sums)
    return Scale(mean, mean / 2) if _cancels(mean * sums, bias) and mean > 2 * _FAR else None


def _cancels(offsets: Array, bias: Array) -> bool:
    return bool(np.linalg.norm(bias + offsets) < np.linalg.norm(bias) / 2)


def _small(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    array = constant(value) if tensor is not None and tensor.size <= _WIDEST**2 else None
    return None if array is None or array.dtype.kind not in "fiu" else array.astype(np.float64)
