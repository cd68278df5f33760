"""Replace an If whose condition is constant by the branch that it takes."""

import onnx_ir as ir

from onnxfit.graph.constants import attribute, scalar
from onnxfit.graph.scopes import owner
from onnxfit.passes.rewrite import discard, substitute


def taken_branch(node: ir.Node) -> ir.Graph | None:
    """Return the branch that an If always takes."""
    condition = scalar(node.inputs[0])
    if condition is None:
        return None
    branch: ir.Graph | None = attribute(node, "then_branch" if condition else "else_branch")
    return branch


def inline(model: ir.Model, node: ir.Node, branch: ir.Graph) -> None:
    """Move a branch's nodes and initializers out to where its If is."""
    graph, results, nodes = owner(node), list(branch.outputs), list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(name))
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    substitute(model, node, *results)
    discard(nodes)
