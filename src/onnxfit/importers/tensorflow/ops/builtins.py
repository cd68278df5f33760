"""Operators that are one of TFLite's builtins, as they stand or with their operands rearranged."""

import re
from dataclasses import replace
from typing import Any

from onnxfit.importers.tensorflow.ops.attributes import flex, op_name, read_attributes
from onnxfit.importers.tensorflow.ops.sequences import is_sequence
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import CUSTOM, Operation, find_operation
from onnxfit.importers.tflite.schema.model import Operator

# These take the same inputs as the builtin, and name their attributes as it does its options.
_SAME_NAME = """
    Abs Add AddN ArgMax ArgMin Atan2 Bitcast BitwiseXor BroadcastArgs BroadcastTo Bucketize Cast
    Ceil ComplexAbs Cos Cumsum Div Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod Gather
    GatherNd Greater GreaterEqual Imag LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd
    LogicalNot LogicalOr MatrixDiag MatrixSetDiag Maximum Mean Minimum MirrorPad Mul Multinomial
    Neg NotEqual OneHot Pack Pad Pow RandomStandardNormal RandomUniform Range Rank Real Relu Relu6
    Reshape ResizeBilinear ReverseSequence ReverseV2 RightShift Rsqrt ScatterNd SegmentSum Select
    SelectV2 Sign Sin Slice SparseToDense Split SplitV Sqrt Square SquaredDifference Squeeze
    StridedSlice Sub Sum Tanh Tile Transpose Unique Unpack UnsortedSegmentMax UnsortedSegmentMin
    UnsortedSegmentProd UnsortedSegmentSum Where ZerosLike
"""
_BUILTINS = {
    **{name: re.sub("(?<=.)(?=[A-Z])", "_", name).upper() for name in _SAME_NAME.split()},
    **{name: f"REDUCE_{name.upper()}" for name in ("All", "Any", "Max", "Min", "Prod")},
    "AccumulateNV2": "ADD_N",
    "AddV2": "ADD",
    "BatchToSpaceND": "BATCH_TO_SPACE_ND",
    "BiasAddV1": "ADD",
    "PadV2": "PADV2",
    "RealDiv": "DIV",
    "ResourceGatherNd": "GATHER_ND",
    "Sigmoid": "LOGISTIC",
    "SpaceToBatchND": "SPACE_TO_BATCH_ND",
    "TopKV2": "TOPK_V2",
    "VariableShape": "SHAPE",
    "XlaDynamicUpdateSlice": "DYNAMIC_UPDATE_SLICE",
}


def as_builtin_operator(operator: Operator) -> Operator | None:
    name = _BUILTINS.get(operator.name.removeprefix("Flex"))
    return None if name is None else replace(operator, name=name, is_custom=False)


def as_builtin(b: Context, name: str, *inputs: Value, **options: Any) -> Any:
    """Translate this operator as the builtin of that name."""
    operator = replace(b.operator, name=name, options=options, is_custom=False, custom_options=b"")
    operation = find_operation(operator)
    if operation is None:
        raise b.unsupported("on complex numbers")
    inner = Context(b.translator, b.graph, operator, b.prefix)
    return operation.function(inner, *inputs, **operation.options(operator))


def _left_by_the_converter(b: Context, *inputs: Value, custom_options: bytes) -> Any:
    return as_builtin(b, _BUILTINS[op_name(b)], *inputs, **read_attributes(custom_options))


CUSTOM.update({f"Flex{name}": Operation(_left_by_the_converter) for name in _BUILTINS})


@flex("ConcatV2", "Concat")
def concatenate(b: Context, *inputs: Value) -> Any:
    axis, parts = (inputs[0], inputs[1:]) if op_name(b) == "Concat" else (inputs[-1], inputs[:-1])
    along = b.axis(axis)
    return b.Concat(*parts, axis=along - (along < 0 and b.output.is_complex))


@flex("GatherV2", "ResourceGather")
def gather(
    b: Context, x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0
) -> Any:
    along = batch_dims if axis is None else b.axis(axis)
    return as_builtin(b, "GATHER", x, indices, axis=along, batch_dims=batch_dims)


@flex("Shape")
def shape(b: Context, x: Value) -> Any:
    return b.vector(b.SequenceLength(x)) if is_sequence(x) else as_builtin(b, "SHAPE", x)


@flex("Softmax")
def softmax(b: Context, x: Value) -> Any:
    return as_builtin(b, "SOFTMAX", x, beta=1)


@flex("Round", "Rint")
def round_to_even(b: Context, x: Value) -> Value:
    return x if b.output.dtype.is_integer() else b.Round(x)


@flex("LRN")
def local_response(
    b: Context, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Any:
    options = {"radius": depth_radius, "bias": bias, "alpha": alpha, "beta": beta}
    return as_builtin(b, "LOCAL_RESPONSE_NORMALIZATION", x, **options)


@flex("ResizeNearestNeighbor")
def resize_nearest(
    b: Context, *inputs: Value, align_corners: bool = False, half_pixel_centers: bool = False
) -> Any:
    options = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return as_builtin(b, "RESIZE_NEAREST_NEIGHBOR", *inputs, fixed_point=False, **options)


@flex("DepthToSpace", "SpaceToDepth")
def move_blocks(b: Context, x: Value, *, block_size: int, data_format: str = "NHWC") -> Any:
    if data_format == "NCHW":
        return b.op(op_name(b), x, blocksize=block_size)
    name = "DEPTH_TO_SPACE" if op_name(b) == "DepthToSpace" else "SPACE_TO_DEPTH"
    return as_builtin(b, name, x, block_size=block_size)


@flex("BatchToSpace", "SpaceToBatch")
def square_blocks(b: Context, x: Value, margins: Value, *, block_size: int) -> Any:
    return as_builtin(b, _BUILTINS[f"{op_name(b)}ND"], x, b.vector([block_size] * 2), margins)


@flex("TopK")
def top_k(b: Context, x: Value, *, k: int) -> Any:
    return as_builtin(b, "TOPK_V2", x, b.vector(k))
