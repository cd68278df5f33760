"""Real arithmetic that TFLite has no builtin for."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import scalar
from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tensorflow.ops.builtins import as_builtin
from onnxfit.importers.tflite.context import INT64, Context, Value
from onnxfit.importers.tflite.ops.conversion import rounded_to_grid
from onnxfit.passes.patterns import Op, matches

_NEAR_ZERO = 0.01
"""Below this, four terms of a series are exact in float32, and 1 + x has lost digits."""


@flex("Erf", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
@flex("Reciprocal", "Softplus", "Softsign", "Selu", "IsInf", "BitwiseAnd", "BitwiseOr")
def same_name(b: Context, *inputs: Value) -> Value:
    return b.op(op_name(b), *inputs)


@flex("Inv", "Invert", "IsNan")
def other_name(b: Context, x: Value) -> Value:
    return b.op({"Inv": "Reciprocal", "Invert": "BitwiseNot", "IsNan": "IsNaN"}[op_name(b)], x)


@flex("Identity", "EnsureShape", "CheckNumerics", "CheckNumericsV2", "StopGradient", "XlaSharding")
def identity(b: Context, x: Value) -> Value:
    return x


@flex("Erfc")
def erfc(b: Context, x: Value) -> Value:
    """Keras's GELU has erfc(-x * c), and runtimes know it as 1 + erf(x * c)."""
    for found in matches(Op("Mul", Op("Neg", "x"), "c"), x):
        return b.Add(b.Erf(b.Mul(found.values["x"], found.values["c"])), 1)
    return b.Sub(1, b.Erf(x))


@flex("Expm1")
def expm1(b: Context, x: Value) -> Value:
    return _exact_near_zero(b, x, b.Sub(b.Exp(x), 1), [1 / 24, 1 / 6, 1 / 2])


@flex("Log1p")
def log1p(b: Context, x: Value) -> Value:
    return _exact_near_zero(b, x, b.Log(b.Add(x, 1)), [-1 / 4, 1 / 3, -1 / 2])


def _exact_near_zero(b: Context, x: Value, plain: Value, series: list[float]) -> Value:
    small = b.Clip(x, -_NEAR_ZERO, _NEAR_ZERO)
    total = b.Mul(small, series[0])
    for coefficient in (*series[1:], 1):
        total = b.Mul(b.Add(total, coefficient), small)
    return b.Where(b.Less(b.Abs(x), _NEAR_ZERO), total, plain)


@flex("Lgamma")
def log_gamma(b: Context, x: Value) -> Value:
    """Stirling's series, six steps further out. Below a half, by reflection."""
    is_low, wide = b.Less(x, 0.5), b.cast(x, ir.DataType.DOUBLE)
    z = b.Where(is_low, b.Sub(1, wide), wide)
    far, steps = b.Add(z, 6), reduce(b.Add, (b.Log(b.Add(z, step)) for step in range(6)))
    square = b.Mul(far, far)
    series = b.Div(b.Sub(1 / 12, b.Div(b.Sub(1 / 360, b.Div(1 / 1260, square)), square)), far)
    leading = b.Sub(b.Mul(b.Sub(far, 0.5), b.Log(far)), b.Sub(far, np.log(2 * np.pi) / 2))
    high = b.Sub(b.Add(leading, series), steps)
    wave = b.Abs(b.Sin(b.Mul(b.Sub(wide, b.Floor(wide)), np.pi)))
    return b.Where(is_low, b.Sub(b.Log(b.Div(np.pi, wave)), high), high)


@flex("IsFinite")
def is_finite(b: Context, x: Value) -> Value:
    return b.Less(b.Abs(x), np.inf)


@flex("DivNoNan", "MulNoNan")
def zero_if_second_is(b: Context, x: Value, y: Value) -> Value:
    return b.Where(b.Equal(y, 0), 0, b.op(op_name(b).removesuffix("NoNan"), x, y))


@flex("Xdivy", "Xlogy", "Xlog1py")
def zero_if_first_is(b: Context, x: Value, y: Value) -> Value:
    if op_name(b) == "Xdivy":
        return b.Where(b.Equal(x, 0), 0, b.Div(x, y))
    return b.Where(b.Equal(x, 0), 0, b.Mul(x, b.Log(y) if op_name(b) == "Xlogy" else log1p(b, y)))


@flex("TruncateDiv")
def truncated_quotient(b: Context, x: Value, y: Value) -> Value:
    exact = b.Div(x, y)
    return exact if b.output.dtype.is_integer() else b.Mul(b.Sign(exact), b.Floor(b.Abs(exact)))


@flex("TruncateMod", "Mod")
def truncated_remainder(b: Context, x: Value, y: Value) -> Value:
    is_whole = b.output.dtype.is_integer()  # ONNX Runtime's fmod takes integers through doubles.
    return b.Sub(x, b.Mul(b.Div(x, y), y)) if is_whole else b.Mod(x, y, fmod=1)


@flex("LeftShift")
def left_shift(b: Context, x: Value, places: Value) -> Value:
    bits, word = b.output.dtype.bitwidth, ir.DataType.UINT64
    places = b.cast(b.Clip(b.int64(places), 0, bits - 1), word)
    return b.BitShift(b.cast(x, word), places, direction="LEFT")


@flex("ClipByValue")
def clip(b: Context, x: Value, low: Value, high: Value) -> Value:
    return b.Max(b.Min(x, high), low)


@flex("ApproximateEqual")
def is_near(b: Context, x: Value, y: Value, *, tolerance: float = 1e-5) -> Value:
    return b.Less(b.Abs(b.Sub(x, y)), tolerance)


@flex("BiasAdd")
def bias_add(b: Context, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    return b.Add(x, along_channels(b, bias, x, data_format))


def along_channels(b: Context, vector: Value, x: Value, data_format: str) -> Value:
    return vector if data_format.endswith("C") else b.reshape(vector, [-1] + [1] * (b.rank(x) - 2))


@flex("L2Loss")
def l2_loss(b: Context, x: Value) -> Value:
    return b.Mul(b.ReduceSumSquare(x, keepdims=0), 0.5)


@flex("EuclideanNorm")
def norm(b: Context, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return b.Sqrt(as_builtin(b, "SUM", b.Mul(x, x), axes, keep_dims=keep_dims))


@flex("Cumprod")
def running_product(
    b: Context, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Logarithms would lose zeros, signs and digits, so each round multiplies in one more entry."""
    along = b.axis(axis) % b.rank(x)
    perm = [along, *(other for other in range(b.rank(x)) if other != along)]
    rows, body = b.transpose(x, perm), b.nested("step")
    before, row = (body.parameter(x.type, b.dims(rows)[1:]) for _ in range(2))
    after, directions = body.Mul(before, row), [1] if reverse else None
    y = b.node(
        "Scan",
        b.Expand(b.const(1, x.dtype), b.sizes(rows, 1)),
        rows,
        body=body.close([after, before if exclusive else after]),
        num_scan_inputs=1,
        scan_input_directions=directions,
        scan_output_directions=directions,
        outputs=2,
    ).outputs[1]
    y.shape = rows.shape
    return b.transpose(y, np.argsort(perm).tolist())


@flex("LinSpace")
def evenly_spaced(b: Context, start: Value, stop: Value, count: Value) -> Value:
    steps = b.cast(count, b.output.dtype)
    step = b.Div(b.Sub(stop, start), b.Max(b.Sub(steps, 1), 1))
    return b.Add(start, b.Mul(b.Range(0, steps, 1), step))


@flex("Cross")
def cross(b: Context, x: Value, y: Value) -> Value:
    def product(first: list[int], second: list[int]) -> Value:
        return b.Mul(b.Gather(x, b.vector(first), axis=-1), b.Gather(y, b.vector(second), axis=-1))

    return b.Sub(product([1, 2, 0], [2, 0, 1]), product([2, 0, 1], [1, 2, 0]))


@flex("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Context, logits: Value, labels: Value) -> list[Value]:
    """The loss, and its gradient."""
    if op_name(b).startswith("Sparse"):
        is_hot = b.Equal(b.Unsqueeze(b.int64(labels), [1]), b.positions(logits, 1))
        labels = b.cast(is_hot, b.output.dtype)
    loss = b.Neg(b.ReduceSum(b.Mul(labels, b.LogSoftmax(logits)), [1], keepdims=0))
    return [loss, b.Sub(b.Softmax(logits), labels)]


@flex("InTopK", "InTopKV2")
def in_top_k(
    b: Context, scores: Value, labels: Value, most: Value | None = None, *, k: int = 0
) -> Value:
    own = b.GatherElements(scores, b.Unsqueeze(b.int64(labels), [1]), axis=1)
    better = b.ReduceSum(b.cast(b.Greater(scores, own), INT64), [1], keepdims=0)
    return b.Less(better, b.int64(most) if most else k)


@flex("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    b: Context,
    x: Value,
    *limits: Value,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Value:
    low, high = (
        np.float32(each) for each in [b.static(v, "a range") for v in limits] or (min, max)
    )
    if not (np.any(low) or np.any(high)):
        return b.Mul(x, 0)
    return rounded_to_grid(b, x, low, high, int(narrow_range), 2**num_bits - 1)


@flex("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    b: Context,
    x: Value,
    low: Value,
    high: Value,
    bits: Value | None = None,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    """The grid has 0 for a step, and is as fine as lets both ends of the range fit."""
    count = 2 ** int(scalar(bits) or num_bits)
    first, last = (narrow_range - count // 2, count // 2 - 1) if signed_input else (0, count - 1)
    others = [other for other in range(b.rank(x)) if other != axis]
    if not range_given:
        low, high = b.ReduceMin(x, others), b.ReduceMax(x, others)
    elif axis >= 0:
        low, high = b.Unsqueeze(low, others), b.Unsqueeze(high, others)
    step = b.Max(b.Div(high, last), b.Div(low, first) if first else 0, 1e-30)
    steps = b.Clip(b.Div(x, step), first, last)
    return b.Mul(b.Floor(b.Add(steps, 0.5)) if round_mode == "HALF_UP" else b.Round(steps), step)
