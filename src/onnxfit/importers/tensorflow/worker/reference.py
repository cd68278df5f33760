"""Running a part of a program as it was saved, with none of the conversion's edits."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .control_flow import inline
from .parts import Part
from .scopes import TABLES, VARIABLES, Node, make_constant, make_node, node_name, results

_DRAWS = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
_SEEDED_DRAWS = (
    "StatelessRandomUniformV2",
    "StatelessRandomNormalV2",
    "StatelessTruncatedNormalV2",
)

Feeds = Sequence[Mapping[str, Any]]


class Reference:
    def __init__(self, part: Part, free: Collection[str] | None = None, pin: float = 0.0) -> None:
        """With ``free``, calls are inlined so that their tensors show, and all but those nodes draw
        only the number ``pin``."""
        scope, functions = part.scope({}), part.functions
        for node in part.nodes:  # Put back the attributes that an editable copy leaves out.
            scope.nodes[node.name].attr.MergeFrom(node.attr)
        if free is not None:
            inline(scope, part.program.library)
            scope.nodes.update(
                (node.name, node) for node in _pinned(scope.nodes.values(), free, pin)
            )
            functions = {name: _pinned_function(each, pin) for name, each in functions.items()}
        graph = part.import_nodes(list(scope.nodes.values()), functions)
        self._fed = dict(
            zip(part.inputs, map(graph.get_tensor_by_name, scope.inputs), strict=False)
        )
        self._scope, self._effects = scope, part.program.effects
        self._outputs = dict(zip(part.outputs, scope.outputs, strict=False))
        self._restores, self._saved, tables = [], {}, []
        with graph.as_default():
            for node in part.nodes:
                if node.op in VARIABLES:
                    given = tf.compat.v1.placeholder(node.attr["dtype"].type)
                    self._restores.append(
                        _assign(graph.get_tensor_by_name(f"{node.name}:0"), given)
                    )
                    self._saved[given] = part.program.read(node.name)
                elif node.op in TABLES:
                    handle = graph.get_tensor_by_name(f"{node.name}:0")
                    tables.append(_fill(handle, *part.program.read(node.name)))
        self._session = tf.compat.v1.Session(graph=graph)
        self._session.run(tables)
        self._changes = any(node.op.startswith("Assign") for node in part.every_node())
        self._is_fresh = False

    def has(self, tensor: str) -> bool:
        node = self._scope.nodes.get(node_name(tensor))
        return node is not None and bool(results(node, {}))

    def run(self, steps: Feeds, tensors: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """Run each feed in turn, starting from the saved values of the variables."""
        if not self._is_fresh:
            self._session.run(self._restores, self._saved)
        self._is_fresh = not self._changes
        answers = []
        for step in steps:
            feed = {given: _for_tensorflow(step[name], given) for name, given in self._fed.items()}
            *_, answer = self._session.run(
                (self._effects, self._outputs, tensors or self._outputs), feed
            )
            answers.append({name: _for_onnx(value) for name, value in answer.items()})
        return answers


def _pinned(
    nodes: Iterable[Node], free: Collection[str], pin: float, suffix: str = ""
) -> list[Node]:
    """Return a Fill, and its constant, for the place of each random node."""
    found = []
    for node in nodes:
        if node.op in (*_DRAWS, *_SEEDED_DRAWS) and node.name not in free:
            dtype, shape = tf.as_dtype(node.attr["dtype"].type), node.input[0]
            number = make_constant(f"{node.name}/pinned", np.array(pin, dtype.as_numpy_dtype))
            # In TensorFlow 1 this edge puts the constant inside the loop or branch.
            number.input.extend([] if suffix else [f"^{node_name(shape)}"])
            index = node.attr["T" if node.op in _DRAWS else "Tshape"]
            given = [shape, f"{number.name}{suffix}:0"]
            found += [number, make_node("Fill", node.name, given, T=dtype, index_type=index)]
    return found


def _pinned_function(function: Any, pin: float) -> Any:
    copy = type(function)()
    copy.CopyFrom(function)
    nodes = {node.name: node for node in function.node_def}
    nodes.update((node.name, node) for node in _pinned(function.node_def, (), pin, ":output"))
    del copy.node_def[:]
    copy.node_def.extend(nodes.values())
    return copy


def _assign(variable: Any, value: Any) -> Any:
    if variable.dtype == tf.resource:
        return tf.raw_ops.AssignVariableOp(resource=variable, value=value)
    return tf.raw_ops.Assign(ref=variable, value=value).op


def _fill(table: Any, keys: Any, values: Any) -> Any:
    fill = (
        tf.raw_ops.LookupTableImportV2
        if table.dtype == tf.resource
        else tf.raw_ops.LookupTableImport
    )
    types = (table.op.get_attr(name) for name in ("key_dtype", "value_dtype"))
    keys, values = map(tf.constant, (keys, values), types, strict=True)
    return fill(table_handle=table, keys=keys, values=values)


def _for_tensorflow(array: Any, given: Any) -> Any:
    return array[..., 0] + 1j * array[..., 1] if given.dtype.is_complex else array


def _for_onnx(value: Any) -> Any:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    if array.dtype != object:
        return array
    texts = [
        each.decode(errors="replace") if isinstance(each, bytes) else each for each in array.flat
    ]
    return np.array(texts, object).reshape(array.shape)
