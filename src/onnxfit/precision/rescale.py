"""Keeping a product narrow although it would leave the range: scale it by a power of two.

    y = MatMul(x, w)    becomes    y = Mul(MatMul(x, w / 16), 16)

The last Mul is float32. Powers of two change no digit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant_tensor, operand
from onnxfit.graph.edit import interpose
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.kinds import PRODUCTS
from onnxfit.graph.names import name_of
from onnxfit.graph.tensors import recast
from onnxfit.precision.analysis.ranges import HEADROOM, Bounds, Range
from onnxfit.precision.analysis.survey import Survey

_BOLDEST_GUESS = 2.0**-6
"""Ranges that were only guessed may be far too large, and scaling by them would underflow."""
_SMALLEST_SCALED_RMS = 32
"""In smallest normal numbers."""


@dataclass(frozen=True)
class Rescale:
    """The factors for a product's two operands."""

    left: float
    right: float

    @property
    def factors(self) -> tuple[float, float, float]:
        """By input; the bias scales as the result does."""
        return self.left, self.right, self.left * self.right


def sum_peak(survey: Survey, node: ir.Node) -> float:
    """Bound a product's running sum, which passes the result if late terms cancel early ones."""
    left, right = (survey.ranges[value] for value in node.inputs[:2] if value is not None)
    return survey.depths[node] * left.rms * right.rms if left.observed and right.observed else 0.0


def choose_rescale(survey: Survey, node: ir.Node, bounds: Bounds) -> Rescale | None:
    """Return factors that bring all of a product into range, if there are any."""
    values = [*node.inputs[:2], node.outputs[0]]
    if node.op_type not in PRODUCTS or not all(value in survey.ranges for value in values):
        return None
    left, right, result = (survey.ranges[value] for value in values if value is not None)
    fixed = [constant_tensor(value) is not None for value in values[:2]]
    if not all(0 < found.peak < 1e30 for found in (left, right, result)):
        return None
    factors = [_own_factor(left, fixed[0], bounds), _own_factor(right, fixed[1], bounds)]
    peak = max(result.peak, sum_peak(survey, node) / HEADROOM) * math.prod(factors)
    if not bounds.floor <= peak <= bounds.ceiling:
        more = _power_of_two((bounds.ceiling / 2 if peak > 1 else 1) / peak)
        # A weight is scaled once, here, where anything else costs a Mul on every run.
        for index in sorted((1, 0), key=lambda index: not fixed[index]):
            least, most = _factor_limits((left, right)[index], bounds)
            taken = min(max(factors[index] * more, least), most) / factors[index]
            if (taken < 1) == (more < 1):
                factors[index], more = factors[index] * taken, more / taken
        if more != 1:
            return None
    chosen, bias = Rescale(*factors), survey.ranges.get(operand(node, 2))  # type: ignore[arg-type]
    if bias is not None and bias.peak * chosen.factors[2] > bounds.ceiling:
        return None
    if not result.observed and not (any(fixed) and min(chosen.factors) >= _BOLDEST_GUESS):
        return None
    return chosen


def apply_rescale(model: ir.Model, node: ir.Node, rescale: Rescale) -> list[ir.Value]:
    """Scale a float32 product's operands and undo that after it. Return the new weights."""
    b, weights = Builder(model, before=node), []
    for index, (value, factor) in enumerate(zip(node.inputs, rescale.factors, strict=False)):
        if value is None or factor == 1:
            continue
        if (tensor := constant_tensor(value)) is None:
            node.replace_input_with(index, b.Mul(value, factor))
        else:
            weights.append(b.const(recast(tensor, FLOAT, factor), name=f"{name_of(value)}/scaled"))
            node.replace_input_with(index, weights[-1])
    if (factor := rescale.factors[2]) != 1:
        interpose(node.outputs[0], lambda small: Builder(model, after=node).Mul(small, 1 / factor))
    return weights


def _own_factor(found: Range, is_constant: bool, bounds: Bounds) -> float:
    if not (bounds.constant_trouble(found) if is_constant else bounds.trouble(found)):
        return 1.0
    return _power_of_two((bounds.ceiling / 2 if found.peak > 1 else 1) / found.peak)


def _factor_limits(found: Range, bounds: Bounds) -> tuple[float, float]:
    """Return the factors between which an operand keeps its digits, and its headroom."""
    least = 2 * _power_of_two(bounds.smallest * _SMALLEST_SCALED_RMS / max(found.rms, 1e-30))
    return least, _power_of_two(bounds.largest / (found.peak * HEADROOM))


def _power_of_two(at_most: float) -> float:
    return 2.0 ** math.floor(math.log2(at_most))
