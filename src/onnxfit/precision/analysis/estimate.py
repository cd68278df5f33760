"""Guessing, on the cautious side, how large values get when they were never run."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph.constants import constant, constant_tensor, scalar
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import PRODUCTS, RANDOM
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.shapes import dims
from onnxfit.precision.analysis.bounds import UNBOUNDED, Bound
from onnxfit.precision.analysis.ranges import Range

_PIXELS = 255.0
_NORMALISED = 16.0
"""Outlier channels put this many deviations into a normalised value."""
_TRUSTED_PRODUCTS = 3
"""Guesses drift with each product, so after this many they start again from an ordinary size."""
_TYPICAL_DIMENSION, _TYPICAL_SIZE = 64, 4096

_BOUNDED = {"LSTM": 4.0, "GRU": 1.0, "Log": 100.0}
"""Usual sizes, where there is no bound."""


def typical_size(value: ir.Value | None) -> float:
    """Return how many elements a value has, guessing its dynamic dimensions."""
    if (sizes := dims(value)) is None:
        return _TYPICAL_SIZE
    guesses = (1, *[_TYPICAL_DIMENSION] * len(sizes))
    return math.prod(guesses[axis] if size is None else size for axis, size in enumerate(sizes))


class Estimator:
    """Adds a guess for each float32 tensor that has no range."""

    def __init__(
        self,
        model: ir.Model,
        ranges: dict[ir.Value, Range],
        depths: Mapping[ir.Node, float],
        bounds: Mapping[ir.Value, Bound],
    ) -> None:
        self._model, self._ranges, self._depths, self._bounds = model, ranges, depths, bounds
        self._drift: dict[ir.Value, int] = {}

    def fill(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            self._guess(value, _PIXELS)
        for node in graph:
            for body in subgraphs(node):
                self.fill(body)
            if any(v not in self._ranges and tensor_type(v) == FLOAT for v in node.outputs):
                peak, drift = self._result(node)
                for value in node.outputs:
                    self._guess(value, peak, drift)

    def _guess(self, value: ir.Value, peak: float, drift: int = 0) -> None:
        if value not in self._ranges and tensor_type(value) == FLOAT:
            peak = min(peak, self._bounds.get(value, UNBOUNDED).peak, 1e39)
            size = typical_size(value)
            self._ranges[value] = Range(-peak, peak, peak / _NORMALISED, size, observed=False)
            self._drift[value] = drift

    def _result(self, node: ir.Node) -> tuple[float, int]:
        """Return a node's peak, and how many products that guess has come through."""
        sources = [*node.inputs, *(value for body in subgraphs(node) for value in body.outputs)]
        floats = [value for value in sources if value in self._ranges and value is not None]
        peaks = [self._ranges[value].peak for value in floats]
        drift = max((self._drift.get(value, 0) for value in floats), default=0)
        kind = node.op_type
        if kind in _BOUNDED:
            return _BOUNDED[kind], 0
        if kind.endswith("Normalization") or kind == "GroupNorm":
            return _NORMALISED * (
                1.0 if kind == "BatchNormalization" else max(peaks[1:2] or [1])
            ), 0
        if kind == "Div" and constant_tensor(node.inputs[1]) is None:
            return _NORMALISED, 0  # Dividing by something computed is normalising.
        if kind in PRODUCTS and node in self._depths and len(floats) > 1:
            return self._product(node, floats, drift)
        return self._arithmetic(node, peaks), drift

    def _product(self, node: ir.Node, floats: list[ir.Value], drift: int) -> tuple[float, int]:
        signal, weight = sorted(floats[:2], key=lambda value: value.const_value is not None)
        peak = self._ranges[signal].peak
        if drift >= _TRUSTED_PRODUCTS:
            peak = min(peak, _NORMALISED)
        gain = self._ranges[weight].rms * math.sqrt(self._depths[node])
        return peak * gain + sum(self._ranges[bias].peak for bias in floats[2:]), drift + 1

    def _arithmetic(self, node: ir.Node, peaks: list[float]) -> float:
        first, source = peaks[0] if peaks else _PIXELS, next(iter(node.inputs), None)
        match node.op_type:
            case "Mul" | "Einsum":
                return math.prod(peaks)
            case "Div" if (divisor := constant(node.inputs[1])) is not None and divisor.size:
                return first / max(float(abs(divisor).min()), 1e-38)
            case "Pow":
                return math.exp(min(math.log(max(first, 1)) * abs(scalar(node.inputs[1]) or 2), 88))
            case "Exp" | "Sinh" | "Cosh":
                return math.exp(min(first, 88))
            case "Sqrt":
                return math.sqrt(first)
            case "Reciprocal":
                return 1.0
            case "ReduceSum" | "ReduceL1" | "CumSum" | "ReduceSumSquare":
                terms = max(typical_size(source) / max(typical_size(node.outputs[0]), 1), 1)
                return terms * (first * first if node.op_type == "ReduceSumSquare" else first / 4)
            case "Cast" if not peaks:
                return (
                    4096.0 if self._bounds.get(node.outputs[0], UNBOUNDED).peak > 2**16 else 2**16
                )
            case "DequantizeLinear":
                return first * 2**15
            case "ConstantOfShape":
                return math.inf
        return _NORMALISED if node.op_type in RANDOM else max([1.0, *peaks] if peaks else [_PIXELS])
