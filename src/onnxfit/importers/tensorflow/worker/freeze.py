"""Leaving an unfolded graph with data flow alone: no writes, no order, nothing that only passes on.

A variable that nothing writes is a constant, and its handle stands for its value. One that the
model writes becomes an input and an output.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .scopes import (
    ALIASES,
    LOOPS,
    TABLES,
    VARIABLES,
    Node,
    Scope,
    definition,
    make_node,
    needed,
    node_name,
    operands,
    origin,
)

_WRITES = {"AssignVariableOp": None, "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_SEEDED = {
    "StatelessRandomUniformV2": "RandomUniform",
    "StatelessRandomUniformIntV2": "RandomUniformInt",
    "StatelessRandomNormalV2": "RandomStandardNormal",
    "StatelessTruncatedNormalV2": "TruncatedNormal",
    "StatelessMultinomial": "Multinomial",
}


def freeze(scope: Scope, read: Callable[[str], Any]) -> dict[str, str]:
    """Return the input for each written variable. These, and their outputs, follow the others."""
    state = _thread_state(scope, read)
    _free_draws(scope, set(state.values()))
    for inner in scope.nested():
        tidy(inner)
    return _drop_idle_state(scope, state)


def is_write(node: Node) -> bool:
    if node.op.startswith(("ResourceGather", "ResourceCount")):
        return False
    changes = ("Assign", "Resource", "LookupTableInsert", "LookupTableRemove")
    inputs = getattr(definition(node.op), "input_arg", ())
    return node.op.startswith(changes) or any(formal.is_ref for formal in inputs)


def tidy(scope: Scope) -> None:
    """Remove what only passes tensors on or orders nodes. Writes stay, for ``export`` to refuse."""
    scope.outputs = [tensor for tensor in scope.outputs if tensor[0] != "^"]
    for name, node in scope.nodes.items():
        node.input[:] = operands(node)
        bodies = scope.bodies.get(name, ())
        if is_write(node) or any(tensor[0] == "^" for body in bodies for tensor in body.outputs):
            scope.outputs.append(f"^{name}")
    scope.rewire(lambda tensor: tensor if tensor[0] == "^" else origin(scope, tensor))
    scope.prune()


def _handle(scope: Scope, tensor: str) -> str:
    """Return the node of the variable or table that a tensor refers to, if it refers to one."""
    if scope.dtype(tensor) != tf.resource.as_datatype_enum:
        return ""
    name = node_name(origin(scope, tensor, (*ALIASES, *LOOPS)))  # A loop hands its handles back.
    return name if scope.nodes[name].op in (*VARIABLES, *TABLES) else ""


def _thread_state(scope: Scope, read: Callable[[str], Any]) -> dict[str, str]:
    """Turn writes into data flow. An input holds the change from the saved value, so that zeros
    mean a fresh start."""
    # Control edges order the uses of one variable, and the nodes are sorted by them.
    uses = [
        (node, index, handle)
        for node in scope.nodes.values()
        if node.op not in ("Identity", "IdentityN")
        for index, tensor in enumerate(operands(node))
        if (handle := _handle(scope, tensor))
    ]
    state, scope.outputs = {}, [tensor for tensor in scope.outputs if tensor[0] != "^"]
    for name in dict.fromkeys(handle for node, _, handle in uses if node.op in _WRITES):
        start = read(name)
        dtype, shape = tf.as_dtype(start.dtype), tf.TensorShape(start.shape)
        current = state[name] = scope.add("Placeholder", f"{name}/state", dtype=dtype, shape=shape)
        if offset := scope.add_constant(f"{name}/start", start) if start.any() else None:
            current = scope.add("AddV2", f"{name}/restored", [current, offset], T=dtype)
        for node, index in ((node, index) for node, index, handle in uses if handle == name):
            node.input[index] = current
            if node.op in _WRITES:
                op = _WRITES[node.op]
                given = node.input[:2] if op else [node.input[1]]
                current = scope.put(make_node(op or "Identity", node.name, given, T=dtype))
        if offset:
            current = scope.add("Sub", f"{name}/change", [current, offset], T=dtype)
        scope.inputs.append(state[name])
        scope.outputs.append(current)
    return state


def _free_draws(scope: Scope, changing: set[str]) -> None:
    """A stateless draw whose seed moves on with each call, as Keras's does, is simply random."""
    moving = set(map(node_name, changing))
    for node in needed(scope.nodes, scope.nodes):
        is_moved = [node_name(tensor) in moving for tensor in operands(node)]
        if any(is_moved[1:3]) and node.op in _SEEDED:
            node.op, given = _SEEDED[node.op], operands(node)
            node.input[:] = given[:2] if node.op == "Multinomial" else [given[0], *given[4:]]
            node.attr["Tout"].type = node.attr["dtype"].type  # RandomUniformInt's name for it.
        elif any(is_moved) or node.op in ("RngReadAndSkip", "RandomUniformInt"):
            moving.add(node.name)
        for body in scope.bodies.get(node.name, ()):
            arguments = zip(body.inputs[::-1], is_moved[::-1], strict=False)
            _free_draws(body, {tensor for tensor, moves in arguments if moves})


def _drop_idle_state(scope: Scope, state: dict[str, str]) -> dict[str, str]:
    """Remove state that no output depends on, such as a call counter or a dropout's seed."""
    outputs = [tensor for tensor in scope.outputs if tensor[0] != "^"]
    count, writes = len(outputs) - len(state), scope.outputs[len(outputs) :]
    updates = dict(zip(state.values(), outputs[count:], strict=True))
    live: set[str] = set()
    while True:
        roots = [*outputs[:count], *(new for old, new in updates.items() if old in live), *writes]
        reached = {f"{node.name}:0" for node in needed(scope.nodes, roots)} & updates.keys()
        if reached == live:
            break
        live = reached
    scope.inputs = [tensor for tensor in scope.inputs if tensor in live or tensor not in updates]
    scope.outputs = roots
    scope.prune()
    return {name: tensor for name, tensor in state.items() if tensor in live}
