"""Operators that copy, fill or drop values."""

import math

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand, scalar, setting
from onnxfit.graph.shapes import dims, infer_outputs, rank, static_shape
from onnxfit.graph.tensors import derived
from onnxfit.passes.legalize.lowerings.registry import Lowered, dtype_of, given, lowers
from onnxfit.passes.legalize.retyping import copy_node
from onnxfit.passes.rewrite import set_setting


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
def crop_by_slicing(b: Builder, node: ir.Node) -> Lowered:
    """Negative padding crops."""
    x, pads, axes = given(node)[0], setting(b.model, node, "pads"), setting(b.model, node, "axes")
    if not isinstance(pads, list) or isinstance(axes, ir.Value) or min(pads, default=0) >= 0:
        return None
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    starts = [max(-size, 0) for size in before]
    ends = [size if size < 0 else np.iinfo(np.int32).max for size in after]

    def crop(value: ir.Value) -> ir.Value:
        return b.Slice(value, starts=starts, ends=ends, axes=axes or list(range(len(starts))))

    def pad(value: ir.Value) -> ir.Value:
        if max(pads) <= 0:
            return value
        rest = copy_node(b, node, [value, *node.inputs[1:]])
        set_setting(b.model, rest, "pads", [max(size, 0) for size in pads])
        if axes:  # ONNX infers shapes only from those in int64.
            set_setting(b.model, rest, "axes", axes)
        infer_outputs(b.model, rest)
        return rest.outputs[0]

    # A filling may itself be cropped, and the other modes repeat what cropping leaves.
    return crop(pad(x)) if attribute(node, "mode", "constant") == "constant" else pad(crop(x))


@lowers("Pad")
def pad_four_axes(b: Builder, node: ir.Node) -> Lowered:
    """Some runtimes pad only images."""
    x, pads, count = given(node)[0], setting(b.model, node, "pads"), rank(node.inputs[0]) or 0
    if not 0 < count < 4 or not isinstance(pads, list) or operand(node, 3) is not None:
        return None
    added = list(range(4 - count))
    padded = copy_node(b, node, [b.Unsqueeze(x, axes=added), *node.inputs[1:]])
    none = [0] * len(added)
    set_setting(b.model, padded, "pads", [*none, *pads[:count], *none, *pads[count:]])
    infer_outputs(b.model, padded)
    return b.Squeeze(padded.outputs[0], axes=added)


@lowers("Split")
def slice_each(b: Builder, node: ir.Node) -> Lowered:
    axis, start, parts = attribute(node, "axis", 0), 0, []
    sizes = setting(b.model, node, "split")
    if not isinstance(sizes, list):
        sizes = [each[axis] if (each := dims(output)) else None for output in node.outputs]
    for size in sizes:
        if size is None:
            return None
        parts.append(b.Slice(node.inputs[0], starts=[start], ends=[start + size], axes=[axis]))
        start += size
    return parts


@lowers("Slice")
def gather_backwards(b: Builder, node: ir.Node) -> Lowered:
    """Some runtimes slice only forwards."""
    x, sizes = given(node)[0], dims(node.inputs[0])
    starts, ends, axes, steps = bounds = [
        setting(b.model, node, name) for name in ("starts", "ends", "axes", "steps")
    ]
    if not sizes or any(isinstance(each, ir.Value) for each in bounds) or min(steps or [1]) > 0:
        return None
    for at, axis in enumerate(axes or range(len(starts))):
        if (size := sizes[axis]) is None:
            return None
        start = max(starts[at], -size)  # Backwards from before the front, Python gives nothing.
        picks = np.arange(size)[start : ends[at] : steps[at]]
        x = b.Gather(x, picks, axis=axis)
    return x


@lowers("GatherND")
def gather_flat(b: Builder, node: ir.Node) -> Lowered:
    data, indices = given(node)
    sizes, depth = static_shape(data), (dims(indices) or [None])[-1]
    if not sizes or 0 in sizes or not depth or attribute(node, "batch_dims"):
        return None
    strides = [math.prod(sizes[axis + 1 : depth]) for axis in range(depth)]
    from_front = b.Sub(indices, b.Mul(b.Max(b.Min(indices, 0), -1), list(sizes[:depth])))
    places = b.ReduceSum(b.Mul(from_front, strides), axes=[-1], keepdims=0)
    return b.Gather(b.Reshape(data, [-1, *sizes[depth:]]), places)


@lowers("ScatterND")
def gather_updates(b: Builder, node: ir.Node) -> Lowered:
    """The updates go on the end of the data, to be picked from there."""
    data, _, updates = given(node)
    sizes, indices = static_shape(data), constant(node.inputs[1])
    if sizes is None or indices is None or attribute(node, "reduction", "none") != "none":
        return None
    depth = indices.shape[-1]
    count, width = math.prod(sizes[:depth]), math.prod(sizes[depth:])
    if not count * width * depth:
        return None
    places = np.ravel_multi_index(tuple(indices.reshape(-1, depth).T), sizes[:depth], "wrap")
    picks = np.arange(count)
    picks[places] = count + np.arange(np.size(places))
    rows = b.Concat(b.Reshape(data, [count, width]), b.Reshape(updates, [-1, width]), axis=0)
    return b.Reshape(b.Gather(rows, picks), list(sizes))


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
