"""A graph and a function in one editable form, in which a tensor is always ``node:index``."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

Node = Any
"""A ``NodeDef``."""
Library = Mapping[str, Any]
"""``FunctionDef`` messages by name."""

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
TABLES = ("HashTableV2", "HashTable", "MutableHashTableV2", "AnonymousHashTable")
ALIASES = (
    *("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "ReadVariableOp"),
    *("CheckNumerics", "CheckNumericsV2", "GuaranteeConst", "DeepCopy", "Print"),
)
SHAPES = "_output_shapes"


class Unconvertible(Exception):
    """The model is sound, but has no equal in ONNX."""


def definition(op: str) -> Any:
    """Return an operator's ``OpDef``, or None if TensorFlow has no such operator."""
    return op_def_registry.get(op)


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def output_index(tensor: str) -> int:
    return int(tensor.partition(":")[2])


def canonical(reference: str) -> str:
    return reference if reference.startswith("^") or ":" in reference else f"{reference}:0"


def operands(node: Node) -> list[str]:
    """Return a node's inputs without those that only order it after other nodes."""
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def called(node: Node) -> list[Any]:
    """Return the ``NameAttrList`` of each function in a node's attributes, in a fixed order."""
    attributes = [node.attr[key] for key in sorted(node.attr) if not key.startswith("_")]
    return [function for a in attributes for function in (a.func, *a.list.func) if function.name]


def results(node: Node, library: Library) -> list[tuple[str, int]]:
    """Return each output's name within a function, such as ``output:2``, and its type."""
    signature = library[node.op].signature if node.op in library else definition(node.op)
    found = []
    for formal in signature.output_arg:
        if formal.type_list_attr:
            types = list(node.attr[formal.type_list_attr].list.type)
        else:
            count = node.attr[formal.number_attr].i if formal.number_attr else 1
            types = [node.attr[formal.type_attr].type if formal.type_attr else formal.type] * count
        found += [(f"{formal.name}:{index}", dtype) for index, dtype in enumerate(types)]
    return found


def make_node(op: str, name: str, inputs: Iterable[str] = (), **attributes: Any) -> Node:
    node = tf.compat.v1.NodeDef(op=op, name=name, input=inputs)
    for key, value in attributes.items():
        attribute = node.attr[key]
        if isinstance(value, tf.DType):
            attribute.type = value.as_datatype_enum
        elif isinstance(value, tf.TensorShape):
            attribute.shape.CopyFrom(value.as_proto())
        elif isinstance(value, bool):
            attribute.b = value
        elif isinstance(value, int):
            attribute.i = value
        elif isinstance(value, str):
            attribute.s = value.encode()
        else:
            attribute.CopyFrom(value)
    return node


def make_constant(name: str, array: Any) -> Node:
    node = make_node("Const", name)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
    return node


def copy_node(original: Node) -> Node:
    """Copy a node with the attributes that saving left out, and without hints for a device."""
    node = tf.compat.v1.NodeDef(op=original.op, name=original.name, input=original.input)
    for key, value in original.attr.items():
        if key == SHAPES or not key.startswith("_"):
            node.attr[key].CopyFrom(value)
    for formal in getattr(definition(node.op), "attr", ()):
        if formal.name not in node.attr and formal.HasField("default_value"):
            node.attr[formal.name].CopyFrom(formal.default_value)
    return node


@dataclass
class Scope:
    """Nodes by name. A function's arguments are Placeholder nodes."""

    nodes: dict[str, Node]
    inputs: list[str]
    outputs: list[str]
    """Tensors, then ``^node`` for each node that has to run although nothing reads it."""
    bodies: dict[str, list[Scope]] = field(default_factory=dict)
    """Once unfolded, the functions of each loop and branch, in the order of ``called``."""
    stands_for: dict[str, str] = field(default_factory=dict)
    """For the result of a node that replaced others, the source's tensor with the same values."""

    @classmethod
    def from_graph(cls, nodes: Iterable[Node], inputs: list[str], outputs: list[str]) -> Scope:
        copies = {node.name: copy_node(node) for node in nodes}
        for node in copies.values():
            node.input[:] = [canonical(reference) for reference in node.input]
        return cls(copies, inputs, outputs)

    @classmethod
    def from_function(cls, function: Any, library: Library) -> Scope:
        signature = function.signature
        nodes = {node.name: copy_node(node) for node in function.node_def}
        renamed = {
            f"{name}:{result}": f"{name}:{index}"
            for name, node in nodes.items()
            for index, (result, _) in enumerate(results(node, library))
        }
        for formal in signature.input_arg:
            dtype = tf.as_dtype(formal.type)
            nodes[formal.name] = make_node("Placeholder", formal.name, dtype=dtype)
            renamed[formal.name] = f"{formal.name}:0"
        for node in nodes.values():
            node.input[:] = [renamed.get(reference, reference) for reference in node.input]
        outputs = [renamed[function.ret[formal.name]] for formal in signature.output_arg]
        outputs += [f"^{name}" for name in sorted(function.control_ret.values())]
        return cls(nodes, [f"{formal.name}:0" for formal in signature.input_arg], outputs)

    def producer(self, tensor: str) -> Node:
        return self.nodes[node_name(tensor)]

    def made_by(self, tensor: str, *ops: str) -> list[str]:
        """Return the inputs of a tensor's node if it is one of these operators, or else none."""
        node = self.producer(tensor)
        return operands(node) if node.op in ops else []

    def dtype(self, tensor: str) -> int:
        return results(self.producer(tensor), {})[output_index(tensor)][1]

    def shape(self, tensor: str) -> Any:
        """Return the shape that was saved with a tensor, if any was."""
        node, index = self.producer(tensor), output_index(tensor)
        if node.op == "Placeholder" and "shape" in node.attr:
            return tf.TensorShape(node.attr["shape"].shape)
        saved = node.attr[SHAPES].list.shape if SHAPES in node.attr else []
        return tf.TensorShape(saved[index] if index < len(saved) else None)

    def fresh(self, hint: str) -> str:
        name, count = hint, len(self.nodes)
        while name in self.nodes:
            name, count = f"{hint}_{count}", count + 1
        return name

    def put(self, node: Node) -> str:
        """Add a node, or replace the one of its name, and return its first output."""
        self.nodes[node.name] = node
        return f"{node.name}:0"

    def add(self, op: str, hint: str, inputs: Iterable[str] = (), **attributes: Any) -> str:
        return self.put(make_node(op, self.fresh(hint), inputs, **attributes))

    def add_constant(self, hint: str, array: Any) -> str:
        return self.put(make_constant(self.fresh(hint), array))

    def rewire(self, replace: Callable[[str], str]) -> None:
        for node in self.nodes.values():
            node.input[:] = [replace(reference) for reference in node.input]
        self.outputs = [replace(reference) for reference in self.outputs]

    def readers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            for tensor in operands(node):
                found.setdefault(tensor, []).append(node)
        return found

    def prune(self) -> None:
        """Keep the inputs and what the outputs need, each node after those that it reads."""
        kept = needed(self.nodes, [*self.inputs, *self.outputs])
        self.nodes = {node.name: node for node in kept}
        self.bodies = {name: self.bodies[name] for name in self.nodes if name in self.bodies}

    def nested(self) -> Iterator[Scope]:
        """Yield the scopes within this one, innermost first, and then this one."""
        for bodies in list(self.bodies.values()):
            for body in bodies:
                yield from body.nested()
        yield self


def origin(scope: Scope, tensor: str, through: tuple[str, ...] = ALIASES) -> str:
    """Follow a tensor back through the nodes that only pass it on."""
    for _ in scope.nodes:
        node = scope.producer(tensor)
        if node.op not in through:
            return tensor
        tensor = node.input[output_index(tensor) if node.op in ("IdentityN", *LOOPS) else 0]
    raise ValueError("the graph has a cycle")


def needed(nodes: Mapping[str, Node], roots: Iterable[str], fed: Container[str] = ()) -> list[Node]:
    """Return the nodes that running ``roots`` runs, each after those that it reads."""
    order, seen = [], set()
    stack = [(reference, False) for reference in reversed(list(roots))]
    while stack:
        reference, finished = stack.pop()
        name = node_name(reference)
        if finished:
            order.append(nodes[name])
        elif name not in seen and canonical(reference) not in fed:
            if name not in nodes:
                raise ValueError(f"the graph is damaged: it lacks the node {name!r}")
            seen.add(name)
            stack.append((reference, True))
            stack += [(earlier, False) for earlier in reversed(nodes[name].input)]
    return order


def needed_functions(nodes: Iterable[Node], library: Library) -> dict[str, Any]:
    """Return the functions that these nodes call, directly or not."""
    found, pending = {}, list(nodes)
    while pending:
        node = pending.pop()
        for name in (node.op, *(function.name for function in called(node))):
            if name in library and name not in found:
                found[name] = library[name]
                pending += library[name].node_def
    return found
