"""What ONNX's inference loses when sizes are dynamic: which are equal, and where they flow.

Every rule here sees a node that ONNX has accepted, and whose outputs it has shaped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand, setting
from onnxfit.graph.sizes import (
    EXACT_BELOW,
    Dim,
    Element,
    Size,
    broadcast,
    elements,
    length,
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
_Known = Sequence[Element] | None
_Rule = Callable[[ir.Model, ir.Node], _Known]


def refine(model: ir.Model, node: ir.Node) -> None:
    """Sharpen the shape of a node's first output, and note what it holds if it may be a shape."""
    output = node.outputs[0]
    rule = _SHAPES.get(node.op_type)
    static = output.shape is not None and output.shape.is_static()
    if rule and not static and (better := rule(model, node)) is not None:
        given = sizes(output) or [Size() for _ in better]
        if len(given) == len(better):
            pairs = zip(given, better, strict=True)
            output.shape = ir.Shape([a if b is None or type(a) is int else b for a, b in pairs])
    rule = _ELEMENTS.get(node.op_type)
    if rule and (count := length(output)) is not None:
        found = rule(model, node)
        if found is not None and len(found) == count and output.dtype is not None:
            limit = EXACT_BELOW[output.dtype]
            output.meta["elements"] = tuple(
                None if isinstance(each, int) and not -limit <= each < limit else each
                for each in found
            )


def slices(model: ir.Model, node: ir.Node) -> list[tuple[int, Element, Element, Element]] | None:
    """Return the axis, start, end and step of each cut of a Slice, if its axes are known."""
    if "starts" in node.attributes:
        starts, ends, steps = attribute(node, "starts"), attribute(node, "ends"), None
    else:
        starts, ends, steps = (elements(operand(node, index)) for index in (1, 2, 4))
    axes = setting(model, node, "axes")
    if starts is None or ends is None or isinstance(axes, ir.Value):
        return None
    if operand(node, 4) is None:
        steps = [1] * len(starts)
    axes = range(len(starts)) if axes is None else axes
    if steps is None or not len(axes) == len(starts) == len(ends) == len(steps):
        return None
    return list(zip(axes, starts, ends, steps, strict=True))


def bounds(size: int, start: int, end: int, step: int) -> range:
    """Return the indices that a Slice picks. Going backwards it clamps unlike Python."""
    return range(size)[max(start, -size) : end : step]


def _input_shapes(node: ir.Node) -> list[tuple[Dim, ...]] | None:
    shapes = [shape for value in node.inputs if (shape := sizes(value)) is not None]
    return shapes if len(shapes) == len(node.inputs) else None


def _as_shape(numbers: _Known) -> list[Dim] | None:
    if numbers is None:
        return None
    return [Size() if n is None or (isinstance(n, int) and n < 0) else n for n in numbers]


def _broadcast_shape(model: ir.Model, node: ir.Node) -> _Known:
    shapes = _input_shapes(node)
    return shapes and broadcast(shapes)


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
    target = list(numbers)
    if not attribute(node, "allowzero"):
        for axis, number in enumerate(numbers):
            if number == 0:
                target[axis] = given[axis] if given and axis < len(given) else None
    rest = [n for n in target if isinstance(n, Size) or (n is not None and n >= 0)]
    if given is not None and len(rest) == len(target) - 1:
        missing = quotient(product(given), product(rest))
        # The equal size among the input's carries a name.
        missing = next((size for size in given if size == missing), missing)
        target = [missing if n is None or n == -1 else n for n in target]
    return _as_shape(target)


def _flatten_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, axis = sizes(node.inputs[0]), attribute(node, "axis", 1)
    return given and [product(given[:axis]), product(given[axis:])]


def _slice_shape(model: ir.Model, node: ir.Node) -> _Known:
    given, cuts = sizes(node.inputs[0]), slices(model, node)
    if given is None or cuts is None or any(not -len(given) <= c[0] < len(given) for c in cuts):
        return None
    result: list[Element] = list(given)
    for axis, start, end, step in cuts:
        whole = end == given[axis] or (isinstance(end, int) and end >= _TO_THE_END)
        if not (start == 0 and step == 1 and whole):
            result[axis] = None
    return result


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
    result: list[Element] = list(given)
    if target := _as_shape(elements(operand(node, 3))):
        for axis, size in zip(axes, target, strict=False):
            result[axis] = size
    elif scales := elements(operand(node, 1 if len(node.inputs) == 2 else 2)):
        for axis, scale in zip(axes, scales, strict=False):
            whole = isinstance(scale, int) and scale > 0
            result[axis] = product([given[axis], scale]) if whole and scale else None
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
    result: list[Element] = [None, None]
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
}


def _same_elements(model: ir.Model, node: ir.Node) -> _Known:
    return elements(node.inputs[0])


def _cast_elements(model: ir.Model, node: ir.Node) -> _Known:
    return None if attribute(node, "to") == ir.DataType.BOOL else elements(node.inputs[0])


def _shape_elements(model: ir.Model, node: ir.Node) -> _Known:
    given = sizes(node.inputs[0])
    return given and given[attribute(node, "start", 0) : attribute(node, "end")]


def _size_elements(model: ir.Model, node: ir.Node) -> _Known:
    given = sizes(node.inputs[0])
    return None if given is None else [product(given)]


def _product_elements(model: ir.Model, node: ir.Node) -> _Known:
    given = elements(node.inputs[0])
    if given is None or attribute(node, "noop_with_empty_axes"):
        return None
    result: Element = 1
    for each in given:
        result = _multiply(result, each)
    return [result]


def _gather_elements(model: ir.Model, node: ir.Node) -> _Known:
    given, indices = map(elements, node.inputs)
    if given is None or indices is None:
        return None
    count = len(given)
    return [given[i] if isinstance(i, int) and -count <= i < count else None for i in indices]


def _slice_elements(model: ir.Model, node: ir.Node) -> _Known:
    match elements(node.inputs[0]), slices(model, node):
        case tuple(given), [(_, int(start), int(end), int(step))] if step:
            return [given[index] for index in bounds(len(given), start, end, step)]
    return None


def _concat_elements(model: ir.Model, node: ir.Node) -> _Known:
    return [each for value in node.inputs for each in elements(value) or ()]


def _filled_elements(model: ir.Model, node: ir.Node) -> _Known:
    fill = attribute(node, "value")
    number = 0 if fill is None else fill.numpy().ravel()[0]
    return [int(number)] * (length(node.outputs[0]) or 0) if float(number).is_integer() else None


def _elementwise(combine: Callable[..., Element]) -> _Rule:
    def rule(model: ir.Model, node: ir.Node) -> _Known:
        count = length(node.outputs[0]) or 0
        columns = []
        for value in node.inputs:
            if (given := elements(value)) is None:
                return None
            columns.append(given * count if len(given) == 1 else given)
        return list(map(combine, *columns))

    return rule


def _add(a: Element, b: Element) -> Element:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return a if b == 0 else b if a == 0 else None


def _subtract(a: Element, b: Element) -> Element:
    if isinstance(b, int):
        return _add(a, -b)
    return 0 if b is not None and a == b else None


def _multiply(a: Element, b: Element) -> Element:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if a is None or b is None or _is_negative(a) or _is_negative(b):
        return None
    return product([a, b])


def _divide(a: Element, b: Element) -> Element:
    if a is None or b is None or _is_negative(a) or _is_negative(b):
        return None
    return quotient(a, b)


def _equal(a: Element, b: Element) -> Element:
    if a is None or b is None:
        return None
    if a == b:
        return 1
    both_known = isinstance(a, int) and isinstance(b, int)
    return 0 if both_known or _is_negative(a) or _is_negative(b) else None


def _is_negative(number: Element) -> bool:
    return isinstance(number, int) and number < 0


_ELEMENTS: dict[str, _Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), _same_elements),
    **dict.fromkeys(("Floor", "Ceil", "Round"), _same_elements),  # Known elements are whole.
    "Add": _elementwise(_add),
    "Cast": _cast_elements,
    "Concat": _concat_elements,
    "ConstantOfShape": _filled_elements,
    "Div": _elementwise(_divide),
    "Equal": _elementwise(_equal),
    "Gather": _gather_elements,
    "Mul": _elementwise(_multiply),
    "ReduceProd": _product_elements,
    "Shape": _shape_elements,
    "Size": _size_elements,
    "Slice": _slice_elements,
    "Sub": _elementwise(_subtract),
    "Where": _elementwise(lambda pick, a, b: None if pick is None else a if pick else b),
}
