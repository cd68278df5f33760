"""A float16 pattern that crashes ONNX Runtime's optimiser, such as a batch-first LSTM's Linear.

Its MatmulTransposeFusion moves a Cast above a Transpose of the first axis, then finds that the
MatMul's operands differ in rank, and gives up on a graph that it has left broken.
"""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import interpose
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import rank
from onnxfit.passes.rewrite import first, kind, made_by
from onnxfit.passes.simplify.layout.transposes import permutation


def equalize_ranks(model: ir.Model) -> None:
    """Give the other operand leading axes. Runtimes fold that into a weight as they load it."""
    for node in (node for node in all_nodes(model.graph) if kind(node) == "MatMul"):
        ranks = [rank(value) or 0 for value in node.inputs]
        if min(ranks) in (0, max(ranks)) or not any(map(_moves_first_axis, node.inputs)):
            continue
        index, most = ranks.index(min(ranks)), max(ranks)
        axes = list(range(most - min(ranks)))
        if ranks[index] == 1 and index:  # A vector on the right is a column.
            axes[-1] = most - 1
        wider = Builder(model, before=node).Unsqueeze(node.inputs[index], axes=axes)
        node.replace_input_with(index, wider)
        if ranks[index] == 1:
            _drop_axis(model, node, most - 2 + index)


def _moves_first_axis(value: ir.Value | None) -> bool:
    value = first(cast) if (cast := made_by(value, "Cast")) else value
    perm = permutation(made_by(value, "Transpose")) or ()
    is_half = value is not None and value.dtype == ir.DataType.FLOAT16
    return is_half and len(perm) > 2 and perm[:-2] == tuple(range(1, len(perm) - 1))


def _drop_axis(model: ir.Model, node: ir.Node, axis: int) -> None:
    product, b = node.outputs[0], Builder(model, after=node, infer=False)
    result = interpose(product, lambda value: b.Squeeze(value, axes=[axis]))
    result.type, result.shape, product.shape = product.type, product.shape, None
