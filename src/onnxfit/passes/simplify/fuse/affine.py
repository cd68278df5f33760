"""Fold a constant scale and shift for each channel into the weights and bias before them.

BatchNormalization(Conv(x, w, b))  ->  Conv(x, w * scale, b * scale + shift)
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand
from onnxfit.graph.kinds import PRODUCTS
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.graph.tensors import Array
from onnxfit.passes.rewrite import (
    Rule,
    first,
    is_private,
    is_sound,
    made_by,
    set_input,
    take_name,
)
from onnxfit.passes.weights import dense, derive, replaceable

_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)  # Scaling 16-bit weights would round them again.


class _Affine(NamedTuple):
    scale: Array | None
    shift: Array | None


def affine_rules(*, make_gemm: bool) -> dict[str, Rule]:
    """Return the rules. A MatMul takes a shift only by becoming a Gemm."""

    def rule(model: ir.Model, node: ir.Node) -> ir.Value | None:
        for position in (0, 1) if node.op_type in ("Add", "Mul") else (0,):
            linear = made_by(value := node.inputs[position], *PRODUCTS)
            if not linear or not value or not is_sound(linear) or linear.graph is not node.graph:
                continue
            if value.dtype not in _TYPES or not is_private(value):
                continue
            affine = _read_affine(node, position, linear)
            if affine is not None and _can_absorb(linear, affine, make_gemm):
                _absorb(model, linear, affine)
                return take_name(model, value, node.outputs[0])
        return None

    return dict.fromkeys(("BatchNormalization", "Add", "Sub", "Mul", "Div"), rule)


def _read_affine(node: ir.Node, position: int, linear: ir.Node) -> _Affine | None:
    shape = dims(linear.outputs[0])
    if shape is None or len(shape) < 2 or rank(node.outputs[0]) != len(shape):
        return None
    axis = len(shape) - 1 if linear.op_type == "MatMul" else 1
    if (channels := shape[axis]) is None:
        return None
    with np.errstate(all="ignore"):
        if node.op_type == "BatchNormalization":
            affine = _read_batch_norm(node, channels) if axis == 1 else None
        elif (
            given := _per_channel(node.inputs[1 - position], len(shape) - axis, channels)
        ) is None:
            return None
        elif node.op_type in ("Mul", "Div"):
            affine = _Affine(given if node.op_type == "Mul" else 1 / given, None)
        else:
            affine = _Affine(None, given if node.op_type == "Add" else -given)
    # An infinite factor on each weight would give NaN where it gave infinity on their sum.
    finite = affine and all(part is None or (np.abs(part) < 1e30).all() for part in affine)
    return affine if finite else None


def _read_batch_norm(node: ir.Node, channels: int) -> _Affine | None:
    training = attribute(node, "training_mode") or len(node.outputs) > 1
    arrays = [array for value in node.inputs[1:] if (array := constant(value)) is not None]
    if training or len(arrays) != 4 or any(array.shape != (channels,) for array in arrays):
        return None
    gain, bias, mean, variance = (array.astype(np.float64) for array in arrays)
    scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return _Affine(scale, bias - mean * scale)


def _per_channel(value: ir.Value | None, from_end: int, channels: int) -> Array | None:
    """Return a constant as one number for each channel, if it varies along no other axis."""
    tensor, shape = dense(value), static_shape(value)
    if tensor is None or shape is None:
        return None
    along = shape[-from_end] if len(shape) >= from_end else 1
    if tensor.size != along or along not in (1, channels):
        return None
    return np.broadcast_to(tensor.numpy().astype(np.float64).ravel(), channels)


def _can_absorb(linear: ir.Node, affine: _Affine, make_gemm: bool) -> bool:
    weights, bias = linear.inputs[1], operand(linear, 2)
    if made_by(linear.inputs[0], "DequantizeLinear") and made_by(weights, "DequantizeLinear"):
        return False  # An integer kernel takes no float bias.
    if bias is not None and replaceable(bias) is None:
        return False
    if affine.scale is not None and replaceable(weights) is None:
        return False
    if linear.op_type != "MatMul":
        return True
    # As Gemm, a product of quantised values would no longer be fused.
    plain = make_gemm and rank(first(linear)) == 2 and dense(weights) is not None
    return rank(weights) == 2 and (affine.shift is None or plain)


def _absorb(model: ir.Model, linear: ir.Node, affine: _Affine) -> None:
    builder, dtype = Builder(model, before=linear), linear.outputs[0].dtype
    if affine.scale is not None:
        scaled = _scaled_weights(linear, affine.scale)
        set_input(linear, 1, builder.const(scaled, name=f"{linear.name}/weights"))
    bias = constant(operand(linear, 2))
    if bias is None and affine.shift is None:
        return
    total = np.zeros(()) if bias is None else bias.astype(np.float64) * attribute(linear, "beta", 1)
    total = total if affine.scale is None else total * affine.scale
    total = total if affine.shift is None else total + affine.shift
    linear.attributes.pop("beta", None)
    if linear.op_type == "MatMul":
        linear.op_type = "Gemm"
    set_input(linear, 2, builder.const(total, dtype, name=f"{linear.name}/bias"))


def _scaled_weights(linear: ir.Node, scale: Array) -> ir.TensorProtocol:
    weights = dense(linear.inputs[1])
    assert weights is not None
    shape = tuple(weights.shape.numpy())
    factors = scale.astype(weights.dtype.numpy())
    if linear.op_type == "ConvTranspose":  # [inputs, outputs of each group, ...]
        groups = attribute(linear, "group", 1)
        factors = np.repeat(factors.reshape(groups, -1), shape[0] // groups, axis=0)
    elif linear.op_type != "Conv" and not attribute(linear, "transB"):
        factors = factors[None]
    factors = factors.reshape(factors.shape + (1,) * (len(shape) - factors.ndim))
    return derive(lambda: weights.numpy() * factors, weights.dtype, shape, [weights])
