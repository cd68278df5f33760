"""Which roundings an output's error comes from, judged from one trace of errors along the graph.

Independent errors add in their squares. So the error of a value splits into its own rounding and
what its inputs brought, and an output's error can be handed back through the graph in those shares.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph.kinds import MEASURERS, MOVERS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.tensors import Array
from onnxfit.precision.analysis.ranges import bounds_of
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.plan import Plan
from onnxfit.verify.compare import relative_error

_ADDERS = frozenset({"Add", "Sub", "Sum", "Concat", "Where", "Max", "Min"})
_BROKEN = 1e3
"""Stands for the error of a value that overflowed."""


def blame_roundings(
    survey: Survey,
    plan: Plan,
    truth: Mapping[str, Array],
    errors: Mapping[str, float],
    failing: Mapping[str, float],
    *,
    real_sums: bool,
) -> dict[ir.Value, float]:
    """Return each 16-bit value's or weight's share of the failing outputs' squared error.

    ``real_sums`` says that the errors come from a device that accumulates in 16 bits.
    """
    nodes = _bodies_first(survey.model.graph)
    own = {v: _own_error(survey, plan, v, truth, real_sums) for v in rounded_values(survey, plan)}
    total = dict(own)
    for node in nodes:
        brought = max((total.get(value, 0.0) for value in _sources(node)), default=0.0)
        for value in node.outputs:
            error = min(errors.get(name_of(value), brought), _BROKEN)
            total[value] = max(error, own.get(value, 0.0))
    scale = sum(failing.values())
    flow = {v: failing[name_of(v)] / scale for v in survey.model.graph.outputs if v.name in failing}
    blame: dict[ir.Value, float] = {}

    def settle(value: ir.Value, brought: float) -> float:
        """Keep a value's own share of what flows to it, and return the rest."""
        share, error = flow.pop(value, 0.0), total.get(value, 0.0)
        if value in own and error:
            is_origin = not brought or (error >= _BROKEN and brought < 1)
            blame[value] = share if is_origin else share * (own[value] / error) ** 2
        return share - blame.get(value, 0.0)

    for node in reversed(nodes):
        weights = {value: total.get(value, 0.0) for value in _sources(node)}
        rest = sum(settle(value, max(weights.values(), default=0.0)) for value in node.outputs)
        if node.op_type in _ADDERS:  # There it is the absolute error that counts.
            weights = {
                v: e * min(survey.ranges[v].rms, 1e9)
                for v, e in weights.items()
                if v in survey.ranges
            }
        if rest and (squares := sum(weight**2 for weight in weights.values())) > 0:
            for value, weight in weights.items():
                flow[value] = flow.get(value, 0.0) + rest * weight**2 / squares
    for value in list(flow):
        settle(value, 0.0)
    return {value: blame.get(value, 0.0) for value in own}


def rounded_values(survey: Survey, plan: Plan) -> list[ir.Value]:
    """Return the values and weights that a plan rounds, leaving out mere copies of such."""
    found: dict[ir.Value, None] = {}
    copies = set[ir.Value]()
    for node in survey.nodes:
        found |= dict.fromkeys(v for v in node.inputs if v is not None and v.name in plan.stored)
        if slots := plan.narrow.get(name_of(node)):
            found |= dict.fromkeys(filter(None, (node.inputs[i] for i in sorted(slots.inputs))))
            made = [node.outputs[index] for index in sorted(slots.outputs)]
            found |= dict.fromkeys(made)
            copies.update(made if node.op_type in MOVERS else ())
    return [value for value in found if value not in copies]


def _own_error(
    survey: Survey, plan: Plan, value: ir.Value, truth: Mapping[str, Array], real_sums: bool
) -> float:
    error, node = bounds_of(plan.dtype).step, value.producer()
    exact = truth.get(name_of(value))
    if exact is None and value.const_value is not None and value.const_value.size <= 4096:
        exact = value.const_value.numpy()
    if exact is not None and not (node and node.name in plan.rescaled):
        with np.errstate(over="ignore"):
            error = min(relative_error(exact.astype(plan.dtype.numpy()), exact), _BROKEN)
    if real_sums and node in survey.depths and node is not None and node.name in plan.narrow:
        error *= math.sqrt(1 + survey.depths[node] / 2)
    return error


def _sources(node: ir.Node) -> list[ir.Value]:
    if node.op_type in MEASURERS:
        return []
    results = [value for body in subgraphs(node) for value in body.outputs]
    return [*filter(None, node.inputs), *results]


def _bodies_first(graph: ir.Graph) -> list[ir.Node]:
    nodes = []
    for node in graph:
        for body in subgraphs(node):
            nodes += _bodies_first(body)
        nodes.append(node)
    return nodes
