"""Bounds that hold for every input and size, from the weights and the operators alone.

They take two things for granted: that what a node reads is finite, and that a key-value cache holds
what the model itself wrote.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import PRODUCTS, USUAL_ACTIVATIONS
from onnxfit.graph.scopes import subgraphs
from onnxfit.passes.legalize.integer_ranges import Ranges, is_whole
from onnxfit.passes.simplify.fuse.norms import Norm
from onnxfit.precision.analysis.bounds import layers
from onnxfit.precision.analysis.bounds.bound import UNBOUNDED, Bound, add, multiply, negate, union
from onnxfit.precision.analysis.bounds.elementwise import ELEMENTWISE
from onnxfit.precision.analysis.bounds.movement import MOST_ELEMENTS, MOVING, moved_bounds
from onnxfit.precision.analysis.ranges import Range

__all__ = ["UNBOUNDED", "Bound", "find_bounds"]

_CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")
_DOMAINS = ("", "com.microsoft")


def find_bounds(
    model: ir.Model,
    weights: Mapping[ir.Value, Range],
    norms: Sequence[Norm],
    state: Collection[str] = (),
) -> dict[ir.Value, Bound]:
    """Bound each float32 value that a node makes. ``state`` names the inputs that are fed back."""
    walk = _Walk(model, weights, norms, state)
    with np.errstate(all="ignore"):
        walk.visit(model.graph)
    return walk.bounds


class _Walk:
    def __init__(
        self,
        model: ir.Model,
        weights: Mapping[ir.Value, Range],
        norms: Sequence[Norm],
        state: Collection[str],
    ) -> None:
        self._model, self._weights, self._state = model, weights, state
        self._norms, self._integers = {norm.end: norm for norm in norms}, Ranges()
        self.bounds: dict[ir.Value, Bound] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self.visit(body)
            if any(tensor_type(value) == FLOAT for value in node.outputs):
                try:
                    found = self._results(node) if node.domain in _DOMAINS else []
                except ValueError, IndexError:  # The graph's declared shapes do not fit together.
                    found = []
                for value, bound in zip(node.outputs, found, strict=False):
                    is_known = not math.isnan(bound.peak)
                    if tensor_type(value) == FLOAT and is_known:
                        self.bounds[value] = (
                            bound.merged() if bound.low.size > MOST_ELEMENTS else bound
                        )

    def _of(self, value: ir.Value | None) -> Bound | None:
        if value is None or value in self.bounds:
            return None if value is None else self.bounds[value]
        tensor = constant_tensor(value)
        if tensor is not None and 0 < tensor.size <= MOST_ELEMENTS and tensor.dtype == FLOAT:
            return Bound.between(*[tensor.numpy()] * 2)
        if value in self._weights and tensor is not None and tensor.size:
            found = self._weights[value]
            return Bound.between(found.low, found.high)
        return Bound.between(*self._integers.of(value)) if is_whole(value.dtype) else UNBOUNDED

    def _results(self, node: ir.Node) -> list[Bound]:
        kind = node.op_type
        if norm := self._norms.get(node):
            scale, bias = (self._of(norm.match.values.get(name)) for name in ("scale", "bias"))
            return [layers.normalized(norm.shape, scale, bias)]
        if kind == "If":
            pairs = zip(*(body.outputs for body in subgraphs(node)), strict=True)
            return [union((self._of(v) or UNBOUNDED).merged() for v in pair) for pair in pairs]
        if kind in MOVING:
            data = node.inputs if kind in ("Concat", "Pad") else node.inputs[:1]
            is_cache = kind == "Concat" and node.outputs[0].is_graph_output()
            fresh = [None if is_cache and v and v.name in self._state else v for v in data]
            return moved_bounds(self._model, node, list(map(self._of, fresh)))
        given = list(map(self._of, node.inputs))
        first = (given[0] if given else None) or UNBOUNDED
        if kind in ELEMENTWISE:
            return [ELEMENTWISE[kind](node, *given)]
        if kind in PRODUCTS:
            return [layers.product(node, given)]
        if kind in layers.LAST_AXIS_NORMS:
            return [layers.last_axis_norm(node, given)]
        if kind in _CHANNEL_NORMS:
            return [layers.channel_norm(node, given)]
        if kind in ("Cast", "CastLike") or (kind == "Dropout" and len(given) < 3):
            return [first]
        if kind == "DequantizeLinear":
            scale, zero = ((each or Bound.between(0, 0)).merged() for each in [*given, None][1:3])
            return [multiply(add(first, negate(zero)), scale)]
        if kind == "ConstantOfShape":
            fill = attribute(node, "value")
            return [Bound.between(*[fill.numpy().item() if fill else 0] * 2)]
        if kind == "LpNormalization" or (kind in ("LSTM", "RNN") and _is_usual(node)):
            return [Bound.between(-1, 1)]
        if kind in ("ReduceProd", "Einsum") and all(b and b.is_magnitude for b in given):
            return [Bound.between(0, math.inf)]
        return []


def _is_usual(node: ir.Node) -> bool:
    return set(attribute(node, "activations", ())) <= set(USUAL_ACTIVATIONS[node.op_type])
