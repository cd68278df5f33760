"""What the rewrites share: looking at a node's neighbours, and replacing it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import is_used, remove_node, replace_node
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import all_nodes, owner

Rule = Callable[[ir.Model, ir.Node], ir.Value | None]
"""Returns a value equal to a node's output: that itself if it edited the node; None to decline."""

REJECTED, PINNED = "rejected", "pinned"
"""Keys in a node's ``meta``: the last sweep found it malformed; a runtime's fusion needs it so."""


def kind(node: ir.Node | None) -> str:
    """Return a standard operator's name, and nothing for any other."""
    return "" if node is None or node.domain else node.op_type


def first(node: ir.Node) -> ir.Value:
    """Return the first input of a node that must have one."""
    value = node.inputs[0]
    assert value is not None
    return value


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return a value's producer if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if kind(node) in op_types else None


def is_private(value: ir.Value) -> bool:
    """Say whether a value is read once, and is not an output."""
    return len(value.uses()) == 1 and not value.is_graph_output()


def discard(nodes: Iterable[ir.Node | None]) -> None:
    """Remove those nodes that nothing reads, and all that only they read."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node.graph is not None and not any(map(is_used, node.outputs)):
            pending += [value.producer() for value in node.inputs if value is not None]
            remove_node(node)


def substitute(model: ir.Model, node: ir.Node, *results: ir.Value) -> None:
    """Replace a node, and drop what then has no readers, so that counts of readers stay true."""
    sources = [value.producer() for value in node.inputs if value is not None]
    replace_node(model, node, *results)
    discard(sources)


def take_name(model: ir.Model, new: ir.Value, old: ir.Value) -> ir.Value:
    """Name a value after the one that it is about to replace, so that users can still find it."""
    if not old.is_graph_output():
        new.name = name_of(old)
        rename(model, old, "replaced")
    return new


def rename(model: ir.Model, value: ir.Value, change: str) -> None:
    """Rename a value that no longer holds what the source's value of its name does."""
    value.name = fresh_name(model, f"{value.name}/{change}")


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Change or omit an input, dropping what only the old one needed."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    old = node.inputs[index]
    node.replace_input_with(index, value)
    while node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    discard([old.producer() if old else None])


def set_setting(model: ir.Model, node: ir.Node, name: str, value: Any) -> None:
    """Set what is an attribute at some opsets and an input at others."""
    schema = schema_of(model, node)
    assert schema is not None
    if (position := schema.position(name)) is None:
        node.attributes[name] = ir.Attr(name, schema.attributes[name], value)
        return
    if not isinstance(value, ir.Value):
        # A Slice's axes must have the type of its starts.
        like = node.inputs[1] if node.op_type == "Slice" else None
        array = np.asarray(value, like.dtype.numpy() if like and like.dtype else None)
        value = Builder(model, before=node).const(array)
    set_input(node, position, value)


def copy_node(
    model: ir.Model, node: ir.Node, before: ir.Node, *inputs: ir.Value | None, **changes: Any
) -> ir.Value:
    """Add a node of one output again elsewhere, with other leading inputs and some attributes."""
    settings = {name: given.value for name, given in node.attributes.items()} | changes
    rest = node.inputs[len(inputs) :]
    builder = Builder(model, owner(before), before=before)
    return builder.op(node.op_type, *inputs, *rest, **settings)


def apply_rules(model: ir.Model, rules: Mapping[str, Rule], *, backwards: bool = False) -> bool:
    """Offer each node once to the rule for its operator, and say whether any took it."""
    changed = False
    nodes = all_nodes(model.graph)
    for node in reversed(nodes) if backwards else nodes:
        rule = rules.get(kind(node))
        if rule is None or node.graph is None or not is_sound(node):
            continue
        if (result := rule(model, node)) is not None:
            changed = True
            if result is not node.outputs[0]:
                substitute(model, node, result)
    return changed


def is_sound(node: ir.Node) -> bool:
    """Say whether a node may be rewritten: it is neither malformed nor pinned."""
    return not (node.meta.get(REJECTED) or node.meta.get(PINNED))
