"""Running a part of a program as it was saved, with none of the conversion's edits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .freeze import VARIABLES
from .parts import Part


class Reference:
    def __init__(self, part: Part) -> None:
        scope = part.scope({})
        for node in part.nodes:  # Put back the attributes that an editable copy leaves out.
            scope.nodes[node.name].attr.MergeFrom(node.attr)
        graph = part.import_nodes(list(scope.nodes.values()), part.functions)
        self._fed = dict(
            zip(part.inputs, map(graph.get_tensor_by_name, scope.inputs), strict=False)
        )
        self._fetched = dict(zip(part.outputs, scope.outputs, strict=False)), part.program.effects
        self._restores, self._saved = [], {}
        with graph.as_default():
            for node in part.nodes:
                if node.op in VARIABLES:
                    given = tf.compat.v1.placeholder(node.attr["dtype"].type)
                    self._restores.append(
                        _assign(graph.get_tensor_by_name(f"{node.name}:0"), given)
                    )
                    self._saved[given] = part.program.read(node.name)
        self._session = tf.compat.v1.Session(graph=graph)
        self._changes = any(node.op.startswith("Assign") for node in part.every_node())
        self._is_fresh = False

    def run(self, steps: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Run each feed in turn, starting from the saved values of the variables."""
        if not self._is_fresh:
            self._session.run(self._restores, self._saved)
        self._is_fresh = not self._changes
        answers = []
        for step in steps:
            feed = {port: _for_tensorflow(step[name], port) for name, port in self._fed.items()}
            answer, _ = self._session.run(self._fetched, feed)
            answers.append({name: _for_onnx(value) for name, value in answer.items()})
        return answers


def _assign(variable: Any, value: Any) -> Any:
    if variable.dtype == tf.resource:
        return tf.raw_ops.AssignVariableOp(resource=variable, value=value)
    return tf.raw_ops.Assign(ref=variable, value=value).op


def _for_tensorflow(array: Any, port: Any) -> Any:
    return array[..., 0] + 1j * array[..., 1] if port.dtype.is_complex else array


def _for_onnx(value: Any) -> Any:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array
