"""Operators that have a builtin, which the converter avoids for some types and ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnxfit.importers.tensorflow.ops.attributes import flex, read_attributes
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import find_operation

# These take the same inputs as the builtin, and name their attributes as it does its options.
_AS_BUILTIN = {
    "Abs": "ABS",
    "Add": "ADD",
    "AddN": "ADD_N",
    "AddV2": "ADD",
    "BroadcastTo": "BROADCAST_TO",
    "Cast": "CAST",
    "ComplexAbs": "COMPLEX_ABS",
    "Cos": "COS",
    "Equal": "EQUAL",
    "Exp": "EXP",
    "ExpandDims": "EXPAND_DIMS",
    "Fill": "FILL",
    "FloorDiv": "FLOOR_DIV",
    "FloorMod": "FLOOR_MOD",
    "GatherNd": "GATHER_ND",
    "Greater": "GREATER",
    "GreaterEqual": "GREATER_EQUAL",
    "Imag": "IMAG",
    "Less": "LESS",
    "LessEqual": "LESS_EQUAL",
    "Log": "LOG",
    "Maximum": "MAXIMUM",
    "Mean": "MEAN",
    "Minimum": "MINIMUM",
    "Mul": "MUL",
    "Neg": "NEG",
    "NotEqual": "NOT_EQUAL",
    "Pack": "PACK",
    "Pad": "PAD",
    "PadV2": "PADV2",
    "Pow": "POW",
    "Range": "RANGE",
    "Real": "REAL",
    "RealDiv": "DIV",
    "Reshape": "RESHAPE",
    "ReverseV2": "REVERSE_V2",
    "Select": "SELECT",
    "SelectV2": "SELECT_V2",
    "Shape": "SHAPE",
    "Sin": "SIN",
    "Slice": "SLICE",
    "Split": "SPLIT",
    "SplitV": "SPLIT_V",
    "Sqrt": "SQRT",
    "Square": "SQUARE",
    "Squeeze": "SQUEEZE",
    "StridedSlice": "STRIDED_SLICE",
    "Sub": "SUB",
    "Sum": "SUM",
    "Tile": "TILE",
    "Transpose": "TRANSPOSE",
    "Unpack": "UNPACK",
    "ZerosLike": "ZEROS_LIKE",
}


def as_builtin(b: Context, name: str, *inputs: Value, **options: Any) -> Any:
    """Translate this operator as the builtin of that name."""
    operator = replace(b.operator, name=name, options=options, is_custom=False, custom_options=b"")
    operation = find_operation(operator)
    if operation is None:
        raise b.unsupported("on complex numbers")
    inner = Context(b.translator, b.graph, operator, b.prefix)
    return operation.function(inner, *inputs, **operation.options(operator))


@flex(*_AS_BUILTIN)
def same_as_builtin(b: Context, *inputs: Value, custom_options: bytes) -> Any:
    name = _AS_BUILTIN[b.operator.name.removeprefix("Flex")]
    return as_builtin(b, name, *inputs, **read_attributes(custom_options))


@flex("ConcatV2")
def concatenate(b: Context, *inputs: Value) -> Any:
    return as_builtin(b, "CONCATENATION", *inputs[:-1], axis=b.static(inputs[-1], "an axis"))


@flex("GatherV2")
def gather(b: Context, x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Any:
    along = b.static(axis, "an axis")
    return as_builtin(b, "GATHER", x, indices, axis=along, batch_dims=batch_dims)
