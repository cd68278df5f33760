"""Turn a layer or RMS normalisation that is spelt out into its operator, with the same epsilon."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, scalar
from onnxfit.graph.schemas import find_schema
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.graph.shapes.sizes import sizes
from onnxfit.graph.shapes.symbolic import integers
from onnxfit.passes.patterns import Either, Match, Op, Pattern, matches
from onnxfit.passes.rewrite import kind, substitute, take_name

FUSED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""Runtimes lack fused kernels for the other types, and an attribute cannot hold a double."""


def _square(x: Pattern) -> Pattern:
    return Either(Op("Pow", x, 2), Op("Mul", x, x))


def _inverse_root(mean_square: Pattern) -> tuple[Pattern, Pattern]:
    padded = Op("Add", mean_square, "epsilon")
    root = Op("Sqrt", padded)
    return root, Either(Op("Reciprocal", root), Op("Div", 1, root), Op("Pow", padded, -0.5))


def _normalized(x: Pattern, mean_square: Pattern) -> Pattern:
    root, inverse = _inverse_root(mean_square)
    return Either(Op("Div", x, root), Op("Mul", x, inverse))


_MEAN = Op("ReduceMean", "x")
_CENTRED = Op("Sub", "x", _MEAN)
_SPREAD = Op("ReduceMean", _square(_CENTRED))
# Keras 3 takes off the square of the centred mean, which is zero, and guards against rounding.
_CORRECTED = Op("Sub", _SPREAD, _square(Op("ReduceMean", _CENTRED)))
_VARIANCE = Either(_SPREAD, Op("Relu", _CORRECTED), Op("Max", _CORRECTED, 0))
_MEAN_SQUARE = Op("ReduceMean", _square("x"))


def _layer_norm() -> Pattern:
    plain = _normalized(_CENTRED, _VARIANCE)
    inverse = _inverse_root(_VARIANCE)[1]
    scaled = Either(Op("Mul", plain, "scale"), Op("Mul", _CENTRED, Op("Mul", inverse, "scale")))
    forms: list[Pattern] = [Op("Add", Either(scaled, plain), "bias"), scaled, plain]
    # TensorFlow writes x * factor + (bias - mean * factor), less whatever is 0 or 1.
    for factor in (Op("Mul", inverse, "scale"), inverse):
        product, shift = Op("Mul", "x", factor), Op("Mul", _MEAN, factor)
        negated = Op("Mul", Op("Neg", _MEAN), factor)
        offset = Either(Op("Sub", 0, shift), Op("Sub", "bias", shift), Op("Add", negated, "bias"))
        forms.append(Op("Add", product, Either(offset, negated, Op("Neg", shift))))
    return Either(*forms, _flat_layer_norm())


def _flat_layer_norm() -> Pattern:
    """PyTorch exports to TFLite with the statistics as vectors, reshaped wherever they meet x."""
    variance = Op("ReduceMean", _square(Op("Sub", "x", Op("Reshape", _MEAN))))
    inverse = _inverse_root(variance)[1]
    shift = Op("Sub", 0, Op("Mul", inverse, _MEAN))
    return Op("Add", Op("Mul", "x", Op("Reshape", inverse)), Op("Reshape", shift))


def _rms_norm() -> Pattern:
    plain = _normalized("x", _MEAN_SQUARE)
    return Either(Op("Mul", plain, "scale"), plain)


_PATTERNS = {"LayerNormalization": _layer_norm(), "RMSNormalization": _rms_norm()}
_STEPS = ("Add", "Sub", "Mul", "Div", "Pow", "Reciprocal", "Reshape")
_REACH = 6  # Each pattern ends within this many nodes of a mean or a square root.


@dataclass(frozen=True)
class Norm:
    """A normalisation over the last axes, of this shape, that ends in a node."""

    op_type: str
    end: ir.Node
    match: Match
    shape: tuple[int, ...]


def find_norms(model: ir.Model, *, over_any_axes: bool = False) -> list[Norm]:
    """Return every normalisation that is spelt out, each with as many nodes as belong to it.

    One over other axes than the last has no shape and no operator, but still sees no scale.
    """
    found: list[Norm] = []
    taken: set[ir.Node] = set()
    for node in reversed(_possible_ends(model)):
        if node not in taken and (norm := next(_norms_ending_in(model, node, over_any_axes), None)):
            found.append(norm)
            taken.update(norm.match.nodes())
    return found


def fuse_norms(model: ir.Model) -> bool:
    """Fuse those that the model's opset has an operator for, and say whether there were any."""
    opset = model.opset_imports.get("", 0)
    known = [op_type for op_type in _PATTERNS if find_schema("", op_type, opset)]
    norms = [norm for norm in find_norms(model) if norm.op_type in known] if known else []
    for norm in norms:  # Last first, so that what each one reads is still there.
        substitute(model, norm.end, _fused(model, norm))
    return bool(norms)


def _fused(model: ir.Model, norm: Norm) -> ir.Value:
    values, output = norm.match.values, norm.end.outputs[0]
    builder = Builder(model, before=norm.end)
    parameters = [
        builder.Reshape(values[name], list(norm.shape))
        if static_shape(values[name]) != norm.shape
        else values[name]
        for name in ("scale", "bias")
        if name in values
    ]
    if "scale" not in values:
        parameters.insert(0, builder.const(np.ones(norm.shape), output.dtype))
    axis, epsilon = -len(norm.shape), scalar(values["epsilon"])
    result = builder.op(norm.op_type, values["x"], *parameters, axis=axis, epsilon=epsilon)
    return take_name(model, result, output)


def _possible_ends(model: ir.Model) -> list[ir.Node]:
    """Return, in order, the arithmetic that comes shortly after a mean or a square root."""
    distance: dict[ir.Node | None, int] = {}
    for node in all_nodes(model.graph):
        if kind(node) in ("ReduceMean", "Sqrt"):
            distance[node] = 0
        elif distance and kind(node) in _STEPS:
            sources = (value.producer() for value in node.inputs if value is not None)
            steps = min((distance.get(each, _REACH) for each in sources), default=_REACH)
            if steps < _REACH:
                distance[node] = steps + 1
    return [node for node in distance if node and node.op_type in ("Add", "Mul", "Div")]


def _norms_ending_in(model: ir.Model, end: ir.Node, over_any_axes: bool) -> Iterator[Norm]:
    output = end.outputs[0]
    for op_type, pattern in _PATTERNS.items() if output.dtype in FUSED_TYPES else ():
        for match in matches(pattern, output):
            values = match.values
            shape = _normalized_shape(model, match)
            if scalar(values["epsilon"]) is None:
                continue
            parameters = [values[name] for name in ("scale", "bias") if name in values]
            if shape is None:
                if over_any_axes and None not in map(constant_tensor, parameters):
                    yield Norm(op_type, end, match, ())
            elif rank(output) == rank(values["x"]) and all(_spans(p, shape) for p in parameters):
                yield Norm(op_type, end, match, shape)


def _normalized_shape(model: ir.Model, match: Match) -> tuple[int, ...] | None:
    """Return the sizes of the axes that every mean reduces, if those are the last and static."""
    shape, reduced = dims(match.values["x"]), set()
    reshapes = [each for each in match.nodes() if each.op_type == "Reshape"]
    if reshapes:
        return _flat_shape(model, match, reshapes)
    for node in (each for each in match.nodes() if each.op_type == "ReduceMean"):
        axes = integers(model, node, "axes")
        if not shape or not axes or not attribute(node, "keepdims", 1):
            return None
        reduced.add(tuple(sorted(axis % len(shape) for axis in axes)))
    count = len(next(iter(reduced)))
    if not shape or not count or reduced != {tuple(range(len(shape) - count, len(shape)))}:
        return None
    last = tuple(size for size in shape[-count:] if size)
    return last if len(last) == count else None


def _flat_shape(model: ir.Model, match: Match, reshapes: list[ir.Node]) -> tuple[int, ...] | None:
    """Return the width of [1, rows, width], if each row's statistics go back to that row."""
    shape = sizes(match.values["x"]) or ()
    if len(shape) != 3 or shape[0] != 1 or not isinstance(shape[2], int):
        return None
    for node in match.nodes():
        is_mean = node.op_type == "ReduceMean"
        if is_mean and (integers(model, node, "axes") != [0, 2] or attribute(node, "keepdims", 1)):
            return None
    is_aligned = all(sizes(node.outputs[0]) == (1, shape[1], 1) for node in reshapes)
    return (shape[2],) if is_aligned else None


def _spans(parameter: ir.Value, shape: tuple[int, ...]) -> bool:
    given = static_shape(parameter)
    return given is not None and given == (1,) * (len(given) - len(shape)) + shape
