"""Loading each kind of source as a graph, its signatures and the values of its variables.

Nothing in the source runs here: even the graph that restores a checkpoint is only read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from ..control_flow import inline
from ..scopes import (
    TABLES,
    VARIABLES,
    Library,
    Node,
    Scope,
    Unconvertible,
    definition,
    needed,
    needed_functions,
    node_name,
    operands,
    origin,
    output_index,
    results,
)
from .tables import FILLERS, read_table
from .tracing import SIGNATURE

Tensors = dict[str, str]
"""Tensors by the name of an input or output."""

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
    checkpoint: Path | None = None
    assets: Mapping[str, Path] = field(default_factory=dict)
    """The vocabularies that lie beside it, by the node that is fed each one's path."""

    def __post_init__(self) -> None:
        self.nodes: dict[str, Node] = {node.name: node for node in self.graph.node}
        self.library: dict[str, Any] = {f.signature.name: f for f in self.graph.library.function}

    def read(self, name: str) -> Any:
        """Return the value of a variable, or the keys and values of a lookup table."""
        if name not in self.values:
            is_table = self.nodes[name].op in TABLES
            self.values[name] = self._table(self.nodes[name]) if is_table else self._variable(name)
        return self.values[name]

    @cached_property
    def _set_up(self) -> Scope:
        """The nodes that would fill the variables and the tables."""
        roots = [name for name, node in self.nodes.items() if self._sets_up(node)]
        scope = Scope.from_graph(needed(self.nodes, roots), [], [])
        inline(scope, self.library)
        return scope

    def _sets_up(self, node: Node) -> bool:
        functions = needed_functions([node], self.library).values()
        inner = (each for function in functions for each in function.node_def)
        kinds = {node.op, *(each.op for each in inner)}
        return not kinds.isdisjoint((*FILLERS, "RestoreV2")) or node.op.startswith("Assign")

    @cached_property
    def _stored(self) -> dict[str, str]:
        """The result of a RestoreV2 that each variable gets."""
        scope, found, copied = self._set_up, {}, []
        for node in scope.nodes.values():
            if node.op in ("Assign", "AssignVariableOp"):
                variable, value = (origin(scope, tensor) for tensor in operands(node))
                if scope.producer(value).op == "RestoreV2":
                    found[node_name(variable)] = value
                elif node_name(node.input[1]).endswith("Initializer/ReadVariableOp"):
                    copied.append((node_name(value), node_name(variable)))
        # tf.saved_model.save stores a copy of each Keras 3 variable, initialised from it.
        return {**{name: found[copy] for name, copy in copied if copy in found}, **found}

    def _variable(self, name: str) -> Any:
        if self.checkpoint is None or name not in self._stored:
            raise Unconvertible(
                f"it is not frozen: the variable {name!r} has no value. Convert the .meta file of"
                " its checkpoint, or export a SavedModel"
            )
        tensor = self._stored[name]
        return self._restore(self._set_up.producer(tensor), output_index(tensor))

    def _table(self, node: Node) -> tuple[Any, Any]:
        return read_table(self._set_up, node, self.assets, self._restore)

    def _restore(self, reader: Node, index: int) -> Any:
        """Read one tensor, from this model's own checkpoint whatever the graph names."""
        constants = (self._set_up.producer(origin(self._set_up, t)) for t in operands(reader)[1:])
        tables = [each.attr["value"].tensor.string_val for each in constants]
        key, part = (
            t[min(index, len(t) - 1)] if t else b"" for t in tables
        )  # Repeats are implied.
        try:
            (value,) = tf.raw_ops.RestoreV2(
                prefix=str(self.checkpoint),
                tensor_names=[key],
                shape_and_slices=[part],
                dtypes=[reader.attr["dtypes"].list.type[index]],
            )
        except tf.errors.OpError:
            raise DamagedWeights(f"the weights of {key.decode()!r} cannot be read") from None
        return np.asarray(value.numpy(), object if value.dtype == tf.string else None)


def _sorted_tensors(tensors: Mapping[str, Any]) -> Tensors:
    """A signature has no order, so sort it, with ``output_2`` before ``output_10``."""

    def order(name: str) -> tuple[str, int, str]:
        return name.rstrip("0123456789"), len(name), name

    # A sparse or ragged value has no one tensor, and so gets the empty name.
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

    graph, checkpoint = min(graphs, key=preference), path.parent / "variables" / "variables"
    has_weights = any(node.op in VARIABLES for node in graph.graph_def.node)
    if has_weights and not checkpoint.with_suffix(".index").is_file():
        raise ValueError("its weights are missing; copy the whole folder, with variables/")
    return _from_meta(graph, checkpoint, path.parent / "assets")


def from_checkpoint(path: Path, text: bool) -> Program:
    """Read a ``.meta`` file. The weights lie beside it, under the rest of its name."""
    graph = _parse(meta_graph_pb2.MetaGraphDef, path, text)
    program = _from_meta(graph, path.with_suffix(""), path.parent)
    return program if program.signatures else _with_loose_ends(program)


def _from_meta(graph: Any, checkpoint: Path, folder: Path) -> Program:
    signatures = {
        name: (_sorted_tensors(signature.inputs), _sorted_tensors(signature.outputs))
        for name, signature in sorted(graph.signature_def.items())
        if not name.startswith("__saved_model_")
    }
    files = list(graph.asset_file_def)
    for packed in graph.collection_def["saved_model_assets"].any_list.value:
        files.append(meta_graph_pb2.AssetFileDef.FromString(packed.value))
    paths = {
        node_name(f.tensor_info.name): folder / PureWindowsPath(f.filename).name for f in files
    }
    # A link could put any of the user's files into the result. Hugging Face's cache links each.
    own = folder.resolve(), checkpoint.parent.parent.joinpath("saved_model.pb").resolve().parent
    assets = {name: path for name, path in paths.items() if path.resolve().parent in own}
    return Program(graph.graph_def, signatures, checkpoint=checkpoint, assets=assets)


def from_frozen_graph(path: Path, text: bool) -> Program:
    return _with_loose_ends(Program(_parse(tf.compat.v1.GraphDef, path, text), {}))


def _with_loose_ends(program: Program) -> Program:
    """Take what nothing feeds as the inputs, and what nothing reads as the outputs."""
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
    return node.op not in _NOT_RESULTS and "Summary" not in node.op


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
