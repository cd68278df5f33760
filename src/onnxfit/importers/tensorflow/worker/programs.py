"""Loading each kind of source as a graph, its signatures and the values of its variables.

Nothing in the source runs here: even the graph that restores a checkpoint is only read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

from .freeze import VARIABLES, Unconvertible, inline, origin
from .scopes import (
    Library,
    Node,
    Scope,
    definition,
    needed,
    node_name,
    operands,
    output_index,
    results,
)
from .tracing import SIGNATURE

Tensors = dict[str, str]
"""Tensors by port name."""
_Key = tuple[bytes, bytes, int]
"""Where a variable is in a checkpoint: its name, its slice and its type."""

# What a frozen graph may end in without that being a result.
_NOT_RESULTS = ("Placeholder", "PlaceholderWithDefault", "Switch", "Merge", "Exit", "Shape")


class DamagedWeights(Exception):
    """A checkpoint is cut short, or is not the one that goes with its graph."""


@dataclass
class Program:
    graph: Any
    signatures: dict[str, tuple[Tensors, Tensors]]
    values: dict[str, Any] = field(default_factory=dict)
    effects: Sequence[str] = ()
    """Nodes that run on each call, although no output reads them."""

    def __post_init__(self) -> None:
        self.nodes: dict[str, Node] = {node.name: node for node in self.graph.node}
        self.library: Library = {f.signature.name: f for f in self.graph.library.function}

    def read(self, variable: str) -> Any:
        if variable not in self.values:
            raise Unconvertible(
                f"it is not frozen: the variable {variable!r} has no value. Export a SavedModel,"
                " or freeze the graph with its checkpoint"
            )
        return self.values[variable]


class SavedProgram(Program):
    """A SavedModel, whose variables are read from its checkpoint when they are first needed."""

    def __init__(self, meta_graph: Any, checkpoint: Path) -> None:
        signatures = {
            name: (_ports(signature.inputs), _ports(signature.outputs))
            for name, signature in sorted(meta_graph.signature_def.items())
            if not name.startswith("__saved_model_")
        }
        super().__init__(meta_graph.graph_def, signatures)
        self._checkpoint = checkpoint
        self._keys = self._checkpoint_keys(meta_graph.saver_def.restore_op_name)
        if self._keys and not checkpoint.with_suffix(".index").is_file():
            raise ValueError("its weights are missing; copy the whole folder, with variables/")

    def read(self, variable: str) -> Any:
        if variable not in self.values and variable in self._keys:
            key, part, dtype = self._keys[variable]
            try:
                (value,) = tf.raw_ops.RestoreV2(
                    prefix=str(self._checkpoint),
                    tensor_names=[key],
                    shape_and_slices=[part],
                    dtypes=[dtype],
                )
            except tf.errors.OpError:
                raise DamagedWeights(f"the weights of {variable!r} cannot be read") from None
            self.values[variable] = value.numpy()
        return super().read(variable)

    def _checkpoint_keys(self, restore: str) -> dict[str, _Key]:
        if not restore:
            return {}
        scope = Scope.from_graph(needed(self.nodes, [restore]), [], [])
        inline(scope, self.library)
        keys, tables = {}, {}
        for node in scope.nodes.values():
            if node.op not in ("Assign", "AssignVariableOp"):
                continue
            variable, value = (origin(scope, tensor) for tensor in operands(node))
            reader = scope.producer(value)
            if reader.op != "RestoreV2" or scope.producer(variable).op not in VARIABLES:
                continue
            if reader.name not in tables:
                constants = [scope.producer(origin(scope, t)) for t in operands(reader)[1:]]
                names, parts = (tf.make_ndarray(c.attr["value"].tensor) for c in constants)
                tables[reader.name] = list(
                    zip(names, parts, reader.attr["dtypes"].list.type, strict=False)
                )
            keys[node_name(variable)] = tables[reader.name][output_index(value)]
        return {**self._originals(keys), **keys}

    def _originals(self, keys: Mapping[str, _Key]) -> dict[str, _Key]:
        """``tf.saved_model.save`` stores a copy of each Keras 3 variable, initialised from it."""
        found = {}
        for node in self.nodes.values():
            if node.op == "AssignVariableOp" and node_name(node.input[0]) in keys:
                read = self.nodes[node_name(node.input[1])]
                if read.op == "ReadVariableOp" and read.name.endswith("Initializer/ReadVariableOp"):
                    found[node_name(read.input[0])] = keys[node_name(node.input[0])]
        return found


def _ports(tensors: Mapping[str, Any]) -> Tensors:
    """A signature has no order, so sort it, with ``output_2`` before ``output_10``."""

    def order(name: str) -> tuple[str, int, str]:
        return name.rstrip("0123456789"), len(name), name

    # A sparse or ragged port has no one tensor, and so gets the empty name.
    return {name: tensors[name].name for name in sorted(tensors, key=order)}


def _parse(message: Any, path: Path, text: bool) -> Any:
    if text:
        return text_format.Parse(path.read_text(encoding="utf-8"), message())
    return message.FromString(path.read_bytes())


def from_saved_model(path: Path, text: bool) -> Program:
    graphs = _parse(saved_model_pb2.SavedModel, path, text).meta_graphs
    if not graphs:
        raise ValueError("it holds no graph")

    def preference(graph: Any) -> tuple[bool, int]:
        tags = graph.meta_info_def.tags
        return "serve" not in tags, len(tags)  # Further tags mark a graph for one device.

    return SavedProgram(min(graphs, key=preference), path.parent / "variables" / "variables")


def from_frozen_graph(path: Path, text: bool) -> Program:
    program = Program(_parse(tf.compat.v1.GraphDef, path, text), {})
    nodes = program.nodes
    read = {node_name(reference) for node in nodes.values() for reference in node.input}
    inputs = {name: f"{name}:0" for name, node in nodes.items() if node.op == "Placeholder"}
    varying = set(inputs)
    for node in needed(nodes, nodes):
        if node.op == "Merge" or any(node_name(tensor) in varying for tensor in operands(node)):
            varying.add(node.name)
    outputs = {
        f"{name}:{index}" if index else name: f"{name}:{index}"
        for name, node in nodes.items()
        if name in varying and name not in read and _may_be_result(node, nodes)
        for index in range(_count_results(node, program.library))
    }
    program.signatures[""] = inputs, outputs
    return program


def _may_be_result(node: Node, nodes: Mapping[str, Node]) -> bool:
    if node.op == "Identity":  # TensorFlow 1 marks each branch with one that nothing may read.
        return bool(nodes[node_name(node.input[0])].op != "Switch") and "/pred_id" not in node.name
    return node.op not in _NOT_RESULTS


def _count_results(node: Node, library: Library) -> int:
    if node.op not in library and definition(node.op) is None:
        return 1
    (complete,) = Scope.from_graph([node], [], []).nodes.values()
    return 1 if node.op.startswith("FusedBatchNorm") else len(results(complete, library))


def from_trace(
    graph: bytes, inputs: Tensors, outputs: Tensors, effects: list[str], values: dict[str, Any]
) -> Program:
    parsed = tf.compat.v1.GraphDef.FromString(graph)
    return Program(parsed, {SIGNATURE: (inputs, outputs)}, values, effects)
