"""Nodes whose result is their input."""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, operand, scalar
from onnxfit.graph.edit import is_used
from onnxfit.graph.shapes.sizes import literal, sizes
from onnxfit.graph.shapes.symbolic import integers, slices
from onnxfit.passes.rewrite import Rule, first, made_by, take_name

_Type = ir.DataType
_HOLDS = {
    _Type.FLOAT: {_Type.FLOAT16, _Type.BFLOAT16, _Type.BOOL, _Type.INT8, _Type.UINT8},
    _Type.DOUBLE: {_Type.FLOAT, _Type.FLOAT16, _Type.BFLOAT16, _Type.BOOL, _Type.INT32},
    _Type.INT32: {_Type.BOOL, _Type.INT8, _Type.UINT8, _Type.INT16, _Type.UINT16},
    _Type.INT64: {_Type.BOOL, _Type.INT8, _Type.UINT8, _Type.INT16, _Type.UINT16, _Type.INT32},
}
"""The types whose every value survives a Cast to another and back."""


def _identity(model: ir.Model, node: ir.Node) -> ir.Value | None:
    source = first(node)
    # An output needs a node of its own graph to make it, and cannot have two names.
    foreign = source.producer() is None or source.graph is not node.graph
    needed = node.outputs[0].is_graph_output() and (foreign or source.is_graph_output())
    return None if needed else source


def _cast(model: ir.Model, node: ir.Node) -> ir.Value | None:
    source, wanted = first(node), attribute(node, "to")
    if source.dtype == wanted:
        return source
    inner = made_by(source, "Cast")
    original = inner and operand(inner, 0)
    if original and original.dtype == wanted and source.dtype is not None:
        return original if wanted in _HOLDS.get(source.dtype, ()) else None
    return None


def _cast_like(model: ir.Model, node: ir.Node) -> ir.Value | None:
    output = node.outputs[0]
    settings = {name: given.value for name, given in node.attributes.items()}
    cast = Builder(model, before=node).Cast(first(node), to=output.dtype, **settings)
    return take_name(model, cast, output)


def _dropout(model: ir.Model, node: ir.Node) -> ir.Value | None:
    training = operand(node, 2) is not None and scalar(operand(node, 2)) != 0
    return None if training or any(map(is_used, node.outputs[1:])) else first(node)


def _same_shape(model: ir.Model, node: ir.Node) -> ir.Value | None:
    shape = sizes(node.outputs[0])
    return first(node) if shape is not None and shape == sizes(first(node)) else None


def _slice(model: ir.Model, node: ir.Node) -> ir.Value | None:
    if _same_shape(model, node) is None:
        return None
    cuts = slices(model, node)
    return first(node) if cuts is not None and all(cut[3] == 1 for cut in cuts) else None


def _pad(model: ir.Model, node: ir.Node) -> ir.Value | None:
    pads = integers(model, node, "pads")
    return first(node) if pads and not any(pads) else None


def _single(model: ir.Model, node: ir.Node) -> ir.Value | None:
    return first(node) if len(node.inputs) == 1 == len(node.outputs) else None


def _split(model: ir.Model, node: ir.Node) -> ir.Value | None:
    return first(node) if len(node.outputs) == 1 else None


def _neutral(number: int, *positions: int) -> Rule:
    """Return the rule for an operand that changes nothing. It must be exactly that number."""

    def rule(model: ir.Model, node: ir.Node) -> ir.Value | None:
        for position in positions:
            candidate, other = node.inputs[position], node.inputs[1 - position]
            given = literal(candidate) if candidate else None
            if given is None or not (given.array() == number).all():
                continue
            shape = sizes(other)
            if not given.shape or (shape is not None and shape == sizes(node.outputs[0])):
                return other
        return None

    return rule


def _where(model: ir.Model, node: ir.Node) -> ir.Value | None:
    condition = scalar(node.inputs[0])
    if condition is None:
        return None
    chosen = node.inputs[1 if condition else 2]
    shape = sizes(chosen)
    return chosen if shape is not None and shape == sizes(node.outputs[0]) else None


NO_OPS: dict[str, Rule] = {
    **dict.fromkeys(("Concat", "Max", "Min", "Mean", "Sum"), _single),
    **dict.fromkeys(("Expand", "Tile"), _same_shape),
    "Add": _neutral(0, 1, 0),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Div": _neutral(1, 1),
    "Dropout": _dropout,
    "Identity": _identity,
    "Mul": _neutral(1, 1, 0),
    "Pad": _pad,
    "Pow": _neutral(1, 1),
    "Slice": _slice,
    "Split": _split,
    "Sub": _neutral(0, 1),
    "Where": _where,
}
