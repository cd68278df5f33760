"""What the recurrent operators share. Sequences here are [time, batch, feature]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.kinds import USUAL_ACTIVATIONS
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array, derived
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.schema.model import Tensor

ONNX_ACTIVATIONS = {"TANH": "Tanh", "RELU": "Relu"}
"""The activations that ONNX's own recurrent operators share with TFLite."""

Step = Callable[[Context, Value, Sequence[Value]], Sequence[Value]]
"""From one time's input and the state to the next state, whose first part is also the output."""


@dataclass(frozen=True)
class Operand:
    """One input of the operator: its real numbers, and how the file describes it."""

    value: Value
    tensor: Tensor

    @property
    def scale(self) -> Array:
        """The size of one stored step."""
        quantization = self.tensor.quantization
        is_scaled = quantization is not None and self.tensor.dtype.is_integer()
        return quantization.scale if quantization and is_scaled else np.ones((), np.float32)


class Operands:
    """An operator's inputs by position. Old converters wrote an empty tensor for an omitted one."""

    def __init__(self, b: Context, values: Sequence[Value | None]) -> None:
        self._present = {
            position: Operand(value, b.input(position))
            for position, value in enumerate(values)
            if value is not None and 0 not in b.input(position).shape
        }

    def __getitem__(self, position: int) -> Operand:
        if position not in self._present:
            raise ValueError(f"input {position} is omitted")
        return self._present[position]

    def get(self, position: int | None) -> Operand | None:
        return None if position is None else self._present.get(position)


def stack(b: Context, parts: Sequence[Operand], factors: Sequence[Array] | None = None) -> Value:
    """Join weights along their first axis, each times a factor that replaces its own scale.

    Integers stay integers in the file. Runtimes fold the Cast and Mul behind them when they load,
    which they never do with DequantizeLinear.
    """
    stored = [part.tensor.data for part in parts if part.tensor.data is not None]
    factors = [part.scale for part in parts] if factors is None else factors
    if len(stored) == len(parts):
        # LiteRT reads the "unsigned" weights of old dynamic-range models as signed.
        dtype = ir.DataType.INT8 if stored[0].dtype == ir.DataType.UINT8 else stored[0].dtype

        def join() -> Array:
            return np.concatenate([data.numpy() for data in stored]).astype(dtype.numpy())

        shape = (sum(part.tensor.shape[0] for part in parts), *parts[0].tensor.shape[1:])
        key = ("stack", *(part.tensor for part in parts))
        joined = b.shared(key, f"{b.prefix}/weights", lambda: derived(join, dtype, shape))
    else:
        joined = b.Concat(*(b.cast(part.value, FLOAT) for part in parts), axis=0)
        factors = [
            factor / part.scale if part.tensor.is_quantized else factor
            for part, factor in zip(parts, factors, strict=True)
        ]
    joined = b.cast(joined, FLOAT)
    rows = np.concatenate(
        [np.broadcast_to(f, part.tensor.shape[0]) for part, f in zip(parts, factors, strict=True)]
    ).astype(np.float32)
    if (rows == rows[0]).all():
        return joined if rows[0] == 1 else b.Mul(joined, rows[0])
    return b.Mul(joined, rows.reshape(-1, *[1] * (len(parts[0].tensor.shape) - 1)))


def project(b: Context, x: Value, weights: Value, bias: Value | None) -> Value:
    """Multiply a whole sequence by weights that have a row for each result."""
    y = b.MatMul(x, b.transpose(weights, [1, 0]))
    return y if bias is None else b.Add(y, bias)


def swap_time(b: Context, x: Value, time_major: bool) -> Value:
    """Turn an operator's sequence into one with time first, or back."""
    if time_major:
        return x
    first, second, width = b.dims(x)
    if width is not None and 1 in (first, second):
        return b.reshape(x, [second or -1, first or -1, width])
    return b.transpose(x, [1, 0, 2])


def read_state(b: Context, state: Operand, width: int) -> Value:
    """LiteRT asks only that a state has the right number of elements."""
    return (
        state.value if state.tensor.shape[1:] == (width,) else b.reshape(state.value, [-1, width])
    )


def write_state(b: Context, state: Operand, value: Value) -> None:
    b.state.current[state.tensor] = b.reshape(value, state.tensor.shape)


def scan(
    b: Context, step: Step, xs: Value, state: Sequence[Value], reverse: bool = False
) -> tuple[Value, Sequence[Value]]:
    """Run a step at each time. Return the outputs of all times, and the last state."""
    length, *item = b.dims(xs)
    if length == 1:
        last = step(b, b.Squeeze(xs, axes=[0]), state)
        return b.Unsqueeze(last[0], axes=[0]), last
    body = b.nested("step")
    before = [body.parameter(value.type, dims(value)) for value in state]
    after = step(body, body.parameter(xs.type, item), before)
    directions = [1] if reverse else None
    *last, ys = b.node(
        "Scan",
        *state,
        xs,
        body=body.close([*after, after[0]]),
        num_scan_inputs=1,
        scan_input_directions=directions,
        scan_output_directions=directions,
        outputs=len(state) + 1,
    ).outputs
    for value, first in zip(last, state, strict=True):
        value.type, value.shape = first.type, first.shape
    ys.type, ys.shape = state[0].type, ir.Shape([length, *b.dims(state[0])])
    return ys, last


def direction_inputs(
    b: Context, operands: Operands, auxiliary: int, is_weighted: bool, time_major: bool
) -> tuple[Value, Value]:
    """Return what the two directions of a bidirectional layer read, with time first.

    An auxiliary input with weights of its own widens the input of both. Without them it is the
    backward output of the layer below, and the backward direction reads it instead.
    """
    x, extra = operands[0].value, operands.get(auxiliary)
    if extra and is_weighted:
        x = b.Concat(x, extra.value, axis=2)
    x = swap_time(b, x, time_major)
    return x, swap_time(b, extra.value, time_major) if extra and not is_weighted else x


def direction_outputs(
    b: Context, ys: Sequence[Value], merge: bool, time_major: bool
) -> list[Value]:
    return [swap_time(b, y, time_major) for y in ([b.Concat(*ys, axis=2)] if merge else ys)]


def by_direction(b: Context, values: Sequence[Value]) -> Value:
    """Give weights or states the leading axis that ONNX has for directions."""
    parts = [b.reshape(value, [1, *(n or -1 for n in b.dims(value))]) for value in values]
    return b.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def recurrent_node(
    b: Context,
    op_type: str,
    xs: Value,
    weights: Sequence[Sequence[Value]],
    states: Sequence[Value | None],
    activations: Sequence[str],
    outside: Context | None = None,
    **settings: Any,
) -> Sequence[Value]:
    """Add an LSTM, a GRU or an RNN. Each direction's weights are joined ``outside`` any loop."""
    w, r, bias, *peepholes = (by_direction(outside or b, s) for s in zip(*weights, strict=True))
    if list(activations) != USUAL_ACTIVATIONS[op_type] * len(weights):
        settings["activations"] = activations
    inputs = xs, w, r, bias, None, *states, *peepholes
    units = b.dims(r)[2]
    return b.node(op_type, *inputs, hidden_size=units, outputs=1 + len(states), **settings).outputs


def with_second_bias(b: Context, bias: Value) -> Value:
    """Append zeros for the bias that ONNX gives the recurrent product."""
    return b.Concat(bias, np.zeros(b.fixed_dims(bias), np.float32), axis=0)


def one_direction(b: Context, value: Value, index: int, axis: int) -> Value:
    if b.dims(value)[axis] == 1:
        return b.Squeeze(value, axes=[axis])
    return b.Gather(value, np.int64(index), axis=axis)
