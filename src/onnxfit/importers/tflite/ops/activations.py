"""Activations and normalisations."""

import math

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin, renames

renames(
    {
        "ELU": "Elu",
        "HARD_SWISH": "HardSwish",
        "LOG_SOFTMAX": "LogSoftmax",
        "LOGISTIC": "Sigmoid",
        "PRELU": "PRelu",
        "TANH": "Tanh",
    }
)


@builtin("RELU", "RELU6", "RELU_N1_TO_1")
def relu(b: Context, x: Value) -> Value:
    return b.activation(x, b.operator.name)


@builtin("RELU_0_TO_1")
def relu_0_to_1(b: Context, x: Value) -> Value:
    return b.Clip(x, 0, 1)


@builtin("LEAKY_RELU")
def leaky_relu(b: Context, x: Value, *, alpha: float = 0.0) -> Value:
    return b.LeakyRelu(x, alpha=alpha)


@builtin("GELU")
def gelu(b: Context, x: Value, *, approximate: bool = False) -> Value:
    """Spelled in the order that ONNX Runtime fuses, since Gelu itself needs opset 20."""
    if approximate:
        inner = b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715))
        curve = b.Tanh(b.Mul(inner, math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Div(x, math.sqrt(2)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1.0))


@builtin("SOFTMAX")
def softmax(b: Context, x: Value, *, beta: float = 0.0) -> Value:
    return b.Softmax(x if beta == 1 else b.Mul(x, beta), axis=-1)


@builtin("L2_NORMALIZATION")
def l2_normalization(b: Context, x: Value) -> Value:
    return b.Div(x, b.Max(b.ReduceL2(x, axes=[-1]), 1e-6))


@builtin("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: Context, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    size = 2 * radius + 1  # ONNX divides alpha by this.
    y = b.LRN(b.channels_first(x), size=size, bias=bias, alpha=alpha * size, beta=beta)
    return b.channels_last(y)
