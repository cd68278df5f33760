"""The table of lowerings.

A lowering takes a builder and a node, and returns the values that equal the node's outputs, or None
where it does not apply. It may use any operator: what the target lacks is lowered in turn. The
lowerings of one operator are tried in the order in which they are defined.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import setting
from onnxfit.passes.legalize.integer_ranges import is_whole

Lowered = ir.Value | Sequence[ir.Value | None] | None
Lowering = Callable[[Builder, ir.Node], Lowered]

LOWERINGS: dict[str, list[Lowering]] = {}
ERRORS: dict[Lowering, float] = {}
"""The largest error of each lowering in float32 arithmetic: none, but for an approximation."""


def lowers(*op_types: str, within: float = 0) -> Callable[[Lowering], Lowering]:
    """Enter a function in the table."""

    def register(lowering: Lowering) -> Lowering:
        for op_type in op_types:
            LOWERINGS.setdefault(op_type, []).append(lowering)
        ERRORS[lowering] = within
        return lowering

    return register


def given(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are not omitted."""
    return [value for value in node.inputs if value is not None]


def on_integers(node: ir.Node) -> bool:
    return is_whole(given(node)[0].dtype)


def reduction_settings(b: Builder, node: ir.Node) -> dict[str, Any]:
    names = ("axes", "keepdims", "noop_with_empty_axes")
    return {name: setting(b.model, node, name) for name in names}


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None, "only typed nodes are lowered"
    return value.dtype
