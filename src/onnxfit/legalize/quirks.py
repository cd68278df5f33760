"""What a target needs that is not a matter of operators and types. Its profile turns each on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant
from onnxfit.graph.edit import following, interpose
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.legalize.ranges import Ranges, is_whole
from onnxfit.legalize.retyping import INDEXING
from onnxfit.targets import Profile


@dataclass(frozen=True)
class Quirk:
    """How to find what trips a target, and how to cure it."""

    find: Callable[[ir.Model, Profile], Sequence[Any]]
    """Returns nodes or ports, and nothing unless the profile has this quirk."""
    cure: Callable[[ir.Model, Any], None]
    cause: str
    fix: str

    def apply(self, model: ir.Model, profile: Profile) -> bool:
        """Cure all that is found, and say whether anything was."""
        found = self.find(model, profile)
        for each in found:
            self.cure(model, each)
        return bool(found)


def _raw_bool_outputs(model: ir.Model, profile: Profile) -> list[ir.Value]:
    def is_raw(node: ir.Node | None) -> bool:
        if node is None or node.op_type == "Cast":
            return False
        compares = node.op_type in ("Equal", "Greater", "Less")
        return not compares or any(is_whole(value.dtype) for value in node.inputs if value)

    outputs = dict.fromkeys(model.graph.outputs) if profile.compares_bool_outputs else {}
    return [v for v in outputs if v.dtype == ir.DataType.BOOL and is_raw(v.producer())]


def _compare(model: ir.Model, output: ir.Value) -> None:
    b = following(model, output)
    interpose(output, lambda value: b.Greater(b.cast(value, ir.DataType.FLOAT), 0.5))


def _maybe_negative_indices(model: ir.Model, profile: Profile) -> list[ir.Node]:
    ranges = Ranges()
    return [
        node
        for node in ([] if profile.negative_indices else all_nodes(model.graph))
        if node.op_type in INDEXING and not node.domain and _extents(node) is not None
        if (indices := node.inputs[1]) is not None and ranges.of(indices).low < 0
    ]


def _count_from_front(model: ir.Model, node: ir.Node) -> None:
    b, indices, extents = Builder(model, before=node), node.inputs[1], _extents(node)
    if (known := constant(indices)) is not None:
        shifted = b.const((known % np.array(extents)).astype(known.dtype))
    else:
        minus_one_if_negative = b.Max(b.Min(indices, 0), -1)
        # The last Max changes no valid index, and shows to a later pass that none is negative.
        shifted = b.Max(b.Sub(indices, b.Mul(minus_one_if_negative, extents)), 0)
    node.replace_input_with(1, shifted)


def _extents(node: ir.Node) -> int | list[int] | None:
    """Return the sizes of the axes that a node indexes, if they are known."""
    sizes, index_sizes = static_shape(node.inputs[0]), dims(node.inputs[1])
    if not sizes or 0 in sizes:
        return None
    if not node.op_type.endswith("ND"):
        return sizes[int(attribute(node, "axis", 0))]
    depth = index_sizes[-1] if index_sizes else None
    return None if depth is None else list(sizes[attribute(node, "batch_dims", 0) :][:depth])


NEGATIVE_INDICES = Quirk(
    _maybe_negative_indices,
    _count_from_front,
    "reads negative indices wrongly",
    "counts them from the front",
)
BOOL_OUTPUTS = Quirk(
    _raw_bool_outputs, _compare, "gives a boolean output only from a float comparison", "adds one"
)
