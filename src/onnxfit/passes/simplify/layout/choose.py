"""Remove Transposes by letting the nodes between them work in another layout.

Conv -> Transpose -> Add -> Relu -> Transpose -> Conv   becomes   Conv -> Add -> Relu -> Conv
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import following, interpose, is_used
from onnxfit.graph.scopes import all_graphs
from onnxfit.graph.shapes import infer_outputs, rank
from onnxfit.passes.rewrite import set_input, set_setting, substitute
from onnxfit.passes.simplify.fuse.norms import find_norms
from onnxfit.passes.simplify.layout.handlers import Move, data_inputs
from onnxfit.passes.simplify.layout.regions import (
    Plan,
    best_plan,
    find_regions,
    is_broadcast_scalar,
)
from onnxfit.passes.simplify.layout.transposes import (
    Perm,
    inverse,
    is_ordered,
    permutation,
    transposed,
)


def choose_layouts(model: ir.Model) -> bool:
    """Give each region its cheapest layout, and say whether any changed. A sweep has to follow."""
    graphs = [list(graph) for graph in all_graphs(model.graph)]
    graphs = [nodes for nodes in graphs if any(map(permutation, nodes))]
    if not graphs:
        return False
    # Runtimes fuse a normalisation only over the last axes.
    fixed = {node for norm in find_norms(model) for node in norm.match.nodes()}
    changed = False
    for nodes in graphs:
        for region in find_regions(nodes, fixed):
            if (plan := best_plan(model, region)) is not None:
                _apply(model, plan)
                changed = True
    return changed


def _apply(model: ir.Model, plan: Plan) -> None:
    turned: dict[ir.Value, ir.Value] = {}
    for node, move in plan.moves.items():
        if node.graph is None:
            continue
        for index, value in enumerate(data_inputs(node)):
            if not is_broadcast_scalar(value, len(plan.perm)):
                if value not in turned or turned[value].graph is None:
                    turned[value] = _turn_input(model, node, value, plan.perm)
                set_input(node, index, turned[value])
        _edit(model, node, move, plan.perm)
        if not is_ordered(move.outputs):
            for value in node.outputs:
                _turn_back(model, value, inverse(move.outputs))


def _turn_input(model: ir.Model, node: ir.Node, value: ir.Value, perm: Perm) -> ir.Value:
    builder = Builder(model, before=node)
    if missing := len(perm) - (rank(value) or 0):
        value = builder.Unsqueeze(value, axes=list(range(missing)))
    return transposed(builder, value, perm)


def _edit(model: ir.Model, node: ir.Node, move: Move, perm: Perm) -> None:
    if move.op_type not in ("", node.op_type):
        set_input(node, 1, None)
        node.attributes.clear()
        node.op_type = move.op_type
    for name, value in move.settings.items():
        set_setting(model, node, name, value)
    for index in move.reordered:
        order = [*perm, *(axis + len(perm) for axis in perm)] if node.op_type == "Pad" else perm
        numbers = Builder(model, before=node).Gather(node.inputs[index], np.array(order, np.int64))
        set_input(node, index, numbers)
    infer_outputs(model, node)


def _turn_back(model: ir.Model, value: ir.Value, perm: Perm) -> None:
    """Give a turned value's readers what they had, under its old name."""
    if not is_used(value):
        return
    restored = interpose(value, lambda _: following(model, value).Transpose(value, perm=perm))
    for user in restored.consumers():
        if (outer := permutation(user)) is not None:
            substitute(model, user, transposed(Builder(model, before=user), restored, outer))
