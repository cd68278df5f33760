"""Plain recurrent layers and SVDF."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.recurrent.sequences import (
    ONNX_ACTIVATIONS,
    Operand,
    Operands,
    by_direction,
    direction_inputs,
    direction_outputs,
    one_direction,
    project,
    read_state,
    recurrent_node,
    scan,
    stack,
    swap_time,
    with_second_bias,
    write_state,
)
from onnxfit.importers.tflite.registry import builtin

_SUM_STEPS = 2**32


class _Layer(NamedTuple):
    weights: Value
    recurrent: Value
    bias: Value
    state: Operand
    units: int


def _layer(b: Context, operands: Operands, first: int, auxiliary: int | None = None) -> _Layer:
    weights, recurrent, bias = (stack(b, [operands[first + i]]) for i in range(3))
    if extra := operands.get(auxiliary):
        weights = b.Concat(weights, stack(b, [extra]), axis=1)
    return _Layer(weights, recurrent, bias, operands[first + 3], operands[first].tensor.shape[0])


@builtin("RNN")
def rnn(b: Context, *inputs: Value, fused_activation_function: str = "NONE") -> Value:
    layer = _layer(b, Operands(b, inputs), 1)
    x = b.Gemm(inputs[0], layer.weights, layer.bias, transB=1)
    total = b.Gemm(read_state(b, layer.state, layer.units), layer.recurrent, x, transB=1)
    y = b.activation(total, fused_activation_function)
    write_state(b, layer.state, y)
    return y


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    b: Context, *inputs: Value, time_major: bool = False, fused_activation_function: str = "NONE"
) -> Value:
    xs, layer = swap_time(b, inputs[0], time_major), _layer(b, Operands(b, inputs), 1)
    [ys] = _run(b, xs, [layer], "forward", fused_activation_function)
    return swap_time(b, ys, time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    b: Context,
    *inputs: Value | None,
    time_major: bool = False,
    merge_outputs: bool = False,
    fused_activation_function: str = "NONE",
) -> list[Value]:
    operands, activation = Operands(b, inputs), fused_activation_function
    xs, backward_xs = direction_inputs(b, operands, 9, bool(operands.get(10)), time_major)
    forward, backward = _layer(b, operands, 1, 10), _layer(b, operands, 5, 11)
    if xs is backward_xs and forward.units == backward.units and activation in ONNX_ACTIVATIONS:
        ys = _run(b, xs, [forward, backward], "bidirectional", activation)
    else:
        ys = _run(b, xs, [forward], "forward", activation)
        ys += _run(b, backward_xs, [backward], "reverse", activation)
    return direction_outputs(b, ys, merge_outputs, time_major)


def _run(
    b: Context, xs: Value, layers: Sequence[_Layer], direction: str, activation: str
) -> list[Value]:
    if activation not in ONNX_ACTIVATIONS:
        return [_scanned(b, xs, layers[0], direction == "reverse", activation)]
    weights = [(each.weights, each.recurrent, with_second_bias(b, each.bias)) for each in layers]
    start = by_direction(b, [read_state(b, layer.state, layer.units) for layer in layers])
    names = [ONNX_ACTIVATIONS[activation]] * len(layers)
    ys, last = recurrent_node(b, "RNN", xs, weights, [start], names, direction=direction)
    for index, layer in enumerate(layers):
        write_state(b, layer.state, one_direction(b, last, index, axis=0))
    return [one_direction(b, ys, index, axis=1) for index in range(len(layers))]


def _scanned(b: Context, xs: Value, layer: _Layer, reverse: bool, activation: str) -> Value:
    def step(body: Context, x: Value, state: Sequence[Value]) -> list[Value]:
        return [body.activation(body.Gemm(state[0], layer.recurrent, x, transB=1), activation)]

    start = read_state(b, layer.state, layer.units)
    ys, [last] = scan(b, step, project(b, xs, layer.weights, layer.bias), [start], reverse)
    write_state(b, layer.state, last)
    return ys


@builtin("SVDF")
def svdf(
    b: Context, *inputs: Value | None, rank: int, fused_activation_function: str = "NONE"
) -> Value:
    """Each filter remembers its last few responses, and a unit sums ``rank`` weighted memories."""
    operands = Operands(b, inputs)
    x, feature, time, state = operands[0], operands[1], operands[2], operands[4]
    filters, memory = time.tensor.shape
    if state.tensor.shape[-1] != filters * memory:
        raise ValueError(f"its state does not hold {memory} steps of {filters} filters")
    newest = _as_held(b, b.Gemm(x.value, stack(b, [feature]), transB=1), state)
    older = b.Slice(b.reshape(state.value, [-1, filters, memory]), [1], [memory], [2])
    history = b.Concat(older, b.Unsqueeze(newest, axes=[2]), axis=2)
    write_state(b, state, history)
    by_unit = [filters // rank, rank * memory]
    history = b.reshape(history, [-1, *by_unit])
    y = b.ReduceSum(b.Mul(history, b.reshape(stack(b, [time]), by_unit)), axes=[2], keepdims=0)
    is_integer = x.tensor.is_quantized
    if bias := operands.get(3):
        y = b.Add(y, stack(b, [bias], [state.scale * time.scale] if is_integer else None))
    if not is_integer:
        return b.activation(y, fused_activation_function)
    # The integer kernel leaves its ReLU to the range of the output's type.
    return _wrapped(b, y, state, time, rank)


def _wrapped(b: Context, total: Value, state: Operand, time: Operand, rank: int) -> Value:
    """Products of two 16-bit numbers can overflow the kernel's 32-bit sum, which wraps around."""
    if (weights := time.tensor.data) is None:
        return total
    heaviest = np.abs(weights.numpy().astype(np.int64)).sum(axis=1).max(initial=0) * rank
    if heaviest * state.tensor.dtype.max < _SUM_STEPS // 2:
        return total
    period = float(state.scale * time.scale) * _SUM_STEPS
    return b.Sub(total, b.Mul(b.Round(b.Div(total, period)), period))


def _as_held(b: Context, value: Value, state: Operand) -> Value:
    """Round to a quantised state's steps. QuantizeLinear would need opset 21 for 16 bits."""
    quantization, dtype = state.tensor.quantization, state.tensor.dtype
    if quantization is None:
        return value
    low, high = (limit - int(quantization.zero_point) for limit in (dtype.min, dtype.max))
    return b.Mul(b.Clip(b.Round(b.Div(value, state.scale)), low, high), state.scale)
