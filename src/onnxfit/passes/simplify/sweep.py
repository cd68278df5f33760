"""One walk through the graph that infers each node's shape and applies every local rule to it.

A rule looks only at a node and what it reads. All of that is final by the time the walk arrives,
and the nodes that a rule adds are visited at once, so a second walk would find next to nothing.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import onnx_ir as ir

from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.shapes import infer_outputs, inferred_outputs, static_shape
from onnxfit.graph.shapes.sizes import elements
from onnxfit.passes.rewrite import PINNED, REJECTED, Rule, kind, made_by, substitute
from onnxfit.passes.simplify.branches import inline, taken_branch
from onnxfit.passes.simplify.fold.constants import fold_constants, fold_elements
from onnxfit.passes.simplify.fold.evaluate import RESHAPING
from onnxfit.passes.simplify.layout.transposes import measure_before_transpose, merge_transposes
from onnxfit.passes.simplify.noops import NO_OPS
from onnxfit.passes.simplify.qdq.groups import cancel_requantization
from onnxfit.passes.simplify.qdq.stored_weights import move_onto_weight
from onnxfit.passes.simplify.repeats import Repeats
from onnxfit.passes.simplify.reshapes import make_bounds_scalar, simplify_reshaping
from onnxfit.passes.simplify.resize import simplify_resize

_RULES: dict[str, Sequence[Rule]] = {
    **{op_type: [rule] for op_type, rule in NO_OPS.items()},
    **dict.fromkeys(RESHAPING, (simplify_reshaping, move_onto_weight)),
    "Gather": [move_onto_weight],
    "QuantizeLinear": [cancel_requantization],
    "Resize": [simplify_resize],
    "Shape": [measure_before_transpose],
    "Transpose": [merge_transposes, move_onto_weight],
}


def sweep(model: ir.Model) -> None:
    """Fold, and remove no-ops and repeats, throughout a model."""
    _sweep_graph(model, model.graph, {None})


def _sweep_graph(model: ir.Model, graph: ir.Graph, done: set[ir.Node | None]) -> None:
    repeats = Repeats()
    for node in graph:
        if bodies := subgraphs(node):
            _sweep_bodies(model, node, bodies, done)
            continue
        pending = [node]
        while pending:
            current = pending.pop()
            if current in done or current.graph is None:
                continue
            sources = [value.producer() for value in current.inputs if value is not None]
            if not done.issuperset(sources):
                pending += [current, *(each for each in sources if each and each not in done)]
            elif (results := _rewrite(model, current, repeats)) is None:
                done.add(current)
            elif results[0] is current.outputs[0]:
                pending.append(current)
            else:
                substitute(model, current, *results)
                if (merged := made_by(results[0], "Transpose")) and static_shape(results[0]):
                    done.discard(merged)  # With one reader fewer, its weight may now fold.
                pending += [each for value in results if (each := value.producer())]


def _sweep_bodies(
    model: ir.Model, node: ir.Node, bodies: list[ir.Graph], done: set[ir.Node | None]
) -> None:
    done.add(node)
    is_if = infer_outputs(model, node)  # This also gives a loop's body the shapes of its inputs.
    if is_if and (branch := taken_branch(node)) is not None:
        _sweep_graph(model, branch, done)
        inline(model, node, branch)
        return
    for body in bodies:
        with inferred_outputs(body) if node.domain else nullcontext():
            _sweep_graph(model, body, done)
    if is_if:
        infer_outputs(model, node)


def _rewrite(model: ir.Model, node: ir.Node, repeats: Repeats) -> Sequence[ir.Value] | None:
    accepted = infer_outputs(model, node)
    node.meta[REJECTED] = not accepted
    if not accepted:
        return node.outputs if kind(node) == "Range" and make_bounds_scalar(model, node) else None
    if node.domain or node.meta.get(PINNED):
        return None
    for rule in _RULES.get(node.op_type, ()):
        if result := rule(model, node):
            return [result]
    output = node.outputs[0]
    if node.op_type == "Identity" and output.is_graph_output():
        return None  # Whatever replaced it would need an Identity again.
    numbers = elements(output)
    if numbers and (known := fold_elements(model, node, numbers)):
        return [known]
    if folded := fold_constants(model, node):
        return folded
    earlier = repeats.original(node, numbers)
    return earlier.outputs if earlier else None
