"""The patterns that ONNX Runtime runs as one kernel. A Cast inside one would break it apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor, scalar
from onnxfit.graph.kinds import VIEWS

_ANCHORS = frozenset({"LayerNormalization", "ReduceMean", "Erf", "Tanh", "Sigmoid", "Softmax"})
_MEMBERS = _ANCHORS | {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Where"}


@dataclass(frozen=True)
class Fusions:
    groups: Sequence[Sequence[ir.Node]] = ()
    """The nodes of each norm with its residual Add, of each activation, and of each Softmax."""
    masks: set[ir.Value] = field(default_factory=set)
    """A padding mask's huge constant and what holds it, which fused attention never computes."""


def find_fusions(nodes: Sequence[ir.Node]) -> Fusions:
    group_of: dict[ir.Node | None, list[ir.Node]] = {}
    for node in nodes:
        if node.op_type not in _MEMBERS or node.domain:
            continue
        computed = [value for value in node.inputs if value and constant_tensor(value) is None]
        if node.op_type in ("Add", "Where") and len(computed) > 1:
            # A residual stream or a mask is shared among layers, which it must not tie together.
            computed = [value for value in computed if len(value.uses()) == 1]
        group = group_of[node] = [node]
        for value in computed:
            if (other := group_of.get(value.producer(), group)) is not group:
                smaller, group = sorted((other, group), key=len)
                group += smaller
                group_of |= dict.fromkeys(smaller, group)
    groups = {id(group): group for group in group_of.values()}.values()
    anchored = [group for group in groups if any(node.op_type in _ANCHORS for node in group)]
    return Fusions(anchored, {value for node in nodes for value in _padding_mask(node)})


def _padding_mask(node: ir.Node) -> list[ir.Value]:
    """Match ``Softmax(scores + (1 - mask) * huge)``, where the mask is a model's input."""
    if node.op_type != "Mul" or (scalar(node.inputs[1]) or 0) >= 0 or node.inputs[0] is None:
        return []
    inverse = node.inputs[0].producer()
    if inverse is None or inverse.op_type != "Sub" or scalar(inverse.inputs[0]) != 1:
        return []
    mask = inverse.inputs[1]
    while mask and (maker := mask.producer()) and maker.op_type in VIEWS | {"Cast"}:
        mask = maker.inputs[0]
    sums = [user.outputs[0] for user in node.outputs[0].consumers() if user.op_type == "Add"]
    readers = [user.op_type for total in sums for user in total.consumers()]
    if not (mask and mask.is_graph_input()) or readers != ["Softmax"] * len(node.outputs[0].uses()):
        return []
    return [*filter(None, node.inputs[1:]), node.outputs[0], *sums]
