"""The few lowerings that are not exact. The summary says where one was used."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.passes.legalize.lowerings.registry import Lowered, dtype_of, given, lowers

_SHORT_TURN = 6.28125
"""Nearly a turn, in so few bits that its multiples are exact."""
_SINE = (-1.83636540e-04, 8.30632524e-03, -1.66648284e-01, 9.99996616e-01)
_ERF = (3.22445014e-05, -4.1514135e-04, -4.96816427e-04, 1.02932925e-01, 1.12835817)
"""Odd polynomials, highest power first, fitted for the least largest error."""


@lowers("Sin", "Cos", within=2e-6)
def polynomial_sine(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    if dtype_of(x) == ir.DataType.DOUBLE:
        return None
    turns = b.Floor(b.Add(b.Mul(x, 1 / math.tau), 0.5))
    angle = b.Sub(b.Sub(x, b.Mul(turns, _SHORT_TURN)), b.Mul(turns, math.tau - _SHORT_TURN))
    if node.op_type == "Cos":
        angle = b.Sub(math.pi / 2, b.Max(angle, b.Neg(angle)))
    else:
        angle = b.Max(b.Min(angle, b.Sub(math.pi, angle)), b.Sub(-math.pi, angle))
    return _odd_polynomial(b, angle, _SINE)


@lowers("Erf", within=4e-6)
def polynomial_erf(b: Builder, node: ir.Node) -> Lowered:
    (x,) = given(node)
    if not dtype_of(x).is_floating_point() or dtype_of(x) == ir.DataType.DOUBLE:
        return None
    return b.Tanh(_odd_polynomial(b, b.Clip(x, min=-4, max=4), _ERF))


def _odd_polynomial(b: Builder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    square = b.Mul(x, x)
    total = b.Mul(square, coefficients[0])
    for coefficient in coefficients[1:-1]:
        total = b.Mul(b.Add(total, coefficient), square)
    return b.Mul(b.Add(total, coefficients[-1]), x)
