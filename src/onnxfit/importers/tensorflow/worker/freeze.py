"""Turning a program into a graph with no calls and no variables, which a converter can read.

TensorFlow's own freezing mishandles variables that are written, or gathered inside a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from .scopes import (
    LOOPS,
    Library,
    Node,
    Scope,
    called,
    definition,
    make_constant,
    make_node,
    needed,
    node_name,
    operands,
    output_index,
    results,
)
from .tensor_arrays import arrays_to_lists

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_ALIASES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
_FRAME_OPS = ("Enter", "Switch", "RefEnter", "RefSwitch")
_WRITES = {"AssignVariableOp": None, "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_READS = {
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
}
_RESOURCE, _NUMBER = tf.resource.as_datatype_enum, tf.int32.as_datatype_enum
_MOST_NODES = 2_000_000


class Unconvertible(Exception):
    """The model is sound, but has no equal in ONNX."""


def inline(scope: Scope, library: Library) -> None:
    """Put the body of each called function in the place of the call."""
    pending = list(scope.nodes.values())
    while pending:
        call = pending.pop()
        if call.op not in _CALLS and call.op not in library:
            continue
        if len(scope.nodes) > _MOST_NODES:
            raise Unconvertible(f"its functions recurse, or hold over {_MOST_NODES:,} nodes")
        function = library[call.attr["f"].func.name if call.op in _CALLS else call.op]
        pending += _splice(scope, call, Scope.from_function(function, library), library)


def _splice(scope: Scope, call: Node, body: Scope, library: Library) -> list[Node]:
    names = {}
    for name, node in body.nodes.items():
        names[name] = node.name = scope.fresh(f"{call.name}/{name}")
        scope.put(node)

    def rename(reference: str) -> str:
        name = node_name(reference)
        return reference.replace(name, names[name], 1)

    body.rewire(rename)
    after = [reference for reference in call.input if reference.startswith("^")]
    for argument, given in zip(map(rename, body.inputs), operands(call), strict=False):
        node = scope.producer(argument)
        scope.put(make_node("Identity", node.name, [given, *after], T=node.attr["dtype"]))
    types = [dtype for _, dtype in results(call, library)]
    joined = make_node("IdentityN" if types else "NoOp", call.name, [*body.outputs, *after])
    if types:
        joined.attr["T"].list.type[:] = types
    scope.put(joined)
    return list(body.nodes.values())


def origin(scope: Scope, tensor: str, through: tuple[str, ...] = _ALIASES) -> str:
    """Follow a tensor back through the nodes that only pass it on."""
    for _ in scope.nodes:
        node = scope.producer(tensor)
        if node.op not in through:
            return tensor
        tensor = node.input[0 if node.op in _FRAME_OPS else output_index(tensor)]
    raise ValueError("the graph has a cycle")


class Freezer:
    """Freezes one graph. Variables that it writes become the ports listed in ``state``."""

    def __init__(self, library: Library, read: Callable[[str], Any]) -> None:
        self._library, self._read = library, read
        self.state: dict[str, str] = {}
        """The input for each written variable. These, and their outputs, follow the others."""

    def freeze(self, scope: Scope) -> None:
        inline(scope, self._library)
        scope.prune()
        held = {f"{name}:0": name for name, node in scope.nodes.items() if node.op in VARIABLES}
        arrays_to_lists(scope)
        self._thread_state(scope, held)
        self._freeze(scope, held)
        self._drop_idle_state(scope)

    def _drop_idle_state(self, scope: Scope) -> None:
        """Remove state that no output depends on, such as a call counter or a dropout's seed."""
        count = len(scope.outputs) - len(self.state)
        updates = dict(zip(self.state.values(), scope.outputs[count:], strict=False))
        live: set[str] = set()
        while True:
            roots = [*scope.outputs[:count], *(new for old, new in updates.items() if old in live)]
            reached = {f"{node.name}:0" for node in needed(scope.nodes, roots)} & updates.keys()
            if reached == live:
                break
            live = reached
        self.state = {name: port for name, port in self.state.items() if port in live}
        scope.inputs = [port for port in scope.inputs if port in live or port not in updates]
        scope.outputs = roots
        scope.prune()

    def _thread_state(self, scope: Scope, held: Mapping[str, str]) -> None:
        """Turn writes into data flow. A port holds the change from the saved value, so that zeros
        mean a fresh start."""
        written = dict.fromkeys(
            _handle(scope, node.input[0]) for node in scope.nodes.values() if node.op in _WRITES
        )
        for handle in written:
            name = held[handle]
            start = self._read(name)
            dtype, shape = tf.as_dtype(start.dtype), tf.TensorShape(start.shape)
            current = port = scope.add("Placeholder", f"{name}/state", dtype=dtype, shape=shape)
            offset = scope.add_constant(f"{name}/start", start) if start.any() else None
            if offset:
                current = scope.add("AddV2", f"{name}/restored", [port, offset], T=dtype)
            # Control edges order the uses of one variable, and the nodes are sorted by them.
            for node in list(scope.nodes.values()):
                if node.op not in ("ReadVariableOp", *_WRITES):
                    continue
                if _handle(scope, node.input[0]) != handle:
                    continue
                if node.op == "ReadVariableOp":
                    scope.put(make_node("Identity", node.name, [current], T=dtype))
                else:
                    op = _WRITES[node.op]
                    given = [current, node.input[1]] if op else [node.input[1]]
                    current = scope.put(make_node(op or "Identity", node.name, given, T=dtype))
            if offset:
                current = scope.add("Sub", f"{name}/change", [current, offset], T=dtype)
            self.state[name] = port
            scope.inputs.append(port)
            scope.outputs.append(current)

    def _freeze(self, scope: Scope, held: Mapping[str, str]) -> None:
        """``held`` names the variable behind each tensor that is the source of a handle."""
        variables = {
            tensor: held[handle]
            for tensor in scope.readers()
            if (handle := _handle(scope, tensor)) in held
        }
        constants: dict[str, str] = {}
        for node in list(scope.nodes.values()):
            first = next(iter(node.input), "")
            if node.op in (*LOOPS, *_BRANCHES):
                self._freeze_bodies(scope, node, variables)
            elif first in variables and scope.dtype(first) == _RESOURCE:
                self._freeze_read(scope, node, variables[first], constants)
            elif first in variables and definition(node.op).input_arg[0].is_ref:
                if not node.op.startswith("Ref"):
                    raise Unconvertible(f"{node.op} changes the variable {variables[first]!r}")
                node.op = node.op.removeprefix("Ref")
            elif node.op == "PlaceholderWithDefault":
                scope.put(make_node("Identity", node.name, node.input, T=node.attr["dtype"]))
            elif not results(node, {}):  # An assertion or a print, which ONNX cannot keep.
                scope.put(make_node("NoOp", node.name, (i for i in node.input if i[0] == "^")))
        for handle, name in held.items():
            # A handle lives on as a number that nothing looks at, so that loops keep their ports.
            if (op := scope.producer(handle).op) in VARIABLES:
                value = np.int32(0) if op == "VarHandleOp" else self._read(name)
                scope.put(make_constant(name, value))
        tidy(scope)

    def _freeze_read(self, scope: Scope, node: Node, variable: str, known: dict[str, str]) -> None:
        if node.op in (*_ALIASES, *_FRAME_OPS):
            return
        if node.op == "DisableCopyOnRead":
            scope.put(make_node("NoOp", node.name))
            return
        if variable in self.state or node.op not in _READS:
            raise Unconvertible(
                f"{node.op} uses the variable {variable!r}, and a variable that changes may only"
                " be read and assigned whole, outside loops and branches"
            )
        handle = origin(scope, node.input[0])
        if handle not in known:
            known[handle] = scope.add_constant(f"{variable}/value", self._read(variable))
            # In TensorFlow 1 this edge puts the constant inside the loop or branch.
            pivot = scope.add("Identity", f"{variable}/pivot", [handle], T=tf.resource)
            scope.producer(known[handle]).input.append(f"^{node_name(pivot)}")
        given = [known[handle], *operands(node)[1:]]
        dtype = scope.producer(given[0]).attr["dtype"]
        if node.op == "ReadVariableOp":
            settings = {"T": dtype}
        elif node.op == "VariableShape":
            settings = {"T": dtype, "out_type": node.attr["out_type"]}
        else:
            settings = {"Tparams": dtype, "Tindices": node.attr["Tindices"]}
        if node.op == "ResourceGather":
            batch = node.attr["batch_dims"].i
            given.append(scope.add_constant(f"{node.name}/axis", np.int32(batch)))
            settings.update(Taxis=tf.int32, batch_dims=batch)
        scope.put(make_node(_READS[node.op], node.name, given, **settings))

    def _freeze_bodies(self, scope: Scope, node: Node, variables: Mapping[str, str]) -> None:
        """Give a loop or a branch its own copies of its functions, with the weights inside."""
        given = operands(node)[0 if node.op in LOOPS else 1 :]
        scope.bodies[node.name] = []
        for function in called(node):
            body = Scope.from_function(self._library[function.name], self._library)
            inline(body, self._library)
            body.prune()
            held = {
                inner: variables[outer]
                for inner, outer in zip(body.inputs, given, strict=False)
                if outer in variables and body.dtype(inner) == _RESOURCE
            }
            self._freeze(body, held)
            scope.bodies[node.name].append(body)


def _handle(scope: Scope, tensor: str) -> str:
    # A loop gives back the handles that it takes.
    loops = LOOPS if scope.dtype(tensor) == _RESOURCE else ()
    return origin(scope, tensor, (*_ALIASES, *_FRAME_OPS, *loops))


def tidy(scope: Scope) -> None:
    """Retype the spent handles, and remove what only passes tensors on or orders nodes."""
    for node in scope.nodes.values():
        for attribute in node.attr.values():
            if attribute.type == _RESOURCE:
                attribute.type = _NUMBER
            elif _RESOURCE in attribute.list.type:
                kinds = attribute.list.type
                kinds[:] = [_NUMBER if kind == _RESOURCE else kind for kind in kinds]
    scope.outputs = [tensor for tensor in scope.outputs if tensor[0] != "^"]
    # TensorFlow 1 loops and branches are held together by their control edges.
    if not any(node.op in _FRAME_OPS for node in scope.nodes.values()):
        for node in scope.nodes.values():
            node.input[:] = operands(node)
        scope.rewire(lambda tensor: origin(scope, tensor))
    scope.prune()
