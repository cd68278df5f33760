"""Values whose smallest or largest cases matter, although a sample seldom holds those."""

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor, operand, scalar
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import COMPARISONS, MULTIPLIERS
from onnxfit.precision.analysis.ranges import HEADROOM, FloatLimits
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.rules.reasons import Reason, Reasons, Rule
from onnxfit.precision.rules.sums import STATISTICS, SUMS

_SINGULAR = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "Div": 1, "ReduceLogSum": 0}
"""The input at which an operator tells zero from nearly zero."""
_SATURATING = frozenset({"Sigmoid", "Softmax", "Tanh", "Exp"})
_SELECTING = COMPARISONS | {"ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression"}
_FILTER_BANK_SHARE = 0.25


def singular_operand(node: ir.Node) -> ir.Value | None:
    is_root = node.op_type == "Pow" and (scalar(node.inputs[1]) or 0) < 1
    value = operand(node, 0 if is_root else _SINGULAR.get(node.op_type))
    return value if tensor_type(value) == FLOAT and constant_tensor(value) is None else None


def guard_cones(survey: Survey, limits: FloatLimits) -> Reasons:
    """Follow each logarithm, root and divisor back for as long as it is a magnitude.

    A magnitude, such as a square, spans twice the decades of what it was made from. The way passes
    its epsilon or floor, which 16 bits would turn into zero.
    """
    reasons: Reasons = {}
    for node in survey.nodes:
        value, reason = singular_operand(node), STATISTICS
        if value is not None:
            bound = survey.bound(value)
            if bound.least >= limits.floor * HEADROOM and bound.peak <= limits.largest:
                continue
            reason = Reason(
                Rule.GUARD, f"values near zero matter to the {node.op_type} that they reach"
            )
        elif node.op_type in SUMS and _sums_squares(node):
            value = node.inputs[0] if node.op_type in ("ReduceMean", "ReduceSum") else None
        else:
            continue
        reasons[node], pending = reason, [value] if value else []
        while pending:
            maker = (current := pending.pop()).producer()
            if maker is None or maker in reasons:
                continue
            is_magnitude = survey.bound(current).is_magnitude
            if maker in survey.depths and not (
                is_magnitude and survey.share(maker) < _FILTER_BANK_SHARE
            ):
                continue
            reasons[maker], computed = reason, computed_floats(maker)
            if maker.op_type not in _SATURATING and not survey.ends_norm(maker):
                is_passed_on = not is_magnitude and len(computed) == 1
                pending += [v for v in computed if is_passed_on or survey.bound(v).is_magnitude]
    for norm in survey.norms:
        reasons |= {node: STATISTICS for node in norm.match.nodes() if node in reasons}
    return reasons


def saturated_scores(survey: Survey) -> Reasons:
    """Confident scores all round to 1, and a selection among them then goes by their order."""
    reason = Reason(Rule.SATURATED_SCORES, "scores that saturate here are selected among")
    selected: set[ir.Value] = set()
    for node in reversed(survey.nodes):
        is_passed = node.op_type not in MULTIPLIERS and not survey.ends_norm(node)
        if node.op_type in _SELECTING or (is_passed and not selected.isdisjoint(node.outputs)):
            selected.update(computed_floats(node))
    reasons: Reasons = {}
    for node in survey.nodes:
        if node.op_type in _SELECTING or not selected.isdisjoint(node.outputs):
            is_after = any(v.producer() in reasons and v in selected for v in computed_floats(node))
            if node.op_type in _SATURATING or (is_after and node.op_type not in MULTIPLIERS):
                reasons[node] = reason
    return reasons


def computed_floats(node: ir.Node) -> list[ir.Value]:
    floats = (value for value in node.inputs if value and tensor_type(value) == FLOAT)
    return [value for value in floats if constant_tensor(value) is None]


def _sums_squares(node: ir.Node) -> bool:
    source = node.inputs[0].producer() if node.inputs[0] else None
    if source is not None and source.op_type == "Mul":
        return source.inputs[0] is source.inputs[1]
    is_power = source is not None and source.op_type == "Pow" and scalar(source.inputs[1]) == 2
    return is_power or node.op_type in ("ReduceL2", "ReduceSumSquare")
