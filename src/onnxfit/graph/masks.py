"""Attention masks: a huge penalty, and all that holds it on its way to a Softmax."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.floats import FLOATS
from onnxfit.graph.kinds import MEASURERS, MOVERS
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.tensors import chunks

PENALTY = -1000.0
"""A constant from here down hides a score, where a smaller one would only lower it."""

_CARRIERS = MOVERS | {"Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Cast", "Trilu", "Pad"}
_CARRIERS |= {"ConstantOfShape", "ScatterND", "ScatterElements"}


def is_penalty(value: ir.Value | None) -> bool:
    """Say whether a constant holds penalties, and nothing else but zeros and ones."""
    tensor = constant_tensor(value)
    return tensor is not None and _holds_penalties(tensor)


def find_masks(graph: ir.Graph) -> set[ir.Value]:
    """Return the penalties, and the values that may hold one."""
    found: set[ir.Value] = set()
    for node in all_nodes(graph):
        if node.op_type not in _CARRIERS or node.op_type in MEASURERS:
            continue
        if node.op_type != "Gather":  # A table of weights is not worth a look.
            found.update(value for value in node.inputs if value and is_penalty(value))
        fill = attribute(node, "value") if node.op_type == "ConstantOfShape" else None
        if not found.isdisjoint(node.inputs) or (fill is not None and _holds_penalties(fill)):
            found.update(value for value in node.outputs if value.dtype in FLOATS)
    return found


def _holds_penalties(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype not in FLOATS:
        return False
    has_any = False
    for chunk in chunks(tensor):
        is_huge = chunk <= PENALTY
        if not np.all(is_huge | (chunk == 0) | (chunk == 1)):
            return False
        has_any |= bool(is_huge.any())
    return has_any
