"""TensorFlow 1's fused recurrent cells. Their weights are [inputs and then units, gates]."""

from collections.abc import Sequence

import numpy as np

from onnxfit.graph.shapes.sizes import elements, sizes
from onnxfit.importers.tensorflow.ops.attributes import flex, is_read, op_name
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.recurrent.sequences import recurrent_node, scan, with_second_bias
from onnxfit.passes.legalize.lowerings.recurrent import lstm_step


def _gate_order(b: Context) -> str:
    return "ifco" if op_name(b) == "BlockLSTMV2" else "icfo"


@flex("LSTMBlockCell")
def lstm_cell(
    b: Context,
    x: Value,
    memory: Value,
    hidden: Value,
    weights: Value,
    *rest: Value,
    forget_bias: float = 0.0,
    cell_clip: float = 0.0,
    use_peephole: bool = False,
) -> list[Value]:
    """Returns the input gate, the memory, two more gates, two activations, and the output."""
    peepholes, gates = dict(zip("ifo", rest, strict=False)), {}
    total = b.Add(b.MatMul(b.Concat(x, hidden, axis=1), weights), rest[3])
    sums = b.node("Split", total, axis=1, num_outputs=4, outputs=4).outputs

    def gate(name: str, seen: Value) -> Value:
        argument = sums[_gate_order(b).index(name)]
        if name == "f" and forget_bias:
            argument = b.Add(argument, forget_bias)
        if use_peephole and name != "c":
            argument = b.Add(argument, b.Mul(seen, peepholes[name]))
        gates[name] = b.Tanh(argument) if name == "c" else b.Sigmoid(argument)
        return gates[name]

    hidden, memory = lstm_step(b, memory, gate, b.Tanh, cell_clip)
    return [gates["i"], memory, gates["f"], gates["o"], gates["c"], b.Tanh(memory), hidden]


@flex("BlockLSTM", "BlockLSTMV2")
def lstm(
    b: Context,
    count: Value,
    xs: Value,
    memory: Value,
    hidden: Value,
    *weights: Value,
    forget_bias: float = 0.0,
    cell_clip: float = 0.0,
    use_peephole: bool = False,
) -> list[Value]:
    """The results of ``lstm_cell`` at each of the first ``count`` times, and zeros after those."""
    is_whole, length = elements(count) == (sizes(xs) or ())[:1], b.sizes(xs, 0, 1)
    xs = xs if is_whole else b.Slice(xs, [0], b.vector(count), [0])
    if cell_clip > 0 or any(is_read(b, tensor) for tensor in b.operator.outputs[:-1]):
        # ONNX's LSTM shows no gate, and no memory but the last.
        def step(body: Context, x: Value, state: Sequence[Value]) -> list[Value]:
            made = lstm_cell(
                body,
                x,
                *state[1:],
                *weights,
                forget_bias=forget_bias,
                cell_clip=cell_clip,
                use_peephole=use_peephole,
            )
            return [body.pack(made), made[1], made[-1]]

        every, _ = scan(b, step, xs, [b.pack([hidden] * 7), memory, hidden])
        results = [b.column(every, index, axis=1) for index in range(7)]
    else:
        results = [_one_node(b, xs, [hidden, memory], weights, forget_bias, use_peephole)] * 7
    missing = b.vector(0, b.Sub(length, b.sizes(xs, 0, 1)))
    return results if is_whole else [b.Pad(each, missing, axes=b.vector(0)) for each in results]


def _one_node(
    b: Context,
    xs: Value,
    state: Sequence[Value],
    given: Sequence[Value],
    forget_bias: float,
    use_peephole: bool,
) -> Value:
    matrix, enter, forget, leave, bias = given
    joined, width = b.fixed_dims(matrix)
    units = width // 4
    rows = (
        np.arange(width, dtype=np.int64)
        .reshape(4, units)[[*map(_gate_order(b).index, "iofc")]]
        .ravel()
    )
    matrix = b.Gather(b.transpose(matrix, [1, 0]), rows)
    bias = b.Add(
        b.Gather(bias, rows), np.repeat(np.array([0, 0, forget_bias, 0], np.float32), units)
    )
    weights = [
        *b.node("Split", matrix, [joined - units, units], axis=1, outputs=2).outputs,
        with_second_bias(b, bias),
    ]
    weights += [b.Concat(enter, leave, forget, axis=0)] if use_peephole else []
    starts = [b.Unsqueeze(value, [0]) for value in state]
    return b.Squeeze(
        recurrent_node(b, "LSTM", xs, [weights], starts, ["Sigmoid", "Tanh", "Tanh"])[0], [1]
    )


@flex("GRUBlockCell")
def gru_cell(
    b: Context, x: Value, hidden: Value, for_gates: Value, for_news: Value, *biases: Value
) -> list[Value]:
    gates = b.Sigmoid(b.Add(b.MatMul(b.Concat(x, hidden, axis=1), for_gates), biases[0]))
    reset, keep = b.node("Split", gates, axis=1, num_outputs=2, outputs=2).outputs
    news = b.Tanh(b.Add(b.MatMul(b.Concat(x, b.Mul(hidden, reset), axis=1), for_news), biases[1]))
    return [reset, keep, news, b.Add(b.Mul(keep, b.Sub(hidden, news)), news)]
