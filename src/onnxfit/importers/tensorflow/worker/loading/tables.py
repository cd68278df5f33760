"""The keys and values of lookup tables, read from the nodes that would fill them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..export import evaluate
from ..safety import is_unsafe
from ..scopes import Node, Scope, Unconvertible, node_name, operands, origin, output_index

_FROM_TENSORS = ("LookupTableImportV2", "InitializeTableV2", "LookupTableImport", "InitializeTable")
_FROM_FILE = ("InitializeTableFromTextFileV2", "InitializeTableFromTextFile")
FILLERS = (*_FROM_TENSORS, *_FROM_FILE)


def table_name(node: Node) -> str:
    """Several nodes may name one table."""
    return str(node.attr["shared_name"].s.decode(errors="replace") or node.name)


def read_table(
    scope: Scope, table: Node, assets: Mapping[str, Path], restore: Callable[[Node, int], Any]
) -> tuple[Any, Any]:
    """``scope`` is the set-up, ``assets`` has files by node, and ``restore`` reads weights."""

    def value(tensor: str) -> Any:
        node = scope.producer(tensor := origin(scope, tensor))
        if node.op == "Const":
            return tf.make_ndarray(node.attr["value"].tensor)
        if node.op == "RestoreV2":
            return restore(node, output_index(tensor))
        if is_unsafe(node) or not operands(node):
            raise Unconvertible(f"the lookup table {table.name!r} is filled from {node.op}")
        return evaluate(node, [value(given) for given in operands(node)])[output_index(tensor)]

    for node in reversed(scope.nodes.values()):
        if node.op in FILLERS:
            handle, *given = operands(node)
            if table_name(scope.producer(origin(scope, handle))) != table_name(table):
                continue
            if node.op in _FROM_TENSORS:
                return value(given[0]), value(given[1])
            return _from_file(table, node, _asset(scope, given[0], assets))
    raise Unconvertible(
        f"nothing in it fills the lookup table {table.name!r}. Export a SavedModel, or keep the"
        " tables' initialiser among the outputs when you freeze the graph"
    )


def _asset(scope: Scope, tensor: str, assets: Mapping[str, Path]) -> Path:
    """TensorFlow 2 keeps a file's name in a variable, which starts from a node that is fed."""
    names = [source := node_name(origin(scope, tensor))]
    names += [
        node_name(origin(scope, node.input[1]))
        for node in scope.nodes.values()
        if node.op == "AssignVariableOp" and node_name(node.input[0]) == source
    ]
    if not (found := [assets[name] for name in names if name in assets]):
        raise Unconvertible("a lookup table reads a file that is not among a SavedModel's assets")
    if not found[0].is_file():
        raise Unconvertible(f"its vocabulary {found[0]} is missing; copy the whole folder")
    return found[0]


def _from_file(table: Node, filler: Node, path: Path) -> tuple[Any, Any]:
    types = table.attr["key_dtype"].type, table.attr["value_dtype"].type
    given = filler.attr
    initializer = tf.lookup.TextFileInitializer(
        str(path),
        types[0],
        given["key_index"].i,
        types[1],
        given["value_index"].i,
        given["vocab_size"].i if given["vocab_size"].i > 0 else None,
        given["delimiter"].s.decode(),
        value_index_offset=given["offset"].i,
    )
    default = np.zeros((), tf.as_dtype(types[1]).as_numpy_dtype) if types[1] != tf.string else ""
    keys, values = tf.lookup.StaticHashTable(
        initializer, default, experimental_is_anonymous=True
    ).export()
    return keys.numpy(), values.numpy()
