"""16-bit arithmetic on a CPU, which would otherwise compute in float32 and hide overflow."""

import math

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.edit import following, interpose
from onnxfit.graph.floats import FLOAT, FLOATS, NARROW, set_element_type, tensor_type, widen
from onnxfit.graph.kinds import MOVERS, PRODUCTS
from onnxfit.graph.products import sum_length
from onnxfit.graph.scopes import all_values

_HALF = ir.DataType.FLOAT16
_TO = {dtype: ir.AttrInt64("to", int(dtype)) for dtype in FLOATS}
_COMPILED_AWAY = frozenset({"Resize", "Upsample", "Range"})


def simulate(model: ir.Model, *, rounds_float32: bool = False, sums: bool = False) -> None:
    """Turn a model into one that computes in float32 and rounds each 16-bit value as it is made.

    ``y = Add(a, b)`` in float16 becomes ``y = Cast(Cast(Add(a, b), float16), float32)``. Arithmetic
    inside one operator stays float32. ``rounds_float32`` is for a device with nothing but float16.

    With ``sums``, a product's error is as large as if each term had rounded its running sum. That
    is right only on average, so it can steer a search but not judge a result.
    """
    rounded: dict[ir.Value, ir.DataType] = {}
    for value in all_values(model.graph):
        dtype = tensor_type(value)
        if dtype == FLOAT and rounds_float32 and not _only_decides_sizes(value):
            dtype = _HALF
            if constant_tensor(value) is not None:
                set_element_type(value, dtype)
        producer = value.producer()
        is_copy = producer is not None and producer.op_type in MOVERS
        if dtype is not None and dtype in NARROW and not is_copy and value.const_value is None:
            rounded[value] = dtype
    widen(model)
    for value, dtype in rounded.items():
        if value.dtype == FLOAT:  # An opaque node's output is still really narrow.
            _round(model, value, dtype, _terms(value) if sums else 0)


def _terms(value: ir.Value) -> float:
    node = value.producer()
    return sum_length(node) if node and node.op_type in PRODUCTS else 0


def _round(model: ir.Model, value: ir.Value, dtype: ir.DataType, terms: float) -> None:
    def rounded(exact: ir.Value) -> ir.Value:
        b = following(model, value, infer=False)
        near = b.add("Cast", [b.add("Cast", [exact], _TO[dtype])], _TO[FLOAT])
        if terms <= 2:
            return near
        # On its way a sum has half of its last square, on average.
        return b.Add(exact, b.Mul(b.Sub(near, exact), np.float32(math.sqrt(terms / 2))))

    result = interpose(value, rounded)
    result.type, result.shape = value.type, value.shape


def _only_decides_sizes(value: ir.Value) -> bool:
    """Say whether a device's compiler uses a value up before anything runs."""
    uses = value.uses()
    return bool(uses) and all(user.op_type in _COMPILED_AWAY and index for user, index in uses)
