"""Keep a Resize with ``axes`` loadable by ONNX Runtime.

Its optimiser moves a Transpose between channels first and last through a Resize, permutes the
sizes as if they covered every axis, and then refuses the model. It does so where another Transpose
follows, and it puts Transposes of its own around integer convolutions.
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import infer_outputs, rank
from onnxfit.passes.rewrite import first, is_private, kind, rename, set_input, set_setting
from onnxfit.passes.simplify.layout.handlers import data_inputs, movable_rank
from onnxfit.passes.simplify.layout.transposes import inverse, permutation
from onnxfit.passes.simplify.resize import SCALES, SIZES, is_cropping, scales_for_sizes

_RANK = 4
_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_CHANNELS_OUTERMOST = (3, 0, 1, 2)
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def protect_resizes(model: ir.Model) -> bool:
    """Put each Resize at risk out of the optimiser's reach, or else let it cover all axes."""
    nodes = all_nodes(model.graph)
    resizes = [node for node in nodes if kind(node) == "Resize" and "axes" in node.attributes]
    reached = _reached_by_transposes(nodes) if resizes else ()
    at_risk = [
        n for n in resizes if n in reached and rank(first(n)) == _RANK and not is_cropping(n)
    ]
    for node in at_risk:
        if not _disguise_transposes(model, node):
            _cover_all_axes(model, node)
    return bool(at_risk)


def _reached_by_transposes(nodes: list[ir.Node]) -> set[ir.Node]:
    """Return the nodes that a Transpose can pass on its way to another, or from integers."""
    movable = [node for node in nodes if movable_rank(node)]
    after: set[ir.Node | None] = {n for n in nodes if permutation(n) in (_TO_FIRST, _TO_LAST)}
    before: set[ir.Node | None] = {node for node in nodes if kind(node) == "Transpose"}
    quantized: set[ir.Node | None] = set()
    for node in movable:
        sources = [value.producer() for value in data_inputs(node)]
        if not after.isdisjoint(sources):
            after.add(node)
        # Bytes that come from an input are pixels, and bytes that a node made may be quantised.
        integers = any(sources) and first(node).dtype in _BYTES and node.op_type != "Cast"
        if integers or not quantized.isdisjoint(sources):
            quantized.add(node)
    for node in reversed(movable):
        if not before.isdisjoint(node.successors()):
            before.add(node)
    return {node for node in movable if node in quantized or (node in after and node in before)}


def _disguise_transposes(model: ir.Model, node: ir.Node) -> bool:
    """Swap batch and channels between the two Transposes of a Resize, if it has such a pair."""
    inner, output = first(node).producer(), node.outputs[0]
    if inner is None or permutation(inner) != _TO_FIRST or not is_private(first(node)):
        return False
    if not is_private(output) or permutation(outer := output.consumers()[0]) != _TO_LAST:
        return False
    if any(axis % _RANK < 2 for axis in attribute(node, "axes")) or output.dtype in _BYTES:
        return False
    set_setting(model, inner, "perm", _CHANNELS_OUTERMOST)
    set_setting(model, outer, "perm", inverse(_CHANNELS_OUTERMOST))
    for changed in (inner, node):
        infer_outputs(model, changed)
        rename(model, changed.outputs[0], "swapped")
    return True


def _cover_all_axes(model: ir.Model, node: ir.Node) -> None:
    builder = Builder(model, before=node)
    axes = [axis % _RANK for axis in attribute(node, "axes")]
    target = operand(node, SIZES)
    scales = scales_for_sizes(node, exact=False) if target else constant(operand(node, SCALES))
    if scales is not None:
        spread = np.ones(_RANK, np.float32)
        spread[axes] = scales
        set_input(node, SCALES, builder.const(spread))
        set_input(node, SIZES, None)
    elif target is not None and "keep_aspect_ratio_policy" not in node.attributes:
        shape = builder.Shape(first(node))
        set_input(node, SIZES, builder.ScatterElements(shape, np.array(axes, np.int64), target))
    else:
        return
    del node.attributes["axes"]
