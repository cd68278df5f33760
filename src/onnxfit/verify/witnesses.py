"""Outputs that say little by themselves, and the values that speak for them.

A selection turns a near tie into a large difference, and a saturated activation turns a large
difference into none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOATS, tensor_type
from onnxfit.graph.kinds import MEASURERS, REARRANGERS, ROUNDERS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import read_values, with_nested
from onnxfit.graph.tensors import INLINE_BYTES, Array

_RANKINGS = frozenset({"NonMaxSuppression", "TopK", "NonZero", "Unique"})
ELEMENTWISE_CHOICES = frozenset(
    {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign"} | ROUNDERS
)
_THRESHOLDS = ELEMENTWISE_CHOICES | {
    *("ArgMax", "ArgMin", "Hardmax", "Multinomial", "Bernoulli", "DynamicQuantizeLinear")
}
_LIMITS = {
    "Sigmoid": (0, 1),
    "HardSigmoid": (0, 1),
    "Softmax": (0, 1),
    "Tanh": (-1, 1),
    "Relu": (0,),
    "Exp": (0,),
}
_SATURATION = 0.01
_TRANSPARENT = REARRANGERS | {"Cast", "QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class Witnesses:
    """What stands behind one output of the float32 model."""

    behind_selection: bool
    behind_ranking: bool
    """Its rows may come in another order, or in another number."""
    activation: ir.Node | None
    """Its last activation, if that one can saturate."""

    def is_saturated(self, expected: Array) -> bool:
        """Say whether all of an output lies at the limits of its last activation."""
        if self.activation is None or not isinstance(expected, np.ndarray) or not expected.size:
            return False
        limits = _LIMITS[self.activation.op_type]
        gaps = np.minimum.reduce([np.abs(expected.astype(np.float32) - at) for at in limits])
        if self.activation.op_type == "Sigmoid":  # A blank mask still has a few faint specks.
            return bool(np.sqrt(np.mean(np.square(gaps))) <= _SATURATION)
        # Small values out of Relu or Exp are a small signal, not a saturated one.
        return bool(gaps.max() <= (_SATURATION if len(limits) > 1 else 1e-6))


def find_witnesses(graph: ir.Graph) -> tuple[dict[str, Witnesses], list[ir.Node]]:
    """Return each output's witnesses, and the main graph's selections among computed floats."""
    signal = {value for value in graph.inputs if tensor_type(value) in FLOATS}
    selected, ranked, selections = set[ir.Value](), set[ir.Value](), []
    for node in graph:
        reads = read_values(node)
        inner = with_nested(node)
        if node.op_type not in MEASURERS and any(v in signal or _is_weight(v) for v in reads):
            signal.update(node.outputs)
            found = [each for each in inner if _is_selection(each)]
            selections += [node] if node in found else []
            selected.update(node.outputs if found else ())
            ranked.update(node.outputs if any(each.op_type in _RANKINGS for each in found) else ())
        for marked in (selected, ranked):
            if not marked.isdisjoint(reads):
                marked.update(node.outputs)
    witnesses = {
        name_of(port): Witnesses(port in selected, port in ranked, _last_activation(port))
        for port in graph.outputs
    }
    return witnesses, selections


def choices(node: ir.Node) -> Sequence[int]:
    """Return which outputs of a selection hold its choice."""
    named = [index for index, value in enumerate(node.outputs) if value.name]
    return [index for index in named if tensor_type(node.outputs[index]) not in FLOATS] or named


def _is_weight(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.dtype in FLOATS and tensor.nbytes > INLINE_BYTES


def _is_selection(node: ir.Node) -> bool:
    if not node.inputs or tensor_type(node.inputs[0]) not in FLOATS:
        return False
    if node.op_type == "Cast":
        result = tensor_type(node.outputs[0])
        return result is not None and not result.is_floating_point()
    if node.op_type == "QuantizeLinear":
        return node.outputs[0].is_graph_output()
    is_classifier = node.domain == "ai.onnx.ml" and node.op_type.endswith("Classifier")
    return is_classifier or node.op_type in _RANKINGS or node.op_type in _THRESHOLDS


def _last_activation(value: ir.Value | None) -> ir.Node | None:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in _LIMITS:
            return node
        value = node.inputs[0] if node.op_type in _TRANSPARENT else None
    return None
