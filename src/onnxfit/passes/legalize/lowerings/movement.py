"""Operators that copy, fill or drop values."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand, scalar, setting
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.graph.tensors import derived
from onnxfit.passes.legalize.lowerings.registry import Lowered, dtype_of, given, lowers


@lowers("Dropout")
def keep_everything(_b: Builder, node: ir.Node) -> Lowered:
    training = operand(node, 2)
    return node.inputs[0] if training is None or scalar(training) == 0 else None


@lowers("CastLike")
def cast_like(b: Builder, node: ir.Node) -> Lowered:
    x, like = given(node)
    return b.Cast(x, to=dtype_of(like), **{k: a.value for k, a in node.attributes.items()})


@lowers("ConstantOfShape")
def spread_constant(b: Builder, node: ir.Node) -> Lowered:
    fill = attribute(node, "value")
    return b.Expand(np.float32(0) if fill is None else fill.numpy().reshape(()), node.inputs[0])


@lowers("Expand")
def times_ones(b: Builder, node: ir.Node) -> Lowered:
    x, wanted = given(node)[0], constant(node.inputs[1])
    dtype = dtype_of(x)
    if wanted is None or dtype == ir.DataType.STRING:
        return None
    shape = wanted.tolist()
    ones = b.const(derived(lambda: np.ones(shape, dtype.numpy()), dtype, shape))
    return b.And(x, ones) if dtype == ir.DataType.BOOL else b.Mul(x, ones)


@lowers("Tile")
def gather_repeats(b: Builder, node: ir.Node) -> Lowered:
    x, repeats = given(node)[0], constant(node.inputs[1])
    sizes = static_shape(x)
    if repeats is None or sizes is None:
        return None
    for axis, (size, count) in enumerate(zip(sizes, repeats, strict=True)):
        if count != 1:
            x = b.Gather(x, np.tile(np.arange(size), count), axis=axis)
    return x


@lowers("Pad")
def gather_padding(b: Builder, node: ir.Node) -> Lowered:
    x, pads, mode = given(node)[0], setting(b.model, node, "pads"), attribute(node, "mode")
    sizes, axes = static_shape(x), setting(b.model, node, "axes")
    fill = constant(operand(node, 2)) if operand(node, 2) else attribute(node, "value", 0)
    if not sizes or not isinstance(pads, list) or isinstance(axes, ir.Value) or fill is None:
        return None
    if min(pads, default=0) < 0 or dtype_of(x) == ir.DataType.STRING:
        return None
    axes, shape = axes or range(len(sizes)), list(sizes)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not before + after:
            continue
        size = shape[axis]
        if mode in (None, "constant"):  # The filling goes on the end, to be picked from there.
            shape[axis] = 1
            x = b.Concat(x, np.full(shape, fill, dtype_of(x).numpy()), axis=axis)
            picks = np.pad(np.arange(size), (before, after), constant_values=size)
        else:
            picks = np.pad(np.arange(size), (before, after), mode)
        x, shape[axis] = b.Gather(x, picks, axis=axis), len(picks)
    return x


@lowers("Trilu")
def mask_triangle(b: Builder, node: ir.Node) -> Lowered:
    x, offset = given(node)[0], operand(node, 1)
    sizes = dims(x) or [None, None]
    rows, columns = (
        b.const(np.arange(size, dtype=np.int64))
        if (size := sizes[axis]) is not None
        else b.Range(0, b.Gather(b.Shape(x), axis), 1)
        for axis in (-2, -1)
    )
    diagonal = b.Unsqueeze(rows if offset is None else b.Add(rows, offset), axes=[1])
    dropped = b.op("Less" if attribute(node, "upper", 1) else "Greater", columns, diagonal)
    return b.Where(dropped, 0, x)
