"""Operators in numpy, for folding. Parameters are named as the inputs and attributes are.

No runtime is used, since none may start under ``--no-verify``. What is missing here, such as
random operators and quantisation, is never folded.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.kinds import VIEWS
from onnxfit.graph.shapes.symbolic import bounds
from onnxfit.graph.tensors import Array

Operator = Callable[..., Any]

RESHAPING = VIEWS - {"Identity"}


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        picked = bounds(x.shape[axis], int(start), int(end), int(step))
        stop = None if picked.stop < 0 else picked.stop
        index[axis] = slice(picked.start, stop, picked.step) if picked else slice(0)
    return x[tuple(index)]


def _fill(shape: Array, value: ir.TensorProtocol | None = None) -> Array:
    return np.full(shape, 0 if value is None else value.numpy().reshape(()))


def _range(start: Array, limit: Array, delta: Array) -> Any:
    count = math.ceil((limit.item() - start.item()) / delta.item())
    return start + np.arange(count) * delta


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - _remainder(a, b, fmod=1)) // b  # ONNX rounds towards zero, numpy down.


def _remainder(a: Array, b: Array, fmod: int = 0) -> Any:
    if a.dtype.kind != "f" and not b.all():
        raise ZeroDivisionError
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _clip(x: Array, min: Any = None, max: Any = None) -> Any:
    return x if min is None and max is None else np.clip(x, min, max)


def _reduction(function: Operator) -> Operator:
    def operator(x: Array, axes: Any = None, keepdims: int = 1) -> Any:
        chosen = None if axes is None or len(axes) == 0 else tuple(axes)
        return function(x, axis=chosen, keepdims=bool(keepdims))

    return operator


def _variadic(function: Operator) -> Operator:
    return lambda *arrays: reduce(function, arrays)


MOVES: dict[str, Operator] = {
    **dict.fromkeys(RESHAPING, lambda x, *_, axes=None, axis=None, allowzero=None: x),
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "ConstantOfShape": _fill,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Slice": _slice,
    "Tile": lambda x, repeats: np.tile(x, repeats),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Trilu": lambda x, k=None, upper=1: (np.triu if upper else np.tril)(x, k.item() if k else 0),
    "Where": np.where,
}
"""Operators that only move elements, and so are exact in every type."""

ARITHMETIC: dict[str, Operator] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to, saturate=None: x,
    "Ceil": np.ceil,
    "Clip": _clip,
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mod": _remainder,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceL2": _reduction(lambda x, **where: np.sqrt(np.sum(x * x, **where))),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": _variadic(np.add),
    "Tanh": np.tanh,
    "Xor": np.logical_xor,
}


def understands(operator: Operator, attributes: Sequence[str]) -> bool:
    """Say whether a function takes all of these attributes: a newer opset may have added one."""
    code = getattr(operator, "__code__", None)
    known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return all(name in known for name in attributes)
