"""Running what lies after a decision that no sample moves, such as an NMS that keeps nothing.

The source's operands are shifted until the decision makes choices. The result is handed the very
same operands, so no tie can fall otherwise, and the two have to agree on all that follows.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnxfit.errors import RunnerError
from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import operand, scalar
from onnxfit.graph.floats import FLOAT
from onnxfit.runtimes.session import Feed
from onnxfit.verify.decisions.find import Decision, Kind, float_operands
from onnxfit.verify.decisions.inspect import Inspector
from onnxfit.verify.decisions.pairs import Pair, pair_decisions
from onnxfit.verify.harness import Harness, Subject

_SIDE = "side of the shift"
_SCORES, _SCORE_THRESHOLD = 1, 4


def exercise(
    harness: Harness, subject: Subject, inspector: Inspector, idle: Collection[Decision]
) -> Iterator[tuple[Feed, Feed]]:
    """Yield the result's outputs and the source's, with the idle decisions shifted both ways."""
    source = harness.on_cpu(harness.original, "the source")
    leader, follower = harness.copy_of(source), harness.copy_of(subject)
    leader.graph.inputs.append(side := ir.Value(name=_SIDE, type=ir.TensorType(FLOAT)))
    following = pair_decisions(harness.decisions, follower)
    for decision, pair in pair_decisions(harness.decisions, leader).items():
        if decision in idle:
            pair = _shifted(leader, pair, side)
        if decision in idle or (
            decision in inspector.paired and decision.kind is not Kind.SATURATION
        ):
            pair.expose_operands(leader)
            following[decision].feed_operands(follower)
    feed = harness.samples[-1].steps()[0]
    with harness.open(source, leader) as first, harness.open(subject, follower) as second:
        for sign in (1, -1):
            try:
                (wanted,) = first.play([feed | {_SIDE: np.array(sign, np.float32)}])
            except RunnerError:  # The source itself cannot go on from such a choice.
                continue
            turned = {
                k: wanted[k].transpose(np.argsort(axes))
                for k, axes in inspector.axes.items()
                if k in wanted
            }
            try:
                (got,) = second.play([feed | wanted | turned])
            except RunnerError:
                got = {}
            yield got, wanted


def _shifted(model: ir.Model, pair: Pair, side: ir.Value) -> Pair:
    node, kind, b = pair.node, pair.decision.kind, Builder(model, before=pair.node)
    is_suppression = node.op_type == "NonMaxSuppression"
    old = pair.operands[_SCORES if is_suppression else 0]
    if kind is Kind.RANKING:
        new = b.Mul(old, side)
    elif kind is Kind.THRESHOLD and len(pair.operands) == 2:
        new = b.Add(_about_zero(b, b.Sub(*pair.operands), side), pair.operands[1])
    elif is_suppression or kind is Kind.SATURATION:
        limit = operand(node, _SCORE_THRESHOLD if is_suppression else 1)
        new = b.Add(_about_zero(b, old, side), scalar(limit) or 0.0)
    else:
        return pair
    pair.redirect(old, new)
    return Pair(pair.decision, node, float_operands(node))


def _about_zero(b: Builder, value: ir.Value, side: ir.Value) -> ir.Value:
    """Spread values over both signs, most of them on one side. A lone one lands on that side."""
    centred = b.Sub(value, b.ReduceMean(value, keepdims=0))
    deviation = b.Add(b.ReduceMean(b.Abs(centred), keepdims=0), 1e-30)
    return b.Add(b.Div(centred, deviation), b.Mul(side, 0.5))
