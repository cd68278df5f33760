"""Walking subgraphs, and what happens around each operator's function."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.errors import InputError
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import owner
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import MappedTensor
from onnxfit.importers.tflite import ops as ops  # Fills the registry.
from onnxfit.importers.tflite.context import ACTIVATION_RANGES, FLOAT, Context, Value, settings_of
from onnxfit.importers.tflite.registry import Operation, find_operation, missing_operators
from onnxfit.importers.tflite.schema.model import Model, Operator, Tensor
from onnxfit.importers.tflite.state import State

MOST_NESTING = 32
MOST_OPERATORS = 1_000_000
"""After inlining, which can multiply them."""

# What a function raises on operands or options that contradict each other.
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, struct.error)

Scope = dict[Tensor, Any]
"""Each tensor's stored value. For a resource or a variant, whatever its operators agree on."""


class Translator:
    """Builds one ONNX model from one TFLite file."""

    def __init__(self, source: Model, model: ir.Model, operators: Sequence[Operator]) -> None:
        """``operators`` are all that may be met, so that one error can list the missing."""
        self.source, self.model, self._operators = source, model, operators
        self.state = State(model)
        self.constants: dict[Hashable, Value] = {}
        self.memory: dict[Hashable, Any] = {}
        """What operators leave for later ones, such as the contents of a hash table."""
        self._depth = self._count = 0

    def call(
        self, graph: ir.Graph, index: int, arguments: Sequence[Any], wanted: Sequence[Tensor] = ()
    ) -> list[Any]:
        """Translate a whole subgraph into a graph, and return its outputs or other tensors."""
        subgraph = self.source.subgraphs[index]
        if self._depth == MOST_NESTING:
            raise InputError(f"subgraphs call themselves, or nest more than {MOST_NESTING} deep")
        self._depth += 1
        scope = dict(zip(subgraph.inputs, arguments, strict=True))
        self.run(graph, subgraph.operators, scope)
        self._depth -= 1
        b = self.context(graph, subgraph.name or "subgraph")
        return [self.stored(b, scope, tensor) for tensor in wanted or subgraph.outputs]

    def context(self, graph: ir.Graph, prefix: str) -> Context:
        """Return a builder for nodes that belong to no operator."""
        return Context(self, graph, Operator(prefix, (), ()), prefix)

    def before(self, node: ir.Node) -> Context:
        b = self.context(owner(node), name_of(node))
        b.before = node
        return b

    def run(self, graph: ir.Graph, operators: Sequence[Operator], scope: Scope) -> None:
        """Translate operators in order, adding their results to the scope."""
        self._count += len(operators)
        if self._count > MOST_OPERATORS:
            raise InputError(f"the model has over {MOST_OPERATORS:,} operators")
        for operator in operators:
            name = operator.outputs[0].name if operator.outputs else ""
            # The converter joins the names of all the nodes that it fused.
            b = Context(self, graph, operator, name.partition(";")[0] or operator.name)
            try:
                with np.errstate(all="ignore"):  # Scales are whatever the file says.
                    self.translate(b, scope)
            except _MALFORMED as error:
                raise InputError(
                    f"the {operator.title} operator at {b.prefix} is malformed: {error}"
                ) from error

    def stored(self, b: Context, scope: Scope, tensor: Tensor) -> Any:
        """Return a tensor's value in the type that the file gives it."""
        if tensor in scope:
            return scope[tensor]
        if tensor.is_variable:
            real = self._variable(tensor)
            return b.quantize(real, tensor) if tensor.is_quantized else real
        data = tensor.data
        if data is None and 0 in tensor.shape:
            data = ir.Tensor(np.zeros(tensor.shape, tensor.dtype.numpy()))
        if data is None:
            raise InputError(
                f"nothing computes the tensor {tensor.name!r}: the model is damaged, or its weights"
                " were stripped"
            )
        key: Hashable = tensor
        if isinstance(data, MappedTensor):  # Tied weights are several tensors on one buffer.
            key = (data.offset, tensor.type, tensor.shape)
        return b.shared(key, tensor.name.partition(";")[0], lambda: data)

    def _variable(self, tensor: Tensor) -> Value:
        """A quantised variable starts at its zero point, so its input holds real numbers."""
        dtype = FLOAT if tensor.is_quantized else tensor.dtype
        return self.state.read(tensor, tensor.name, dtype, tensor.shape)

    def translate(self, b: Context, scope: Scope) -> None:
        operator = b.operator
        operation = find_operation(operator)
        if operation is None:
            missing = (each for each in self._operators if find_operation(each) is None)
            raise missing_operators({each.title for each in missing})
        inputs = [
            None if tensor is None else self._argument(b, scope, tensor, operation)
            for tensor in operator.inputs
        ]
        options = operation.options(operator)
        results = operation.function(b, *inputs, **options)
        if not isinstance(results, list | tuple):
            results = [] if results is None else [results]
        fused = operator.options.get("fused_activation_function", "NONE")
        if "fused_activation_function" in options:
            fused = "NONE"
        for tensor, result in zip(operator.outputs, results, strict=True):
            if isinstance(result, Value) and tensor.dtype is not ir.DataType.UNDEFINED:
                result = _finish(b, result, tensor, fused, inputs)
                _describe(result, tensor)
            scope[tensor] = result

    def _argument(self, b: Context, scope: Scope, tensor: Tensor, operation: Operation) -> Any:
        if operation.stored:
            return self.stored(b, scope, tensor)
        if tensor.is_variable and tensor not in scope:
            return self._variable(tensor)
        return b.real(self.stored(b, scope, tensor), tensor)


def _finish(
    b: Context, value: Value, tensor: Tensor, activation: str, inputs: Sequence[Any]
) -> Value:
    """Apply the fused activation, and bring a result to its tensor's type."""
    if value.type is None:
        value.type = ir.TensorType(FLOAT if tensor.is_quantized else tensor.dtype)
    quantizes = tensor.is_quantized and value.dtype == FLOAT
    if activation == "NONE" and not quantizes:
        return b.cast(value, tensor.dtype)
    # Runtimes fuse these nodes into the one before them, so a change of layout has to come last.
    node = None if value in inputs else value.producer()
    per_axis = tensor.quantization is not None and tensor.quantization.scale.ndim
    if node and node.op_type in ("Transpose", "Reshape") and not per_axis:
        inner, *others = filter(None, node.inputs)
        inner = _finish(b, inner, tensor, activation, inputs)
        return b.op(node.op_type, inner, *others, **settings_of(node))
    if not quantizes:
        return b.cast(b.activation(value, activation), tensor.dtype)
    if activation not in ACTIVATION_RANGES or tensor.dtype.bitwidth != 8 or per_axis:
        return b.quantize(b.activation(value, activation), tensor)
    # Clipping the integers gives the same result, and mostly their own range does it already.
    value, limits = b.quantize(value, tensor), _stored_range(activation, tensor)
    return value if limits == [tensor.dtype.min, tensor.dtype.max] else b.Clip(value, *limits)


def _stored_range(activation: str, tensor: Tensor) -> list[int]:
    assert tensor.quantization is not None
    real = [np.inf if limit is None else limit for limit in ACTIVATION_RANGES[activation]]
    stored = np.round(np.divide(real, tensor.quantization.scale)) + tensor.quantization.zero_point
    return [int(limit) for limit in stored.clip(tensor.dtype.min, tensor.dtype.max)]


def _describe(value: Value, tensor: Tensor) -> None:
    """Add the sizes that the file knows and inference did not find.

    A size that follows an input's stays dynamic: tools that free a model's batch size often leave
    the inner tensors as they were.
    """
    if tensor.dims is None:
        return
    declared, found = tensor.carried(tensor.dims), dims(value)
    if value.shape is None or found is None:
        value.shape = ir.Shape(declared)
    elif None in found and len(found) == len(declared):
        value.shape = ir.Shape(
            size if isinstance(size, int) or size.value or known is None else known
            for size, known in zip(value.shape, declared, strict=True)
        )
