"""The part of a program that lies between the chosen inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from .cudnn import replace_cudnn
from .loading.programs import Program, Tensors
from .scopes import (
    Node,
    Scope,
    canonical,
    make_node,
    needed,
    needed_functions,
    node_name,
    operands,
    origin,
)

# Operators that take a scalar as readily as any other shape.
_BROADCASTING = frozenset(
    "Add AddV2 Sub Mul Div RealDiv Pow Maximum Minimum SquaredDifference Greater GreaterEqual"  # noqa: SIM905
    " Less LessEqual Equal NotEqual Cast If StatelessIf LogicalAnd LogicalOr LogicalNot".split()
)


class Part:
    def __init__(self, program: Program, inputs: Tensors, outputs: Tensors, whole: bool) -> None:
        """Unless the part is ``whole``, the inputs that its outputs do not need are left out."""
        self.program, self.outputs = program, outputs
        self._roots = [*outputs.values(), *(f"^{name}" for name in program.effects)]
        self.nodes = needed(program.nodes, self._roots, set(inputs.values()))
        self.functions = needed_functions(self.nodes, program.library)
        self.has_cudnn = replace_cudnn(self.every_node(), program.library)
        if self.has_cudnn:
            self.functions = needed_functions(self.nodes, program.library)
        read = {canonical(tensor) for node in self.nodes for tensor in node.input}
        read.update(outputs.values())
        self.inputs = {name: tensor for name, tensor in inputs.items() if whole or tensor in read}

    def every_node(self) -> list[Node]:
        return [
            *self.nodes,
            *(n for function in self.functions.values() for n in function.node_def),
        ]

    def scope(self, shapes: Mapping[str, Sequence[int]]) -> Scope:
        """Return an editable copy, with a Placeholder for each input."""
        scope = Scope.from_graph(self.nodes, [], self._roots)
        moved: dict[str, str] = {}
        for name, tensor in self.inputs.items():
            dtype, shape = self._spec(tensor)
            if name in shapes and shape.is_compatible_with(shapes[name]):
                shape = tf.TensorShape(shapes[name])
            if tensor.endswith(":0") and node_name(tensor) not in scope.nodes:
                scope.put(make_node("Placeholder", node_name(tensor), dtype=dtype, shape=shape))
            else:
                hint = f"{node_name(tensor)}/fed_{len(moved)}"
                moved[tensor] = scope.add("Placeholder", hint, dtype=dtype, shape=shape)
            scope.inputs.append(moved.get(tensor, tensor))
        scope.rewire(lambda tensor: moved.get(tensor, tensor))
        return scope

    def _spec(self, tensor: str) -> tuple[Any, Any]:
        node = self.program.nodes[node_name(tensor)]
        if node.op in ("Placeholder", "PlaceholderWithDefault"):
            shape = node.attr["shape"].shape if "shape" in node.attr else None
            # Before version 22 of the format, no dimensions meant any shape.
            if shape is not None and not shape.dim and self.program.graph.versions.producer < 22:
                shape = None
            return tf.as_dtype(node.attr["dtype"].type), tf.TensorShape(shape)
        earlier = needed(self.program.nodes, [tensor])
        graph = self.import_nodes(earlier, needed_functions(earlier, self.program.library))
        found = graph.get_tensor_by_name(tensor)
        return found.dtype.base_dtype, found.shape

    def import_nodes(self, nodes: Sequence[Node], functions: Mapping[str, Any]) -> Any:
        message = tf.compat.v1.GraphDef(node=nodes, versions=self.program.graph.versions)
        message.library.function.extend(functions.values())
        for node in message.node:  # The machine that saved the model had other devices.
            node.device = ""
            node.attr.pop("_class", None)
        graph = tf.Graph()
        with graph.as_default():
            tf.import_graph_def(message, name="")
        return graph


def assume_shapes(scope: Scope) -> None:
    """Give each input of unknown rank the shape that its readers imply, if they do."""
    readers = scope.readers()
    for tensor in (each for each in scope.inputs if scope.shape(each).rank is None):
        users = readers.get(tensor, [])
        if targets := _reshaped_to(scope, tensor, readers):
            shape = [None if size < 0 else size for size in targets]
        elif all(node.op in _BROADCASTING for node in users):
            shape = []
        else:
            continue
        scope.producer(tensor).attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())


def _reshaped_to(scope: Scope, tensor: str, readers: Mapping[str, list[Node]]) -> list[int]:
    """Return the constant shape that a tensor is given before anything else reads it."""
    while len(users := readers.get(tensor, [])) == 1 and users[0].op == "Cast":
        tensor = f"{users[0].name}:0"
    if not users or any(node.op != "Reshape" or node.input[0] != tensor for node in users):
        return []
    target = scope.producer(users[0].input[1])
    return list(tf.make_ndarray(target.attr["value"].tensor).flat) if target.op == "Const" else []


def dropout_settings(scope: Scope) -> dict[str, float]:
    """Find the inputs that set a dropout's rate, with the value of each that turns it off."""
    found = {}
    for node in scope.nodes.values():
        # The mask is floor(keep + uniform) before TensorFlow 1.14, and uniform >= rate after.
        if node.op == "Floor" and (given := scope.made_by(node.input[0], "Add", "AddV2")):
            (setting, noise), off = given, 1.0
        elif node.op == "GreaterEqual":
            (noise, setting), off = operands(node), 0.0
        else:
            continue
        while given := scope.made_by(noise, "Add", "AddV2", "Mul"):  # Its range is rescaled.
            noise = given[0]
        while given := scope.made_by(origin(scope, setting), "Sub"):  # One minus the other.
            setting, off = given[1], 1 - off
        if scope.producer(noise).op == "RandomUniform" and origin(scope, setting) in scope.inputs:
            found[origin(scope, setting)] = off
    return found
