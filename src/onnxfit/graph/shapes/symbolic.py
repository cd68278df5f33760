"""What ONNX's inference loses when sizes are dynamic: which of them are equal.

Every rule here sees a node that ONNX has accepted, and whose outputs it has shaped.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand, setting
from onnxfit.graph.shapes.sizes import (
    Dim,
    Element,
    Size,
    broadcast,
    elements,
    is_size,
    product,
    quotient,
    sizes,
)

BROADCASTING = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"),
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
        *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    }
)

_TO_THE_END = 2**31 - 1  # What exporters write for a slice with no end, or more.
_Known = Sequence[Dim | None] | None
_Rule = Callable[[ir.Model, ir.Node], _Known]


def sharpen_shape(model: ir.Model, node: ir.Node) -> None:
    """Improve the shape of a node's first output."""
    output = node.outputs[0]
    rule = _SHAPES.get(node.op_type)
    if (
        rule
        and not (output.shape is not None and output.shape.is_static())
        and (better := rule(model, node)) is not None
    ):
        given = sizes(output) or [Size() for _ in better]
        if len(given) == len(better):
            pairs = zip(given, better, strict=True)
            output.shape = ir.Shape([a if b is None or type(a) is int else b for a, b in pairs])


def integers(model: ir.Model, node: ir.Node, name: str) -> list[int] | None:
    """Return a setting such as ``axes`` as a list: empty if omitted, None if it is computed."""
    given = setting(model, node, name)
    if isinstance(given, ir.Value):
        return None
    return [] if given is None else [int(each) for each in np.ravel(given)]


def slices(model: ir.Model, node: ir.Node) -> list[tuple[int, Element, Element, Element]] | None:
    """Return the axis, start, end and step of each cut of a Slice, if its axes are known."""
    if "starts" in node.attributes:
        starts, ends, steps = attribute(node, "starts"), attribute(node, "ends"), None
    else:
        starts, ends, steps = (elements(operand(node, index)) for index in (1, 2, 4))
    axes: Sequence[int] | None = integers(model, node, "axes")
    if starts is None or ends is None or axes is None:
        return None
    if operand(node, 4) is None:
        steps = (1,) * len(starts)
    axes = axes or range(len(starts))
    if steps is None or not len(axes) == len(starts) == len(ends) == len(steps):
        return None
    return list(zip(axes, starts, ends, steps, strict=True))


def bounds(size: int, start: int, end: int, step: int) -> range:
    """Return the indices that a Slice picks. Going backwards it clamps unlike Python."""
    return range(size)[max(start, -size) : end : step]


def _input_shapes(node: ir.Node) -> list[tuple[Dim, ...]] | None:
    shapes = [shape for value in node.inputs if (shape := sizes(value)) is not None]
    return shapes if len(shapes) == len(node.inputs) else None


def _as_shape(numbers: Sequence[Element] | None) -> list[Dim] | None:
    if numbers is None:
        return None
    return [n if is_size(n) else Size() for n in numbers]


def _broadcast_shape(model: ir.Model, node: ir.Node) -> _Known:
    shapes = _input_shapes(node)
    return broadcast(shapes) if shapes else None


def _matmul_shape(model: ir.Model, node: ir.Node) -> _Known:
    shapes = _input_shapes(node)
    if shapes is None or min(map(len, shapes)) < 3:
        return None
    return [*broadcast([shape[:-2] for shape in shapes]), None, None]


def _expand_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, target = sizes(node.inputs[0]), _as_shape(elements(node.inputs[1]))
    return None if given is None or target is None else broadcast([given, target])


def _reshape_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, numbers = sizes(node.inputs[0]), elements(operand(node, 1))
    if numbers is None:
        return None
    target: list[Element] = list(numbers)
    if not attribute(node, "allowzero"):
        for axis, number in enumerate(numbers):
            if number == 0:
                target[axis] = given[axis] if given and axis < len(given) else None
    rest = [n for n in target if is_size(n)]
    if given is not None and len(rest) == len(target) - 1:
        missing = quotient(product(given), product(rest))
        target = [missing if n is None or n == -1 else n for n in target]
    return _as_shape(target)


def _flatten_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, axis = sizes(node.inputs[0]), attribute(node, "axis", 1)
    return given and [product(given[:axis]), product(given[axis:])]


def _slice_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, cuts = sizes(node.inputs[0]), slices(model, node)
    if given is None or cuts is None or any(not -len(given) <= c[0] < len(given) for c in cuts):
        return None
    result: list[Dim | None] = list(given)
    for axis, start, end, step in cuts:
        whole = end == given[axis] or (isinstance(end, int) and end >= _TO_THE_END)
        if not (start == 0 and step == 1 and whole):
            result[axis] = None
    return result


def _tile_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, repeats = sizes(node.inputs[0]), _as_shape(elements(node.inputs[1]))
    if given is None or repeats is None:
        return None
    return [product(pair) for pair in zip(given, repeats, strict=False)]


def _range_shape(model: ir.Model, node: ir.Node) -> _Known:
    start, limit, delta = map(elements, node.inputs)
    return _as_shape(limit) if start == (0,) and delta == (1,) else None


def _resize_shape(model: ir.Model, node: ir.Node) -> _Known:
    given = sizes(node.inputs[0])
    exact = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if given is None or not exact or cropped:
        return None
    axes = attribute(node, "axes", range(len(given)))
    result: list[Dim | None] = list(given)
    if target := _as_shape(elements(operand(node, 3))):
        for axis, size in zip(axes, target, strict=False):
            result[axis] = size
    elif scales := elements(operand(node, 1 if len(node.inputs) == 2 else 2)):
        for axis, scale in zip(axes, scales, strict=False):
            result[axis] = None
            if isinstance(scale, int) and scale > 0:
                result[axis] = product([given[axis], scale])
    else:
        return None
    return result


def _window_shape(model: ir.Model, node: ir.Node) -> _Known:
    """Keep the sizes of the axes that a convolution or pool pads back to what they were."""
    given, weights = sizes(node.inputs[0]), sizes(operand(node, 1))
    kernel = attribute(node, "kernel_shape") or (weights and weights[2:])
    if given is None or not kernel or len(kernel) != len(given) - 2:
        return None
    count, padding = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, key, [1] * count) for key in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * count)
    if len(pads) != 2 * count:
        return None
    result: list[Dim | None] = [None, None]
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=False)):
        restored = type(size) is int and pads[axis] + pads[axis + count] == dilation * (size - 1)
        same = stride == 1 and (restored or padding in ("SAME_UPPER", "SAME_LOWER"))
        result.append(given[axis + 2] if same else None)
    return result


_SHAPES: dict[str, _Rule] = {
    **dict.fromkeys(BROADCASTING, _broadcast_shape),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _window_shape),
    "ConstantOfShape": lambda model, node: _as_shape(elements(node.inputs[0])),
    "Expand": _expand_shape,
    "Flatten": _flatten_shape,
    "MatMul": _matmul_shape,
    "Range": _range_shape,
    "Reshape": _reshape_shape,
    "Resize": _resize_shape,
    "Slice": _slice_shape,
    "Tile": _tile_shape,
}
