"""Finding a source's decisions in a result, and giving both the outputs to look at them by."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import defined_values, subgraphs, with_nested
from onnxfit.graph.tensors import Array
from onnxfit.verify.compare import relative_error
from onnxfit.verify.decisions.find import (
    Decision,
    Decisions,
    Kind,
    find_decisions,
    float_operands,
    last_activation,
)
from onnxfit.verify.instrument import expose

Axes = tuple[int, ...]

_MOST_AXES = 5
_UNRELATED = 0.5
"""Values this far apart were paired wrongly, unless their names say that they are the same."""


@dataclass(frozen=True)
class Pair:
    """A decision of the source, as some model makes it."""

    decision: Decision
    node: ir.Node
    operands: Sequence[ir.Value]
    """One for each of the decision's own."""
    is_certain: bool = True
    """Whether its operands have the source's names, so that they have to hold the same numbers."""

    def expose_operands(self, model: ir.Model) -> None:
        for value, name in zip(self.operands, operand_names(self.decision), strict=True):
            expose(model, value, name)

    def feed_operands(self, model: ir.Model, suffix: str = "") -> None:
        """Make the node read new inputs of the model. All others read what they did."""
        for value, name in zip(self.operands, operand_names(self.decision), strict=True):
            model.graph.inputs.append(each := ir.Value(name=name + suffix, type=value.type))
            self.redirect(value, each)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        inside = set(with_nested(self.node))
        for user, index in old.uses():
            if user in inside:
                user.replace_input_with(index, new)


def operand_names(decision: Decision) -> list[str]:
    place = f"{decision.node.name} for {min(decision.outputs)}"
    return [f"{place} (operand {index})" for index in range(len(decision.operands))]


def matching_axes(theirs: Array, ours: Array) -> Axes | None:
    """Return the order in which a result's operand is the source's, if a pass has transposed it."""
    orders = itertools.permutations(range(theirs.ndim)) if theirs.ndim <= _MOST_AXES else ()
    fitting = (o for o in orders if tuple(theirs.shape[axis] for axis in o) == ours.shape)
    errors = {order: relative_error(theirs.transpose(order), ours) for order in fitting}
    best = min(errors, key=errors.__getitem__, default=None)
    return best if best is not None and errors[best] < _UNRELATED else None


def pair_decisions(decisions: Decisions, model: ir.Model) -> dict[Decision, Pair]:
    """Pair by name or, where another tool has renamed the nodes, by their order."""
    nodes = {node.name: node for node in model.graph}
    outputs = {output.name: output for output in model.graph.outputs}
    values = {value.name: value for value in defined_values(model.graph)}
    in_order: dict[Decision, ir.Node] | None = None
    pairs = {}
    for decision in (each for each in decisions.found if each.outputs):
        node = nodes.get(decision.node.name)
        if decision.kind is Kind.SATURATION:
            node = last_activation(outputs.get(min(decision.outputs)))
        elif node is None or node.op_type != decision.node.op_type:
            in_order = _by_order(decisions, model) if in_order is None else in_order
            node = in_order.get(decision)
        if node is None or node.op_type != decision.node.op_type:
            continue
        operands = float_operands(node)
        if subgraphs(node):
            operands = [values[v.name] for v in decision.operands if v.name in values]
        if len(operands) == len(decision.operands):
            alike = map(_is_named_alike, decision.operands, operands, strict=True)
            pairs[decision] = Pair(decision, node, operands, all(alike))
    return pairs


def _by_order(decisions: Decisions, model: ir.Model) -> dict[Decision, ir.Node]:
    sides: list[dict[str, list[Decision]]] = [{}, {}]
    for side, found in zip(sides, (decisions.found, find_decisions(model).found), strict=True):
        for decision in found:
            side.setdefault(decision.node.op_type, []).append(decision)
    return {
        ours: theirs.node
        for op_type, alike in sides[0].items()
        if len(alike) == len(sides[1].get(op_type, ()))
        for ours, theirs in zip(alike, sides[1][op_type], strict=True)
    }


def _is_named_alike(ours: ir.Value, theirs: ir.Value) -> bool:
    return constant_tensor(ours) is not None or name_of(ours) in _names_before_casts(theirs)


def _names_before_casts(value: ir.Value | None) -> Iterator[str]:
    while value is not None:
        yield name_of(value)
        node = value.producer()
        value = node.inputs[0] if node and node.op_type == "Cast" else None
