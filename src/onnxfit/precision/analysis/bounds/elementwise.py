"""Bounds of the operators that work element by element. Each takes its inputs' bounds."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, scalar
from onnxfit.graph.shapes import rank
from onnxfit.precision.analysis.bounds.bound import (
    UNBOUNDED,
    ZERO,
    Bound,
    absolute,
    add,
    multiply,
    negate,
    reciprocal,
    union,
)

Rule = Callable[..., Bound]

_DIP = 0.31
"""How far below zero a smooth relative of Relu goes: Mish the farthest but for HardSwish's 3/8."""


def _within(low: float, high: float) -> Rule:
    return lambda *_: Bound.between(low, high)


def _rising(function: Callable[..., np.ndarray]) -> Rule:
    return lambda _, x: x.through(function)


def _extreme(pick: np.ufunc) -> Rule:
    def rule(_: ir.Node, *bounds: Bound) -> Bound:
        lows, highs = ([getattr(each, end) for each in bounds] for end in ("low", "high"))
        return Bound.between(reduce(pick, lows), reduce(pick, highs))

    return rule


def _multiply(node: ir.Node, a: Bound, b: Bound) -> Bound:
    return absolute(a).through(np.square) if node.inputs[0] is node.inputs[1] else multiply(a, b)


def _power(node: ir.Node, x: Bound, _: Bound) -> Bound:
    exponent = scalar(node.inputs[1])
    if exponent is None or exponent <= 0:
        return Bound.between(0, math.inf) if x.is_magnitude else UNBOUNDED
    if exponent % 2 == 0:
        x = absolute(x)
    return x.through(lambda end: np.sign(end) * np.abs(end) ** exponent)


def _gated(dip: float) -> Rule:
    """``x`` times a gate between 0 and 1."""

    def rule(_: ir.Node, x: Bound, bias: Bound | None = None) -> Bound:
        x = add(x, bias) if bias else x
        ends = Bound.between(np.clip(x.low, -dip, 0), np.maximum(x.high, 0))
        return Bound(ends.low, ends.high, x.ball)

    return rule


def _leaky(node: ir.Node, x: Bound, slope: Bound | None = None) -> Bound:
    alpha = attribute(node, "alpha", 0.01)
    below = multiply(
        x.through(lambda end: np.minimum(end, 0)), slope or Bound.between(alpha, alpha)
    )
    return union([below, x.through(lambda end: np.maximum(end, 0))])


def _clip(node: ir.Node, x: Bound, least: Bound | None = None, most: Bound | None = None) -> Bound:
    least = least or Bound.between(*[attribute(node, "min", -math.inf)] * 2)
    most = most or Bound.between(*[attribute(node, "max", math.inf)] * 2)
    return _extreme(np.minimum)(node, _extreme(np.maximum)(node, x, least), most)


def _where(_: ir.Node, __: Bound, a: Bound, b: Bound) -> Bound:
    either = union([a, b])
    is_thinned = (a.sums_to_one and not b.peak) or (b.sums_to_one and not a.peak)
    return Bound(either.low, either.high, sums_to_one=is_thinned)


def _softmax(node: ir.Node, _: Bound) -> Bound:
    # Before opset 13 it covers all the axes from its own on, so a row adds up to less.
    axis = attribute(node, "axis", -1)
    is_last = axis in (-1, (rank(node.inputs[0]) or 0) - 1)
    return Bound(np.zeros(()), np.ones(()), sums_to_one=is_last)


ELEMENTWISE: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sum"), lambda _, *terms: reduce(add, terms)),
    "Sub": lambda _, a, b: add(a, negate(b)),
    "Mul": _multiply,
    "Div": lambda _, a, b: multiply(a, reciprocal(b)),
    "Pow": _power,
    "Neg": lambda _, x: negate(x),
    "Abs": lambda _, x: absolute(x),
    "Reciprocal": lambda _, x: reciprocal(x),
    "Max": _extreme(np.maximum),
    "Min": _extreme(np.minimum),
    "Mean": lambda _, *terms: union(terms),
    "Clip": _clip,
    "Where": _where,
    "Softmax": _softmax,
    "Exp": _rising(np.exp),
    "Log": _rising(lambda end: np.log(np.maximum(end, 0))),
    "Sqrt": _rising(lambda end: np.sqrt(np.maximum(end, 0))),
    "Softplus": _rising(lambda end: np.logaddexp(0, end)),
    "Sigmoid": _rising(lambda end: 1 / (1 + np.exp(-end))),
    "Tanh": _rising(np.tanh),
    "Atan": _rising(np.arctan),
    **dict.fromkeys(("Floor", "Ceil", "Round"), lambda _, x: add(x, Bound.between(-1, 1))),
    **dict.fromkeys(("Erf", "Sin", "Cos", "Softsign", "Sign"), _within(-1, 1)),
    **dict.fromkeys(("HardSigmoid", "Hardmax"), _within(0, 1)),
    "Relu": _gated(0),
    "HardSwish": _gated(3 / 8),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "Mish"), _gated(_DIP)),
    **dict.fromkeys(("Swish", "QuickGelu"), lambda _, x: multiply(x, Bound.between(0, 1))),
    **dict.fromkeys(("LeakyRelu", "PRelu"), _leaky),
    "Elu": lambda node, x: union([x, ZERO]) if abs(attribute(node, "alpha", 1)) <= 1 else UNBOUNDED,
}
