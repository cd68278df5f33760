"""Operators that are unsafe in 16 bits by themselves, most of them for what they add up."""

import math

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.shapes import dims
from onnxfit.precision.rules.reasons import Reason, Rule

SUMS = frozenset(
    {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd"}
    | {"ReduceLogSum", "ReduceLogSumExp", "CumSum", "GlobalAveragePool", "GlobalLpPool"}
)
_NORMS_WITHOUT_STASH = frozenset(
    {"InstanceNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"}
)
_SPECTRA = frozenset({"DFT", "STFT"})
_SHORT_SUM, _LONG_SOFTMAX = 64, 2048

STATISTICS = Reason(Rule.NORM_STATISTICS, "it computes the statistics of a norm")
_MANY_TERMS = Reason(Rule.LONG_SUM, "it adds up many terms")


def own_reason(node: ir.Node, narrow_sums: bool) -> Reason | None:
    kind = node.op_type
    if kind == "QuantizeLinear" or _is_between_quantizers(node):
        return Reason(
            Rule.QUANTIZED_GROUP, "it is part of a quantised group, which runs in integers"
        )
    if kind.startswith("Scatter") and attribute(node, "reduction", "none") != "none":
        return Reason(Rule.LONG_SUM, "it combines many terms, which ONNX Runtime cannot in 16 bits")
    if kind in _SPECTRA:
        return Reason(Rule.SPECTRUM, "a spectrum spans more decades than 16 bits do")
    if kind in ("CumSum", "ReduceProd") or (narrow_sums and kind in SUMS and _is_long(node)):
        return _MANY_TERMS
    if kind == "BatchNormalization" and attribute(node, "training_mode"):
        return STATISTICS
    if not narrow_sums:
        return None
    if kind in _NORMS_WITHOUT_STASH or (kind.endswith("Normalization") and _stashes_narrow(node)):
        return STATISTICS
    if kind == "AveragePool" and math.prod(attribute(node, "kernel_shape", ())) > _SHORT_SUM:
        return _MANY_TERMS
    if kind in ("Softmax", "LogSoftmax") and (sizes := dims(node.inputs[0])):
        axis = attribute(node, "axis", -1)
        if -len(sizes) <= axis < len(sizes) and (sizes[axis] or 0) > _LONG_SOFTMAX:
            return _MANY_TERMS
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
