"""Adding nodes to a graph in a few words."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.names import fresh_name
from onnxfit.graph.schemas import Schema, find_schema, parse_type
from onnxfit.graph.scopes import owner
from onnxfit.graph.shapes import infer_node
from onnxfit.graph.tensors import Array

Operand = ir.Value | Array | np.generic | float | Sequence[float] | None


class _Operator(Protocol):
    def __call__(self, *inputs: Operand, **settings: Any) -> ir.Value: ...


class Builder:
    """Appends named and typed nodes to a graph, or puts them beside one of its nodes.

    ``b.ReduceMean(b.Mul(x, 2), axes=[1])`` works at every opset: a keyword becomes an input or an
    attribute as the schema says, and a Python number takes the type that its slot must have.
    """

    def __init__(
        self,
        model: ir.Model,
        graph: ir.Graph | None = None,
        *,
        before: ir.Node | None = None,
        after: ir.Node | None = None,
        prefix: str = "",
        infer: bool = True,
    ) -> None:
        """Without ``infer`` new values get no type, which is quicker for a graph that only runs."""
        self.model, self.before, self.after, self.infer = model, before, after, infer
        self.graph, self.prefix = model.graph if graph is None else graph, prefix
        if (anchor := before or after) is not None:
            self.graph, self.prefix = owner(anchor), prefix or anchor.name or ""

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def __getattr__(self, op_type: str) -> _Operator:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def op(self, op_type: str, *inputs: Operand, **settings: Any) -> ir.Value:
        """Add a node with one output, and return that."""
        return self.node(op_type, *inputs, **settings).outputs[0]

    def node(
        self, op_type: str, *inputs: Operand, outputs: int = 1, domain: str = "", **settings: Any
    ) -> ir.Node:
        """Add a node. Settings that are None are left out."""
        schema = find_schema(domain, op_type, self.model.opset_imports.setdefault(domain, 1))
        if schema is None:
            raise UnsupportedError(f"{op_type} does not exist at opset {self.opset}; raise --opset")
        operands, attributes = list(inputs), []
        for key, value in settings.items():
            if value is None:
                continue
            if (position := schema.position(key)) is None:
                attributes.append(_attribute(op_type, schema, key, value))
            else:
                operands += [None] * (position + 1 - len(operands))
                operands[position] = value
        while operands and operands[-1] is None:
            operands.pop()
        name = self._name(op_type)
        results = [ir.Value(name=fresh_name(self.model, f"{name}:{i}")) for i in range(outputs)]
        values = self._values(schema, operands)
        return self._place(ir.Node(domain, op_type, values, attributes, outputs=results, name=name))

    def add(self, op_type: str, inputs: Sequence[ir.Value], *attributes: ir.Attr) -> ir.Value:
        """As ``op``, but with no look at the schema, for a node that is added to every value."""
        result = ir.Value(name=self._name(op_type))
        self._place(ir.Node("", op_type, inputs, attributes, outputs=[result], name=result.name))
        return result

    def _place(self, node: ir.Node) -> ir.Node:
        if self.before is not None:
            self.graph.insert_before(self.before, node)
        elif self.after is not None:
            self.graph.insert_after(self.after, node)
            self.after = node
        else:
            self.graph.append(node)
        if self.infer:
            infer_node(self.model, node)
        return node

    def const(self, contents: Any, dtype: ir.DataType | None = None, name: str = "") -> ir.Value:
        """Add an initializer from a tensor, an array, or Python numbers (int64 or float32)."""
        if isinstance(contents, np.ndarray | np.generic | int | float | list | tuple | range):
            array = np.asarray(contents, None if dtype is None else dtype.numpy())
            if dtype is None and array.dtype == np.float64 and not hasattr(contents, "dtype"):
                array = array.astype(np.float32 if array.size else np.int64)
            contents = ir.Tensor(array)
        value = ir.Value(
            name=fresh_name(self.model, name) if name else self._name("const"),
            type=ir.TensorType(contents.dtype),
            shape=ir.Shape(contents.shape.numpy()),
            const_value=contents,
        )
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Cast a value, unless it has that type already."""
        return value if value.dtype == dtype else self.op("Cast", value, to=dtype)

    def _name(self, kind: str) -> str:
        return fresh_name(self.model, f"{self.prefix}/{kind}" if self.prefix else kind)

    def _values(self, schema: Schema, operands: list[Operand]) -> list[ir.Value | None]:
        given_values = [each for each in operands if type(each) is ir.Value or each is None]
        if len(given_values) == len(operands):
            return given_values
        bound = {
            schema.input(index).parameter: given.dtype
            for index, given in enumerate(operands)
            if isinstance(given, ir.Value) and schema.input(index).homogeneous
        }
        values: list[ir.Value | None] = []
        for index, given in enumerate(operands):
            if given is None or isinstance(given, ir.Value):
                values.append(given)
            elif isinstance(given, np.ndarray | np.generic):
                values.append(self.const(given))
            else:
                slot = schema.input(index)
                only = parse_type(next(iter(slot.allowed))) if len(slot.allowed) == 1 else None
                values.append(self.const(given, only.dtype if only else bound.get(slot.parameter)))
        return values


def _attribute(op_type: str, schema: Schema, name: str, value: Any) -> ir.Attr:
    kind = schema.attributes.get(name)
    match kind:
        case None:
            raise UnsupportedError(f"{op_type}-{schema.since} has no {name!r}; raise --opset")
        case ir.AttributeType.INT:
            value = int(value)
        case ir.AttributeType.INTS:
            value = [int(each) for each in value]
        case ir.AttributeType.FLOAT:
            value = float(value)
        case ir.AttributeType.FLOATS:
            value = [float(each) for each in value]
        case ir.AttributeType.TENSOR if isinstance(value, np.ndarray):
            value = ir.Tensor(value)
    return ir.Attr(name, kind, value)
