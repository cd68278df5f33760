"""Writing a frozen graph as plain records, with what is constant in it computed by TensorFlow."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from .freeze import is_write
from .scopes import (
    BRANCHES,
    LOOPS,
    SHAPES,
    TABLES,
    VARIABLES,
    Node,
    Scope,
    Unconvertible,
    definition,
    node_name,
    results,
)
from .xla import to_flatbuffer

Record = dict[str, Any]

_INLINE_BYTES, _SPARE_BYTES = 1 << 10, 1 << 20
_FILLS = ("Fill", "BroadcastTo", "Tile")


def evaluate(node: Node, arrays: Sequence[Any]) -> list[Any]:
    """Run one node on TensorFlow's own kernel."""
    settings = []
    for formal in definition(node.op).attr:
        settings += [formal.name, _plain(node.attr[formal.name], tf.TensorShape)]
    tensors, count = [tf.constant(array) for array in arrays], len(results(node, {}))
    outputs = execute.execute(node.op.encode(), count, tensors, tuple(settings), context.context())
    return [
        np.asarray(each.numpy(), object if each.dtype == tf.string else None) for each in outputs
    ]


def _plain(attribute: Any, shape: Callable[[Any], Any]) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        items = attribute.list
        return [*items.i, *items.f, *items.b, *items.s, *items.type, *map(shape, items.shape)]
    if kind == "shape":
        return shape(attribute.shape)
    return getattr(attribute, kind) if kind in ("i", "f", "b", "s", "type") else None


def _sizes(shape: Any) -> list[int | None] | None:
    known = tf.TensorShape(shape)
    return None if known.rank is None else list(known.as_list())


class Exporter:
    """``read`` gives a variable's value, or a table's keys and values. Weights go into one file."""

    def __init__(self, read: Callable[[str], Any], supported: Collection[str], weights: IO[bytes]):
        self._read, self._supported, self._weights = read, supported, weights
        self._programs, self._offsets = 0, dict[bytes, int]()

    def graph(self, scope: Scope, outer: Sequence[Any] = ()) -> Record:
        """Return the nodes in order, and each tensor's type, sizes and contents.

        ``outer`` has the value of each argument that is constant and small.
        """
        known = {
            t: array for t, array in zip(scope.inputs, outer, strict=False) if array is not None
        }
        nodes, readers = [], scope.readers()
        for node in scope.nodes.values():
            arrays = [known.get(tensor) for tensor in node.input]
            if node.op == "Placeholder":
                continue
            if is_write(node):
                raise Unconvertible(
                    f"{node.op} changes {node_name(node.input[0])!r}, and a variable may only be"
                    " assigned whole, outside loops and branches"
                )
            if node.op in TABLES:
                names = [f"{node.name}:keys", f"{node.name}:values"]
                known.update(zip(names, self._read(node.name), strict=True))
                nodes.append({**self._node(scope, node, []), "op": "HashTableV2", "inputs": names})
            elif folded := self._folded(node, arrays, [len(readers[t]) for t in node.input]):
                known.update((f"{node.name}:{index}", array) for index, array in enumerate(folded))
            else:
                nodes.append(self._node(scope, node, arrays))
        outputs = [tensor for tensor in scope.outputs if tensor[0] != "^"]
        tensors = {}
        for tensor in [
            *scope.inputs,
            *outputs,
            *(t for n in nodes for t in n["inputs"] + n["outputs"]),
        ]:
            if tensor in known and tensor not in tensors and tensor not in scope.inputs:
                tensors[tensor] = self._constant(known[tensor])
            elif tensor not in tensors:
                kind = tf.as_dtype(scope.dtype(tensor)).base_dtype.name
                tensors[tensor] = {"type": kind, "sizes": _sizes(scope.shape(tensor))}
        return {"inputs": scope.inputs, "outputs": outputs, "nodes": nodes, "tensors": tensors}

    def _folded(
        self, node: Node, arrays: Sequence[Any], readers: Sequence[int]
    ) -> list[Any] | None:
        """Compute a constant, unless the importer can say the same in far fewer bytes."""
        if node.op == "Const" or node.op in VARIABLES:
            is_stored = node.op == "Const"
            array = (
                tf.make_ndarray(node.attr["value"].tensor) if is_stored else self._read(node.name)
            )
            kind = tf.as_dtype(node.attr["dtype"].type)  # Widening changes only this.
            return [np.asarray(array, kind.as_numpy_dtype if kind.is_floating else None)]
        types = {dtype for _, dtype in results(node, {})}
        if any(array is None for array in arrays) or tf.variant.as_datatype_enum in types:
            return None
        if (
            definition(node.op).is_stateful
            or node.op.startswith("Xla")
            or node.op in (*LOOPS, *BRANCHES)
        ):
            return None
        private = sum(
            array.nbytes for array, count in zip(arrays, readers, strict=True) if count == 1
        )
        if node.op in _FILLS and np.prod(arrays[node.op != "Fill"], dtype=float) > _INLINE_BYTES:
            return None
        try:
            found = evaluate(node, arrays)
        except tf.errors.OpError:  # It may lie in a branch that never runs.
            return None
        most = private + (_INLINE_BYTES if node.op == "Cast" else _SPARE_BYTES)
        is_small = sum(array.nbytes for array in found) <= most
        return found if is_small or node.op not in self._supported else None

    def _node(self, scope: Scope, node: Node, arrays: Sequence[Any]) -> Record:
        attributes = {
            key: _plain(value, _sizes) for key, value in node.attr.items() if key != SHAPES
        }
        bodies = scope.bodies.get(node.name, [])
        outer: Sequence[Any] = ()
        if node.op in BRANCHES:
            outer = [None if a is None or a.nbytes > _INLINE_BYTES else a for a in arrays[1:]]
            if arrays[0] is not None:  # What the other side does, such as training, is no matter.
                taken = int(arrays[0].item())
                bodies = [bodies[taken if 0 <= taken < len(bodies) else -1]]
        elif node.op.startswith("Xla") and node.op not in self._supported:
            self._programs += 1
            path = Path(self._weights.name).with_name(f"xla_{self._programs}.tflite")
            specs = [tf.TensorSpec(scope.shape(t), scope.dtype(t)) for t in node.input]
            path.write_bytes(to_flatbuffer(node, arrays, specs))
            fed = [index for index, array in enumerate(arrays) if array is None]
            attributes = {"file": path.name.encode(), "fed": fed}
        return {
            "name": node.name,
            "op": "OnnxfitProgram" if "fed" in attributes else node.op,
            "inputs": list(node.input),
            "outputs": [f"{node.name}:{index}" for index in range(len(results(node, {})))],
            "attributes": attributes,
            "bodies": [self.graph(body, outer) for body in bodies],
        }

    def _constant(self, array: Any) -> Record:
        kind = "string" if array.dtype.kind in "OS" else array.dtype.name
        record = {"type": kind, "sizes": list(array.shape)}
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], -1)
        if kind == "string" or array.nbytes <= _INLINE_BYTES:
            return {**record, "array": array}
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        # Equal weights get one place, and so become one initializer.
        if (digest := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[digest] = self._weights.seek(-(-self._weights.tell() // 64) * 64)
            self._weights.write(content)
        return {**record, "offset": self._offsets[digest]}
