"""Running a node in other types, when that provably gives the same result."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant_tensor, scalar
from onnxfit.graph.edit import replace_node
from onnxfit.graph.names import fresh_name
from onnxfit.graph.node_types import typed_values
from onnxfit.graph.schemas import Schema
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.graph.tensors import INLINE_BYTES, Array, derived
from onnxfit.passes.legalize.integer_ranges import (
    SELECTING,
    Ranges,
    Span,
    capacity,
    is_whole,
    union,
)
from onnxfit.passes.weights import derive
from onnxfit.targets.profile import open_slots

Retyping = Mapping[str, DataType]
"""New element types, by type parameter."""

_INTEGERS = (DataType.INT32, DataType.INT64, DataType.INT16, DataType.UINT8, DataType.INT8)
_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16)
_WIDER_FLOATS = {
    DataType.FLOAT16: (DataType.FLOAT, DataType.DOUBLE),
    DataType.BFLOAT16: (DataType.FLOAT, DataType.DOUBLE),
    DataType.FLOAT: (DataType.DOUBLE,),
}
_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ArgMax", "ArgMin"}
_BY_ORDER = SELECTING | _COMPARING | {"Clip"}
_BY_VALUE = _BY_ORDER | {"NonZero", "Pad", "Relu", "Sign", "Trilu", "Shape"}
# In a wider integer type these overflow later, and the cast back wraps to the same result.
_WRAPPING = {"Abs", "Add", "CumSum", "MatMul", "Mul", "Neg", "ReduceSum", "Sub"}
_INTEGERS_ONLY = {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Mod", "Range", "ReduceProd"}
INDEXING = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
# The type of these operators' input is part of their meaning.
_BY_TYPE = {"BitCast", "CastLike", "EyeLike", "Bernoulli", "RandomNormalLike", "RandomUniformLike"}


def retypings(
    node: ir.Node, schema: Schema, ranges: Ranges, rounds_float32: bool
) -> Iterator[Retyping]:
    """Yield the lossless changes of type, those that change the fewest parameters first."""
    if node.domain or node.op_type in _BY_TYPE:
        return
    free, options = open_slots(schema), {}
    for parameter, values in typed_values(node, schema).items():
        is_input = values[0].producer() is not node
        if parameter in free and is_input and isinstance(values[0].type, ir.TensorType):
            options[parameter] = _holders(node, parameter, values, ranges, rounds_float32)
    for count in range(1, len(options) + 1):
        for parameters in itertools.combinations(options, count):
            for dtypes in itertools.product(*(options[name] for name in parameters)):
                yield dict(zip(parameters, dtypes, strict=True))


def _holders(
    node: ir.Node, parameter: str, values: list[ir.Value], ranges: Ranges, rounds_float32: bool
) -> list[DataType]:
    """Return the types in which the node can take and give these values unchanged."""
    dtype, op_type = values[0].dtype, node.op_type
    if dtype is None or not is_whole(dtype):
        return list(_WIDER_FLOATS.get(dtype, ())) if dtype else []
    results = [value for value in values if value.producer() is node]
    span = union(map(ranges.of, values))
    if op_type in INDEXING and parameter != "T":
        # An index outside its table is an error, in any type.
        sizes, floats = static_shape(node.inputs[0]), False
        if sizes and max(sizes) < span.magnitude:
            span = Span(-max(sizes), max(sizes))
    elif op_type in ("ReduceMax", "ReduceMin") and 0 in (dims(values[0]) or ()):
        return []  # The extreme of nothing is a limit of the type.
    elif op_type in _BY_VALUE or (op_type == "Pow" and not results):
        floats = True
    elif op_type in _WRAPPING:
        floats = all(capacity(dtype).holds(ranges.unwrapped(value)) for value in results)
    elif op_type == "Cast":
        result = (
            node.outputs[0].dtype or dtype
        )  # An integer that does not fit wraps; a float need not.
        floats = not result.is_integer() or capacity(result).holds(span)
    elif op_type in _INTEGERS_ONLY:
        floats = False
    else:
        return []

    def exact(holder: DataType) -> Span:
        rounded = rounds_float32 and holder.is_floating_point()
        return capacity(DataType.FLOAT16 if rounded else holder)

    choices: Sequence[DataType] = _INTEGERS + _FLOATS if floats else _INTEGERS
    if floats and dtype.is_integer() and dtype.bitwidth <= 16:  # Quantised, with floats beside it.
        choices = (DataType.FLOAT, *choices)
    return [holder for holder in choices if holder != dtype and exact(holder).holds(span)]


def retype(b: Builder, node: ir.Node, schema: Schema, retyping: Retyping) -> list[ir.Value]:
    """Build a copy of a node in other types, between casts."""
    inputs, retyped = list(node.inputs), {}
    for index, value in enumerate(inputs):
        if value is not None and (dtype := retyping.get(schema.input(index).parameter)):
            inputs[index] = retyped[index] = cast(b, value, dtype)
    # What only selects or compares does so as well on steps that count from their zero point.
    floats = {index: value for index, value in retyped.items() if value.dtype == DataType.FLOAT}
    zeros = map(_zero_point, floats.values() if node.op_type in _BY_ORDER else ())
    zero = next(filter(None, zeros), 0.0)
    for index, value in floats.items():
        inputs[index] = less_zero_point(b, value, zero)
    copy = copy_node(b, node, inputs)
    for index, value in enumerate(copy.outputs):
        if dtype := retyping.get(schema.output(index).parameter):
            value.type = ir.TensorType(dtype)
    # The precision planner must not narrow what stands for integers.
    before = [
        values[0].dtype for name, values in typed_values(node, schema).items() if name in retyping
    ]
    copy.meta["whole_numbers"] = any(d is not None and d.is_integer() for d in before)
    keeps_values = copy.meta["whole_numbers"] and node.op_type in _BY_VALUE
    back = cast_exactly if keeps_values else Builder.cast

    def restored(old: ir.Value, new: ir.Value) -> ir.Value:
        steps = plus_zero_point(b, new, zero) if new.dtype == DataType.FLOAT else new
        return back(b, steps, old.dtype) if old.dtype else new

    return [
        restored(old, new) if new.name else new
        for old, new in zip(node.outputs, copy.outputs, strict=True)
    ]


def reads_shifted_steps(node: ir.Node) -> bool:
    """Say whether a node only selects or compares what a lowered quantiser has made integers."""
    casts = (value for value in node.inputs if value and _before_exact_cast(value) is not value)
    return node.op_type in _BY_ORDER and any(_zero_point(_before_exact_cast(v)) for v in casts)


def plus_zero_point(b: Builder, steps: ir.Value, zero: float) -> ir.Value:
    """Shift whole numbers, in a way that ``less_zero_point`` undoes with no node."""
    if zero and (maker := (steps := b.Add(steps, zero)).producer()) is not None:
        maker.meta["adds_zero_point"] = True
    return steps


def less_zero_point(b: Builder, steps: ir.Value, zero: float) -> ir.Value:
    if zero and zero == _zero_point(steps) and (maker := steps.producer()) is not None:
        return maker.inputs[0] or steps
    return b.Sub(steps, zero) if zero else steps


def _zero_point(steps: ir.Value) -> float:
    maker = steps.producer()
    return (scalar(maker.inputs[1]) or 0.0) if maker and "adds_zero_point" in maker.meta else 0.0


def copy_node(b: Builder, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    """Add a node like another, under a new name, that reads other inputs."""
    name = fresh_name(b.model, f"{b.prefix}/{node.op_type}")
    outputs = [
        ir.Value(
            name=old.name and fresh_name(b.model, f"{name}:{i}"), type=old.type, shape=old.shape
        )
        for i, old in enumerate(node.outputs)
    ]
    attributes = node.attributes.values()
    copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name)
    if b.before is None:
        b.graph.append(copy)
    else:
        b.graph.insert_before(b.before, copy)
    return copy


def cast(b: Builder, value: ir.Value, dtype: DataType) -> ir.Value:
    """Cast a value. A constant mostly needs no node, and so no kernel."""
    value = _before_exact_cast(value)
    tensor = constant_tensor(value)
    # A table of bytes stays small in the file.
    if (
        tensor is None
        or tensor.dtype == dtype
        or (tensor.dtype.bitwidth == 8 and tensor.size > INLINE_BYTES)
    ):
        return b.cast(value, dtype)
    return b.const(
        derived(lambda: tensor.numpy().astype(dtype.numpy()), dtype, tensor.shape.numpy())
    )


def cast_exactly(b: Builder, value: ir.Value, dtype: DataType) -> ir.Value:
    """Cast numbers that the type is known to hold. A later ``cast`` reads them from before it."""
    result = b.cast(value, dtype)
    if result is not value and (maker := result.producer()) is not None:
        maker.meta["is_exact"] = True
    return result


def skip_exact_casts(model: ir.Model) -> None:
    """Remove each Cast that only undoes one from ``cast_exactly``."""
    for node in all_nodes(model.graph):
        if node.op_type == "Cast" and (given := node.inputs[0]) is not None:
            source = _before_exact_cast(given)
            if source is not given and source.dtype == node.outputs[0].dtype:
                replace_node(model, node, source)


def _before_exact_cast(value: ir.Value) -> ir.Value:
    maker = value.producer()
    return (maker.inputs[0] if maker and maker.meta.get("is_exact") else None) or value


def flipped(tensor: ir.TensorProtocol, dtype: DataType) -> ir.TensorProtocol:
    """Turn int8 into uint8 by adding 128, or back."""

    def compute() -> Array:
        return (tensor.numpy().view(np.uint8) ^ np.uint8(128)).view(dtype.numpy())

    return derive(compute, dtype, tensor.shape.numpy(), [tensor])
