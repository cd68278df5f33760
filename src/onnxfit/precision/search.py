"""Widening what costs the most error, until a plan is within its tolerance."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxfit.graph.kinds import MOVERS
from onnxfit.graph.names import name_of
from onnxfit.precision.blame import blame_roundings
from onnxfit.precision.meaning import Reasons
from onnxfit.precision.plan import Plan, Planner
from onnxfit.verify.bench import Bench
from onnxfit.verify.judge import Verdict
from onnxfit.verify.trace import Tracer

MARGIN = 0.5
"""The share of the tolerance that the samples may use, as users' inputs differ from them."""

_AIM = 0.8 * MARGIN
_LEAST_SHARES = (0, 0, 0.01, 0.03, 0.06, 0.12, 0.25, 0.5, 1)
"""Of what is still narrow, by round. The estimates may mislead, and this ends the search anyway."""
_NODE_COST = 0.002
"""What widening any node costs in casts, as a share of the model's multiplying."""


def search(
    planner: Planner,
    bench: Bench,
    plan: Plan,
    verdict: Verdict,
    evaluate: Callable[[Plan], Verdict],
    progress: Callable[[str], None],
) -> Plan | None:
    """Improve on a plan that got this verdict. Return None if no narrowing meets the tolerance."""
    widened: Reasons = {}
    wide_weights: set[ir.Value] = set()
    sizes = {name_of(value): found.size for value, found in planner.survey.ranges.items()}
    fallback, tracer = plan if verdict.excess <= 1 else None, None
    for number, least_share in enumerate(_LEAST_SHARES, 1):
        progress(f"searching, round {number}: the error is {verdict.excess:.2g} of the tolerance")
        sample = verdict.worst[1].worst_sample
        assert sample is not None
        if tracer is None or tracer.sample != sample:
            tracer = Tracer(bench, sample, sizes)
        failing = {
            k: min(f.excess, 1e3) ** 2 for k, f in verdict.findings.items() if f.excess > _AIM
        }
        errors = tracer.errors(verdict.subject)
        real_sums = planner.profile.narrow_sums and verdict.subject.is_device
        blame = blame_roundings(
            planner.survey, plan, tracer.truth, errors, failing, real_sums=real_sums
        )
        needed = 1 - (_AIM / verdict.excess) ** 2 if math.isfinite(verdict.excess) else 0.5
        for value in _culprits(planner, plan, blame, needed, least_share):
            widened |= dict.fromkeys(_holders(value), "rounding here costs too much accuracy")
            wide_weights.add(value)
        had_products, plan = bool(plan.narrow_share), planner.plan(widened, wide_weights)
        if not (plan.narrow or plan.stored) or (
            fallback and had_products and not plan.narrow_share
        ):
            break  # A margin is not worth all of the gain.
        verdict = evaluate(plan)
        if verdict.excess <= MARGIN:
            return plan
        if verdict.excess <= 1 and (fallback is None or _keeps_most(plan, fallback)):
            fallback = plan
    return fallback


def _keeps_most(plan: Plan, earlier: Plan) -> bool:
    return (plan.narrow_share or 0) >= 0.8 * (earlier.narrow_share or 0)


def _culprits(
    planner: Planner, plan: Plan, blame: Mapping[ir.Value, float], needed: float, least_share: float
) -> list[ir.Value]:
    """Take the roundings with the most blame for their cost, until they account for enough."""
    survey = planner.survey
    all_work = sum(survey.work.values()) or 1.0
    all_weights = sum(survey.ranges[v].size for v in blame if v.const_value is not None) or 1.0

    def cost(value: ir.Value) -> float:
        nodes = [node for node in _holders(value) if node.name in plan.narrow]
        storage = survey.ranges[value].size / all_weights if value.const_value is not None else 0
        return _NODE_COST + storage + sum(survey.work.get(node, 0.0) for node in nodes) / all_work

    ranked = sorted(blame, key=lambda value: -(blame[value] + 1e-12) / cost(value))
    # The last of the blame is spread too thin to trust, so a round takes most of it at most.
    needed = min(needed, 0.95) * sum(blame.values())
    chosen: list[ir.Value] = []
    for value in ranked:
        if needed <= 0 and len(chosen) >= max(1, least_share * len(ranked)):
            break
        chosen.append(value)
        needed -= blame[value]
    return chosen


def _holders(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that have to be wide for a value never to be rounded."""
    nodes = dict.fromkeys(filter(None, [value.producer()]))
    pending = [value]
    while pending:
        for user in pending.pop().consumers():
            if user not in nodes:
                nodes[user] = None
                pending += user.outputs if user.op_type in MOVERS else ()
    return list(nodes)
