"""Follow sizes through the arithmetic that a graph does on shapes, element by element.

Every rule here sees a node that ONNX has accepted, and whose output is a scalar or short vector.
"""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes.sizes import (
    Element,
    as_element,
    elements,
    is_negative,
    is_size,
    length,
    product,
    quotient,
    sizes,
)
from onnxfit.graph.shapes.symbolic import bounds, slices

_Number = int | float
_Known = Sequence[Element] | None
_Rule = Callable[[ir.Model, ir.Node], _Known]


def note_elements(model: ir.Model, node: ir.Node) -> None:
    """Record what a node's output holds, for ``elements`` to return."""
    rule, output = _ELEMENTS.get(node.op_type), node.outputs[0]
    if rule and (count := length(output)) is not None and (dtype := output.dtype) is not None:
        found = rule(model, node)
        if found is not None and len(found) == count:
            output.meta["elements"] = tuple([as_element(each, dtype) for each in found])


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
    numbers: list[Element] = [0] if fill is None else fill.numpy().ravel()[:1].tolist()
    return numbers * (length(node.outputs[0]) or 0)


def _scatter_elements(model: ir.Model, node: ir.Node) -> _Known:
    """TensorFlow's Einsum multiplies groups of sizes this way."""
    given, indices, updates = map(elements, node.inputs)
    reduction = attribute(node, "reduction", "none")
    if given is None or indices is None or updates is None or reduction not in ("none", "mul"):
        return None
    result = list(given)
    for index, update in zip(indices, updates, strict=False):
        if not isinstance(index, int) or not 0 <= index < len(result):
            return None
        result[index] = _multiply(result[index], update) if reduction == "mul" else update
    return result


def _elementwise(combine: Callable[..., Element]) -> _Rule:
    def rule(model: ir.Model, node: ir.Node) -> _Known:
        count = length(node.outputs[0]) or 0
        columns = []
        for value in node.inputs:
            if (given := elements(value)) is None:
                return None
            columns.append(given * count if len(given) == 1 else given)
        return list(map(combine, *columns, strict=False))

    return rule


def _add(a: Element, b: Element) -> Element:
    if isinstance(a, _Number) and isinstance(b, _Number):
        return a + b
    return a if b == 0 else b if a == 0 else None


def _subtract(a: Element, b: Element) -> Element:
    if isinstance(b, _Number):
        return _add(a, -b)
    return 0 if b is not None and a == b else None


def _multiply(a: Element, b: Element) -> Element:
    if isinstance(a, _Number) and isinstance(b, _Number):
        return a * b
    return product([a, b]) if is_size(a) and is_size(b) else None


def _divide(a: Element, b: Element) -> Element:
    if isinstance(a, _Number) and isinstance(b, _Number):
        return a / b if b and abs(a) < 2**31 else None  # Integer types then drop the fraction.
    return quotient(a, b) if is_size(a) and is_size(b) else None


def _equal(a: Element, b: Element) -> Element:
    if a is None or b is None:
        return None
    if a == b:
        return 1
    both_known = isinstance(a, _Number) and isinstance(b, _Number)
    return 0 if both_known or is_negative(a) or is_negative(b) else None


def _rounding(function: Callable[[float], int]) -> _Rule:
    return _elementwise(lambda number: function(number) if isinstance(number, float) else number)


_ELEMENTS: dict[str, _Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), _same_elements),
    "Add": _elementwise(_add),
    "Cast": _cast_elements,
    "Ceil": _rounding(math.ceil),
    "Concat": _concat_elements,
    "ConstantOfShape": _filled_elements,
    "Div": _elementwise(_divide),
    "Equal": _elementwise(_equal),
    "Floor": _rounding(math.floor),
    "Gather": _gather_elements,
    "Mul": _elementwise(_multiply),
    "ReduceProd": _product_elements,
    "Round": _rounding(round),
    "ScatterElements": _scatter_elements,
    "Shape": _shape_elements,
    "Size": _size_elements,
    "Slice": _slice_elements,
    "Sub": _elementwise(_subtract),
    "Where": _elementwise(lambda pick, a, b: None if pick is None else a if pick else b),
}
