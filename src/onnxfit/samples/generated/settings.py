"""Values for inputs that steer an operator, such as a shape, a scale or a trip count."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.samples.generated.uses import Use

Rule = Callable[[ir.Node, int], Sequence[float]]
"""From a node and the number of elements wanted to values, of which the last ones are taken."""

_SOME_SIZE = 16


def setting_for(use: Use, count: int) -> tuple[float, ...] | None:
    """Return ``count`` values that make sense for an operand, or None if it is plain data."""
    keys = (f"{use.op_type}.{use.slot}", use.slot)
    rule = next((_RULES[key] for key in keys if key in _RULES), None)
    if rule is None or use.trail.threshold is not None:
        return None
    values = [rule] if isinstance(rule, int | float) else list(rule(use.node, count)) or [1]
    values = ([values[0]] * count + values)[len(values) :]
    return tuple((value - use.trail.offset) / use.trail.gain for value in values)


def _result_shape(node: ir.Node, _count: int) -> Sequence[float]:
    sizes, given = dims(node.outputs[0]) or [None], dims(node.inputs[0]) or []
    if len(given) == len(sizes):
        sizes = [size or before for size, before in zip(sizes, given, strict=True)]
    return [sizes[axis] or _SOME_SIZE for axis in _listed_axes(node, len(sizes))]


def _listed_axes(node: ir.Node, rank: int) -> Sequence[int]:
    return [axis for axis in attribute(node, "axes", range(rank)) if -rank <= axis < rank]


def _new_shape(node: ir.Node, count: int) -> Sequence[float]:
    return static_shape(node.outputs[0]) or [*[1] * (count - 1), -1]


def _resize_scales(node: ir.Node, _count: int) -> Sequence[float]:
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    if not (before and after and len(before) == len(after) and all(before)):
        return [1, 1, 2, 2]
    # A quarter of a pixel more, so that no scale rounds down to the size below.
    scales = [(b + 0.25 * (b % a > 0)) / a for a, b in zip(before, after, strict=True)]
    return [scales[axis] for axis in _listed_axes(node, len(scales))]


def _changed_axes(node: ir.Node, count: int) -> Sequence[float]:
    """Return the axes in which the declared result differs from the operand, else the first."""
    before, after = dims(node.inputs[0]) or [], dims(node.outputs[0]) or []
    if len(before) == len(after):
        axes = [axis for axis, size in enumerate(before) if size != after[axis]]
    else:
        shorter, longer = sorted((before, after), key=len)
        axes = []
        for axis, size in enumerate(longer):
            if shorter[axis - len(axes) :][:1] != [size]:
                axes.append(axis)
    return axes if len(axes) == count else range(count)


def _split_sizes(node: ir.Node, count: int) -> Sequence[float]:
    whole = size_along(node, node.inputs[0], 0) or count
    sizes = [size_along(node, result, 0) for result in node.outputs]
    if len(sizes) == count and sum(size or 0 for size in sizes) == whole:
        return [size or 0 for size in sizes]
    return [whole // count + (part < whole % count) for part in range(count)]


def _top_count(node: ir.Node, _count: int) -> Sequence[float]:
    declared = size_along(node, node.outputs[0], -1)
    return [declared or min(size_along(node, node.inputs[0], -1) or 1, 3)]


def _frame_length(node: ir.Node, _count: int) -> Sequence[float]:
    return static_shape(operand(node, 2)) or [_SOME_SIZE]


def size_along(node: ir.Node, value: ir.Value | None, default_axis: int) -> int | None:
    """Return a value's size along a node's ``axis``, if that is static."""
    sizes, axis = dims(value) or [], attribute(node, "axis", default_axis)
    return sizes[axis] if -len(sizes) <= axis < len(sizes) else None


# By operand name, with the operator where the name alone is not enough.
_RULES: dict[str, Rule | float] = {
    "AffineGrid.size": lambda node, _: [*(static_shape(node.outputs[0]) or [_SOME_SIZE])[:-1]],
    "BlackmanWindow.size": _result_shape,
    "CenterCropPad.shape": _result_shape,
    "Clip.max": 1,
    "Clip.min": 0,
    "ConstantOfShape.input": _result_shape,
    "DFT.axis": 1,
    "Dropout.ratio": 0.25,
    "Expand.shape": lambda node, _: [size or 1 for size in dims(node.outputs[0]) or []],
    "HammingWindow.size": _result_shape,
    "HannWindow.size": _result_shape,
    "Loop.M": 4,
    "Loop.cond": 1,
    "OneHot.depth": lambda node, _: [size_along(node, node.outputs[0], -1) or _SOME_SIZE],
    "OneHot.values": lambda _node, _count: [0, 1],
    "Pad.pads": lambda _node, count: [0] * (count // 2) + [0] * (count // 2 - 1) + [1],
    "Range.delta": 1,
    "Range.limit": _SOME_SIZE,
    "Range.start": 0,
    "Reshape.shape": _new_shape,
    "Resize.roi": lambda _node, count: [0] * (count // 2) + [1] * (count // 2),
    "Resize.scales": _resize_scales,
    "Resize.sizes": _result_shape,
    "Slice.ends": _SOME_SIZE,
    "Slice.starts": 0,
    "Slice.steps": 1,
    "Tile.repeats": 2,
    "TopK.K": _top_count,
    "Trilu.k": 0,
    "Upsample.scales": _resize_scales,
    "axes": _changed_axes,
    "axis": 0,
    "batch_indices": 0,
    "dft_length": _SOME_SIZE,
    "frame_length": _frame_length,
    "frame_step": 8,
    "iou_threshold": 0.5,
    "lower_edge_hertz": 20,
    "max_output_boxes_per_class": 10,
    "num_mel_bins": 8,
    "output_shape": _result_shape,
    "position": 0,
    "sample_rate": 16000,
    "score_threshold": 0.1,
    "split": _split_sizes,
    "training_mode": 0,
    "upper_edge_hertz": 7600,
}
