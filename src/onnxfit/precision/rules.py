"""Rules that need no data: what a value is used for can call for all of its digits."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor, operand, scalar
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import MEASURERS, MULTIPLIERS, ROUNDERS
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import read_values, subgraphs
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.slots import EXACT_INPUTS

Reasons = dict[ir.Node, str]

_PURPOSES = {
    **dict.fromkeys((*ROUNDERS, "Range", "Mod", "Equal"), "a whole number"),
    **dict.fromkeys(("Sin", "Cos", "Tan", "AffineGrid"), "a phase or a coordinate"),
    "NonMaxSuppression": "a coordinate",
}
_SIZE_INPUTS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Loop": (0,),
    "Resize": (1, 2, 3),
    **dict.fromkeys(("Expand", "Reshape", "Tile", "Pad", "Split", "TopK", "Upsample"), (1,)),
    "Slice": (1, 2),
}
_SUMS = frozenset(
    {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd"}
    | {"ReduceLogSum", "ReduceLogSumExp", "CumSum", "GlobalAveragePool", "GlobalLpPool"}
)
_NORMS_WITHOUT_STASH = frozenset(
    {"InstanceNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"}
)
_SPECTRA = frozenset({"DFT", "STFT"})
_SHORT_SUM, _LONG_SOFTMAX, _TINY_PRODUCT = 64, 2048, 4
_NEAR_ZERO, _SMALL_VALUE_REACH = 1e-3, 4


def wide_by_meaning(
    survey: Survey, narrow_sums: bool, fused: Collection[ir.Node]
) -> tuple[Reasons, set[ir.Value]]:
    """Return the nodes that stay float32 whatever the data, and the weights that stay with them.

    The ``fused`` nodes run inside kernels that look after their own statistics.
    """
    reasons: Reasons = {}
    for node in survey.nodes:
        if node.op_type in _SUMS and _sums_squares(node):
            statistic = "it computes the statistics of a norm"
            reasons |= dict.fromkeys(_statistic_chain(node), statistic)
        elif reason := _own_reason(node, narrow_sums):
            reasons.setdefault(node, reason)
    _guard_small_values(survey, reasons)
    reasons = {node: reason for node, reason in reasons.items() if node not in fused}
    exact = _exact_cones(survey)
    weights = {value for node in exact for value in node.inputs if value is not None}
    return reasons | exact, weights


def _own_reason(node: ir.Node, narrow_sums: bool) -> str | None:
    kind = node.op_type
    if kind == "QuantizeLinear" or _is_between_quantizers(node):
        return "it is part of a quantised group, which runs in integers"
    if kind.startswith("Scatter") and attribute(node, "reduction", "none") != "none":
        return "it combines many terms, which ONNX Runtime cannot do in 16 bits"
    if kind in _SPECTRA:
        return "a spectrum spans more decades than 16 bits do"
    if kind in ("CumSum", "ReduceProd") or (narrow_sums and kind in _SUMS and _is_long(node)):
        return "it adds up many terms"
    if kind == "BatchNormalization" and attribute(node, "training_mode"):
        return "it computes the statistics of a norm"
    if not narrow_sums:
        return None
    if kind in _NORMS_WITHOUT_STASH or (kind.endswith("Normalization") and _stashes_narrow(node)):
        return "it computes the statistics of a norm"
    if kind == "AveragePool" and math.prod(attribute(node, "kernel_shape", ())) > _SHORT_SUM:
        return "it adds up many terms"
    if kind in ("Softmax", "LogSoftmax") and (sizes := dims(node.inputs[0])):
        axis = attribute(node, "axis", -1)
        if -len(sizes) <= axis < len(sizes) and (sizes[axis] or 0) > _LONG_SOFTMAX:
            return "it adds up many terms"
    return None


def _stashes_narrow(node: ir.Node) -> bool:
    return bool(attribute(node, "stash_type", int(FLOAT)) != int(FLOAT))


def _is_between_quantizers(node: ir.Node) -> bool:
    first = operand(node, 0)
    if (
        first is None
        or (source := first.producer()) is None
        or source.op_type != "DequantizeLinear"
    ):
        return False
    users = [user for value in node.outputs for user in value.consumers()]
    if len(users) == 1 and users[0].op_type in ("Relu", "Clip"):
        users = list(users[0].outputs[0].consumers())
    return bool(users) and all(user.op_type == "QuantizeLinear" for user in users)


def _is_long(node: ir.Node) -> bool:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    if before is None or after is None or before.count(None) != after.count(None):
        return True
    known = (math.prod(size for size in sizes if size) for sizes in (before, after))
    return next(known) > _SHORT_SUM * next(known)


def _is_square(node: ir.Node | None) -> bool:
    if node is None or node.op_type not in ("Pow", "Mul"):
        return False
    return (
        node.inputs[0] is node.inputs[1] if node.op_type == "Mul" else scalar(node.inputs[1]) == 2
    )


def _sums_squares(node: ir.Node) -> bool:
    source = node.inputs[0].producer() if node.inputs[0] else None
    return node.op_type in ("ReduceL2", "ReduceSumSquare") or _is_square(source)


def _statistic_chain(total: ir.Node) -> Iterator[ir.Node]:
    """Yield the squares, their sum, and all that follows up to where it meets the data again."""
    source = total.inputs[0].producer() if total.inputs[0] else None
    if source is not None and _is_square(source):
        yield source
    pending = [total]
    while pending:
        yield (node := pending.pop())
        computed = [value for value in _floats(node) if constant_tensor(value) is None]
        if node.op_type != "Log" and len(computed) <= 1:
            users = (user for value in node.outputs for user in value.consumers())
            pending += [u for u in users if u.op_type not in MULTIPLIERS and u.op_type not in _SUMS]


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and tensor_type(value) == FLOAT]


def _guard_small_values(survey: Survey, reasons: Reasons) -> None:
    """A logarithm or a division turns a value that underflowed into an infinite one."""
    for node in survey.nodes:
        index = {"Log": 0, "Reciprocal": 0, "Div": 1}.get(node.op_type)
        value = operand(node, index)
        if value is None or value not in survey.ranges or value.const_value is not None:
            continue
        found = survey.ranges[value]
        if found.low > _NEAR_ZERO or found.high < -_NEAR_ZERO:
            continue
        reason = f"values near zero matter to the {node.op_type} that they reach"
        reasons.setdefault(node, reason)
        front = [value]
        for _ in range(_SMALL_VALUE_REACH):
            makers = [m for v in front if (m := v.producer()) and m.op_type not in MULTIPLIERS]
            for maker in makers:
                reasons.setdefault(maker, reason)
            keeps_scale = [m for m in makers if m.op_type not in ("Softmax", "Sigmoid", "Exp")]
            front = [each for maker in keeps_scale for each in _floats(maker)]


def _exact_cones(survey: Survey) -> Reasons:
    """Follow each exact use back to the learned layers, or through them if no error is small."""
    uses = list(_exact_uses(survey))
    shallow, sizing = _cone(survey, uses, through_layers=False), _deciding_sizes(survey.nodes)
    waves = _cone(survey, [u for u in uses if u[0].op_type in ("Sin", "Cos")], through_layers=False)
    sums = [(node, _floats(node), "", True) for node in waves if node.op_type == "CumSum"]
    deep: Reasons = {}
    for reason, origins in (
        ("it sets a frequency, whose error adds up in the phase", sums),
        ("it decides a size, which one rounding could change", [u for u in uses if u[0] in sizing]),
    ):
        cone = _cone(survey, origins, through_layers=True)
        # If that is the model's whole job, it is left to the search to see whether it holds.
        if not survey.work or any(node not in cone for node in survey.work):
            deep |= dict.fromkeys(cone, reason)
    return deep | shallow


def _exact_uses(survey: Survey) -> Iterator[tuple[ir.Node, Sequence[ir.Value], str, bool]]:
    """Yield each node, what it needs exact, what for, and whether the node itself stays wide."""
    for node in survey.nodes:
        result = tensor_type(node.outputs[0]) if node.outputs else None
        to_integer = node.op_type == "Cast" and result is not None and result.is_integer()
        to_integer |= node.meta.get("whole_numbers", False)  # The legaliser made integers floats.
        if purpose := "a whole number" if to_integer else _PURPOSES.get(node.op_type):
            if floats := _floats(node):
                yield node, floats, purpose, True
        elif node.op_type in EXACT_INPUTS and (schema := schema_of(survey.model, node)):
            for name in EXACT_INPUTS[node.op_type]:
                index = schema.position(name)
                if index is None or (value := operand(node, index)) not in _floats(node):
                    continue
                assert value is not None
                shared = schema.input(index).parameter == schema.input(0).parameter
                if static_shape(value) != (0,):
                    yield node, [value], f"the {name} of {node.op_type}", shared


def _deciding_sizes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes whose values, not merely whose shapes, decide the size of something."""
    needed, found = set[ir.Value](), set[ir.Node]()
    for node in reversed(nodes):
        sizes = [operand(node, index) for index in _SIZE_INPUTS.get(node.op_type, ())]
        needed.update(filter(None, sizes))
        if any(tensor_type(value) == FLOAT for value in sizes):
            found.add(node)
        if node.op_type not in MEASURERS and not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(filter(None, node.inputs))
    return found


def _cone(
    survey: Survey,
    uses: Iterable[tuple[ir.Node, Sequence[ir.Value], str, bool]],
    *,
    through_layers: bool,
) -> Reasons:
    reasons: Reasons = {}
    for user, values, purpose, itself in uses:
        reason, pending = f"it computes {purpose}", list(values)
        if itself:
            reasons.setdefault(user, f"it needs every digit of {purpose}")
        while pending:
            node = pending.pop().producer()
            if node is None or node in reasons or not (through_layers or _passes(survey, node)):
                continue
            reasons[node] = reason
            pending += [v for v in read_values(node) if tensor_type(v) == FLOAT]
            for body in subgraphs(node):
                pending += [value for value in body.outputs if tensor_type(value) == FLOAT]
    return reasons


def _passes(survey: Survey, node: ir.Node) -> bool:
    """Say whether exactness reaches back through a node. A learned layer's result is inexact."""
    if node.op_type in MULTIPLIERS:
        return survey.depths.get(node, math.inf) <= _TINY_PRODUCT
    return not (node.op_type.endswith("Normalization") or node.op_type == "Softmax")
