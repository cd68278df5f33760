"""The worker's graph as the records that the translator reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.tensors import MappedTensor
from onnxfit.importers.tensorflow.ops.builtins import as_builtin_operator
from onnxfit.importers.tflite.schema.model import Model, Operator, Subgraph, Tensor

Record = Mapping[str, Any]


def read_records(graph: Record, weights: Path) -> Model:
    """A tensor is named ``node`` or ``node:1``, and an operator with no builtin ``FlexName``."""
    reader = _Reader(weights)
    reader.subgraph(graph, "main")
    return Model(weights, "", [reader.subgraphs[at] for at in sorted(reader.subgraphs)], {}, {})


class _Reader:
    def __init__(self, weights: Path) -> None:
        self._weights, self._count = weights, 0
        self.subgraphs: dict[int, Subgraph] = {}

    def subgraph(self, graph: Record, name: str) -> int:
        index, self._count = self._count, self._count + 1
        tensors = {key: self._tensor(key, record) for key, record in graph["tensors"].items()}
        operators = [self._operator(node, tensors) for node in graph["nodes"]]
        inputs, outputs = ([tensors[key] for key in graph[side]] for side in ("inputs", "outputs"))
        self.subgraphs[index] = Subgraph(name, list(tensors.values()), inputs, outputs, operators)
        return index

    def _tensor(self, key: str, record: Record) -> Tensor:
        sizes = None if record["sizes"] is None else tuple(record["sizes"])
        shape = tuple(1 if size is None else size for size in sizes or ())
        signature = sizes if sizes and None in sizes else ()
        tensor = Tensor(key.removesuffix(":0"), record["type"].upper(), shape, signature, sizes)
        if "offset" not in record and "array" not in record:
            return tensor
        if tensor.dtype is ir.DataType.UNDEFINED:
            raise UnsupportedError(f"the constant {tensor.name} has a type that ONNX lacks")
        if "offset" in record:
            carried = shape + (2,) * tensor.is_complex
            tensor.data = MappedTensor(self._weights, record["offset"], tensor.dtype, carried)
        elif tensor.type == "STRING":
            tensor.data = ir.StringTensor(record["array"], shape=ir.Shape(shape))
        else:
            tensor.data = ir.Tensor(record["array"])
        return tensor

    def _operator(self, node: Record, tensors: Mapping[str, Tensor]) -> Operator:
        inputs, outputs = ([tensors[key] for key in node[side]] for side in ("inputs", "outputs"))
        bodies = [self.subgraph(body, node["name"]) for body in node["bodies"]]
        if node["op"].endswith("While"):
            options = {"body_subgraph_index": bodies[0], "cond_subgraph_index": bodies[1]}
            return Operator("WHILE", inputs, outputs, options)
        if bodies:
            return self._choice(inputs, outputs, bodies)
        options = {key: _text(value) for key, value in node["attributes"].items()}
        operator = Operator(f"Flex{node['op']}", inputs, outputs, options, is_custom=True)
        return as_builtin_operator(operator) or operator

    def _choice(
        self, inputs: Sequence[Tensor], outputs: list[Tensor], bodies: list[int]
    ) -> Operator:
        """Return an If, or a Case as a chain of them. Any index but the others' takes the last."""
        if len(bodies) == 1:
            options = {"decomposition_subgraph_index": bodies[0]}
            return Operator("STABLEHLO_COMPOSITE", inputs[1:], outputs, options)
        if len(bodies) > 2:
            given, made = [replace(t, data=None) for t in inputs], [replace(t) for t in outputs]
            one, rest = replace(given[0], data=ir.Tensor(np.array(1, np.int32))), replace(given[0])
            inner = self._choice([rest, *given[1:]], made, bodies[1:])
            operators = [Operator("SUB", [given[0], one], [rest]), inner]
            self.subgraphs[self._count] = Subgraph("case", [*given, *made], given, made, operators)
            bodies, self._count = [bodies[0], self._count], self._count + 1
            first = self.subgraphs[bodies[0]]
            first.inputs, inputs = [replace(given[0]), *first.inputs], [inputs[0], *inputs]
        options = {"else_subgraph_index": bodies[0], "then_subgraph_index": bodies[1]}
        return Operator("IF", inputs, outputs, options)


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_text, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
