"""What has no scale that a sample could show stays float32, until the graph gives it one.

Such a stretch starts at a raw input, a position, a mask, a sum of any length or a guarded
reciprocal. It ends at a layer, a norm, a logarithm, or an operator that bounds its own result.
"""

import math
from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import MEASURERS, MOVERS
from onnxfit.graph.masks import PENALTY
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.shapes import dims
from onnxfit.precision.analysis.ranges import FloatLimits
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.rules.guards import computed_floats, singular_operand
from onnxfit.precision.rules.reasons import Reason, Reasons, Rule
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.scales import hides_scaling
from onnxfit.samples.inputs import InputSpec

_INPUT = Reason(Rule.UNSCALED_INPUT, "it works on an input that the graph has not yet scaled")
_POSITION = Reason(Rule.POSITION, "it works on positions, counts or ids, which have no limit")
_MASK = Reason(Rule.MASK, "it holds a mask on its way to a Softmax")
_SUM = Reason(Rule.UNDIVIDED_SUM, "it holds a sum over a dynamic axis that is not yet divided")
_RECIPROCAL = Reason(Rule.GUARD, "it holds a reciprocal that only an epsilon limits")
_LARGE = Reason(Rule.LARGE_BOUND, "its weights let it pass the type's range on some input")

_CHEAP_SHARE = 0.05
"""Of the MACs, what the first layers after such stretches may take in all to stay float32."""
_MOST_ON_SUSPICION = 0.8
"""A layer that is nearly the whole model is widened only if the scale that it implies hurts it."""
_GROWING = frozenset({"ReduceSum", "ReduceL1", "ReduceSumSquare", "CumSum", "ReduceProd"})
_KNOBS = (Kind.FLAG, Kind.CACHE_SWITCH, Kind.SETTING, Kind.BOUNDED)
_ATTENTION_REACH = 5


def unscaled_stretches(
    survey: Survey, limits: FloatLimits, narrow_inputs: Collection[str]
) -> Reasons:
    walk = _Walk(survey, limits)
    specs = {spec.name: spec for spec in survey.inputs if spec.name not in narrow_inputs}
    for value in survey.model.graph.inputs:
        if value.name in specs:
            walk.start_at(value, specs[value.name or ""])
    for node in survey.nodes:
        if node.op_type not in MEASURERS:
            walk.visit(node)
    return walk.with_movers()


class _Walk:
    def __init__(self, survey: Survey, limits: FloatLimits) -> None:
        self._survey, self._limits, self._spent = survey, limits, 0.0
        self._unscaled: dict[ir.Value, Reason] = dict.fromkeys(survey.masks, _MASK)
        self._tame: set[ir.Value] = set()
        """Integers that are known to be flags or masks."""
        self._layer_ready: set[ir.Value] = set()
        """Unscaled values that a layer may read in 16 bits: pixels, and what a layer has made."""
        self._reasons: Reasons = {}

    def start_at(self, value: ir.Value, spec: InputSpec) -> None:
        role, count = spec.role, math.prod(axis.declared or math.inf for axis in spec.axes)
        if role.kind is Kind.MASK and min(role.low, role.high) <= PENALTY:
            self._unscaled[value] = _MASK
        elif role.kind is Kind.MASK or (role.kind in _KNOBS and count <= 4):
            self._tame.add(value)
        elif not (spec.is_memory or spec.has_default or spec.name in self._survey.state):
            self._unscaled.update({value: _INPUT} if spec.dtype == FLOAT else {})
            self._layer_ready.update([value] if role.kind is Kind.IMAGE else ())

    def visit(self, node: ir.Node) -> None:
        survey, unscaled = self._survey, self._unscaled
        if node.inputs and node.op_type in MOVERS | {"Cast"}:
            for marked in (self._tame, self._layer_ready):
                marked.update(node.outputs if node.inputs[0] in marked else ())
        read = [value for value in node.inputs if value in unscaled and value is not None]
        results = [value for value in node.outputs if tensor_type(value) == FLOAT]
        if node in survey.depths:
            if (reason := self._layer_reason(node, read)) is not None:
                self._reasons[node] = reason
                unscaled.update(dict.fromkeys(results, reason))
                self._layer_ready.update(results)
        elif read and not subgraphs(node):
            if node.op_type not in MOVERS:
                self._reasons[node] = unscaled[read[0]]
            if (reason := self._passed_on(node, read)) is not None:
                unscaled.update(dict.fromkeys(results, reason))
                self._layer_ready.update(results if self._layer_ready.issuperset(read) else ())
        if results and results[0] not in unscaled and (reason := self._origin(node)) is not None:
            unscaled.update(dict.fromkeys(results, reason))
            self._layer_ready.update(results if reason is _LARGE else ())
            self._reasons.update({} if node in survey.depths else {node: reason})
        for body in subgraphs(node):  # What a body hands out is not followed.
            self._layer_ready.update(body.outputs)

    def with_movers(self) -> Reasons:
        """A mover rounds what passes it, so add those on the way to arithmetic or to an output."""
        needed = {v for v in self._survey.model.graph.outputs if self._unscaled.get(v) is _POSITION}
        for node in reversed(self._survey.nodes):
            if node.op_type in MOVERS and (
                value := next((v for v in node.outputs if v in needed), None)
            ):
                self._reasons[node] = self._unscaled[value]
            if node in self._reasons:
                needed.update(value for value in node.inputs if value and value in self._unscaled)
        return self._reasons

    def _origin(self, node: ir.Node) -> Reason | None:
        survey, result = self._survey, node.outputs[0]
        peak = survey.bound(result).peak
        if node.op_type == "Range" or (
            node.op_type == "Cast" and tensor_type(node.inputs[0]) != FLOAT
        ):
            is_small = peak <= self._limits.whole or node.inputs[0] in self._tame
            return None if is_small else _POSITION
        if peak <= self._limits.largest:
            return None
        if node.op_type in _GROWING and _sums_dynamic_axis(node):
            return _SUM
        if singular_operand(node) is not None and node.op_type not in ("Log", "Sqrt"):
            return _RECIPROCAL if len(computed_floats(node)) == 1 else None
        return _LARGE if result in survey.provable else None

    def _passed_on(self, node: ir.Node, read: list[ir.Value]) -> Reason | None:
        survey, reasons = self._survey, [self._unscaled[value] for value in read]
        result = node.outputs[0]
        if result in survey.masks:
            return _MASK
        is_bounded = (
            node.op_type not in MOVERS and survey.bound(result).peak <= self._limits.largest
        )
        if is_bounded or node.op_type == "Log" or survey.ends_norm(node):
            return None
        if node.op_type == "Div":
            numerator = self._unscaled.get(node.inputs[0]) if node.inputs[0] else None
            return None if numerator is _SUM and len(computed_floats(node)) > 1 else numerator
        is_divided = node.op_type == "Mul" and len(computed_floats(node)) > 1
        return None if is_divided and _RECIPROCAL in reasons else reasons[0]

    def _layer_reason(self, node: ir.Node, read: list[ir.Value]) -> Reason | None:
        survey = self._survey
        if node.op_type in ("MatMul", "Einsum") and len(computed_floats(node)) > 1:
            is_sum = node.op_type == "MatMul" and _contracts_dynamic_axis(node)
            if is_sum or any(self._unscaled[value] is _SUM for value in read):
                return _SUM
        for value in (value for value in read if value not in self._layer_ready):
            is_input = self._unscaled[value] is _INPUT and survey.share(node) <= _MOST_ON_SUSPICION
            if is_input and hides_scaling(node, self._limits.ceiling):
                return _INPUT
            layers = [user for user in value.consumers() if user in survey.depths]
            if (
                self._spent + sum(survey.share(n) for n in layers if n not in self._reasons)
                <= _CHEAP_SHARE
            ):
                self._spent += survey.share(node)
                return self._unscaled[value]
        return None


def _sums_dynamic_axis(node: ir.Node) -> bool:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    if before is None or after is None:
        return False
    return None in before if node.op_type == "CumSum" else before.count(None) > after.count(None)


def _contracts_dynamic_axis(node: ir.Node) -> bool:
    """Attention does too, but its weights add up to one. Its scores' axis may only seem dynamic."""
    left, right = map(dims, node.inputs[:2])
    if not left or not right or left[-1] or right[-2:][0]:
        return False
    before = _meets_softmax(
        node, lambda each: (value.producer() for value in computed_floats(each))
    )
    return not (before or _meets_softmax(node, lambda each: each.outputs[0].consumers()))


def _meets_softmax(node: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node | None]]) -> bool:
    front = {node}
    for _ in range(_ATTENTION_REACH):
        front = {
            other for each in front for other in step(each) if other and other.op_type != "MatMul"
        }
        if any(other.op_type == "Softmax" for other in front):
            return True
    return False
