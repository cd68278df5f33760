"""Reductions over axes."""

import numpy as np

from onnxfit.graph.constants import constant
from onnxfit.graph.shapes import rank
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


@builtin(*_REDUCTIONS)
def reduce(b: Context, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return _reduce(b, _REDUCTIONS[b.operator.name], x, axes, keep_dims)


@builtin("REDUCE_ANY", "REDUCE_ALL")
def reduce_logically(b: Context, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    op_type = "ReduceMax" if b.operator.name == "REDUCE_ANY" else "ReduceMin"
    return b.Greater(_reduce(b, op_type, b.widened(x), axes, keep_dims), 0)


@builtin("ARG_MAX", "ARG_MIN", stored=True)
def arg_extreme(b: Context, x: Value, axis: Value) -> Value:
    """In both formats the first of equals wins."""
    op_type = "ArgMax" if b.operator.name == "ARG_MAX" else "ArgMin"
    return b.op(op_type, b.widened(x), axis=b.axis(axis), keepdims=0)


def _reduce(b: Context, op_type: str, x: Value, axes: Value, keep_dims: bool) -> Value:
    """TFLite's axes may repeat, and an empty list reduces nothing."""
    listed, count = constant(axes), rank(x)
    if listed is None:
        return b.op(
            op_type, b.widened(x), b.vector(axes), keepdims=keep_dims, noop_with_empty_axes=1
        )
    if not listed.size or count == 0:
        return x
    distinct = np.unique(listed if count is None else listed % count)
    return b.op(op_type, b.widened(x), distinct.tolist(), keepdims=keep_dims)
