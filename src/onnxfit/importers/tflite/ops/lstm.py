"""The fused LSTM operators: one ONNX LSTM where that is exact, and otherwise a Scan."""

from collections.abc import Sequence

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.recurrent.lstm_cell import (
    CELL,
    FORGET,
    INPUT,
    OUTPUT,
    Cell,
    clipped,
    input_weights,
    read_gates,
    run_spelled_out,
    signed_stack,
)
from onnxfit.importers.tflite.recurrent.sequences import (
    ONNX_ACTIVATIONS,
    Operands,
    by_direction,
    direction_inputs,
    direction_outputs,
    one_direction,
    recurrent_node,
    scan,
    swap_time,
    with_second_bias,
)
from onnxfit.importers.tflite.registry import builtin
from onnxfit.passes.legalize.lowerings.recurrent import lstm_step

_TANH_SATURATES = 9.1
"""Past this, tanh is 1 in float32. Keras layers come with a clip of 10."""


@builtin("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    b: Context,
    x: Value,
    *inputs: Value | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = True,
    kernel_type: str = "FULL",
) -> list[Value]:
    operands = Operands(b, [x, *inputs])
    if kernel_type == "BASIC":
        return _basic(b, operands)
    cell = Cell(
        operands[0],
        read_gates(operands, 1, norms=20),
        operands.get(16),
        operands.get(17),
        operands[18],
        operands[19],
        fused_activation_function,
        cell_clip,
        proj_clip,
    )
    if b.rank(x) == 2:
        xs = b.reshape(x, [1, -1, *b.fixed_dims(x, 1)])
        return [b.Squeeze(_run(b, xs, cell), axes=[0])]
    return [swap_time(b, _run(b, swap_time(b, x, time_major), cell), time_major)]


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    b: Context,
    *inputs: Value | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    merge_outputs: bool = False,
    time_major: bool = True,
) -> list[Value]:
    operands = Operands(b, inputs)
    cells = forward, backward = [
        Cell(
            operands[0],
            read_gates(operands, first, auxiliary=auxiliary),
            operands.get(first + 15),
            operands.get(first + 16),
            operands[state],
            operands[state + 1],
            fused_activation_function,
            cell_clip,
            proj_clip,
        )
        for first, state, auxiliary in ((1, 35, 40), (18, 37, 44))
    ]
    is_weighted = forward.gates[FORGET].auxiliary is not None
    xs, backward_xs = direction_inputs(b, operands, 39, is_weighted, time_major)
    kinds = {(cell.units, cell.gates[FORGET].peephole is None) for cell in cells}
    if xs is backward_xs and len(kinds) == 1 and not cell_clip and all(map(_fits_onnx, cells)):
        ys = _one_node(b, xs, cells, "bidirectional")
    else:
        ys = [_run(b, xs, forward), _run(b, backward_xs, backward, reverse=True)]
    return direction_outputs(b, ys, merge_outputs, time_major)


def _run(b: Context, xs: Value, cell: Cell, reverse: bool = False) -> Value:
    if not _fits_onnx(cell):
        return run_spelled_out(b, xs, cell, reverse)
    if cell.memory_clip > 0:
        return _node_for_each_step(b, xs, cell, reverse)
    return _one_node(b, xs, [cell], "reverse" if reverse else "forward")[0]


def _fits_onnx(cell: Cell) -> bool:
    """Say whether ONNX's LSTM gives this cell's step, if a Clip of its memory follows."""
    gates = cell.gates.values()
    if cell.is_integer or cell.projection or cell.activation not in ONNX_ACTIVATIONS:
        return False
    if any(gate.norm or len(gate.recurrent.tensor.shape) == 1 for gate in gates):
        return False
    is_saturated = cell.activation == "TANH" and cell.memory_clip >= _TANH_SATURATES
    return cell.memory_clip <= 0 or (is_saturated and not cell.gates[OUTPUT].peephole)


def _one_node(b: Context, xs: Value, cells: Sequence[Cell], direction: str) -> list[Value]:
    state = [by_direction(b, parts) for parts in zip(*(c.start(b) for c in cells), strict=True)]
    ys, *last = _node(b, xs, cells, state, direction)
    for index, cell in enumerate(cells):
        cell.finish(b, *(one_direction(b, value, index, axis=0) for value in last))
    return [one_direction(b, ys, index, axis=1) for index in range(len(cells))]


def _node_for_each_step(b: Context, xs: Value, cell: Cell, reverse: bool) -> Value:
    """ONNX's own ``clip`` bounds the gates and not the memory, which has to be clipped between."""

    def step(body: Context, x: Value, state: Sequence[Value]) -> list[Value]:
        _, hidden, memory = _node(body, x, [cell], state, "forward", outside=b)
        return [hidden, clipped(body, memory, cell.memory_clip)]

    start = [by_direction(b, [value]) for value in cell.start(b)]
    ys, last = scan(b, step, b.Unsqueeze(xs, axes=[1]), start, reverse)
    cell.finish(b, *last)
    return b.Squeeze(ys, axes=[1])


def _node(
    b: Context,
    xs: Value,
    cells: Sequence[Cell],
    state: Sequence[Value],
    direction: str,
    outside: Context | None = None,
) -> Sequence[Value]:
    """Add an LSTM node. Its weights are prepared ``outside`` any loop that it is in."""
    weights = [_onnx_weights(outside or b, cell) for cell in cells]
    activations = ["Sigmoid", *[ONNX_ACTIVATIONS[cells[0].activation]] * 2] * len(cells)
    return recurrent_node(b, "LSTM", xs, weights, state, activations, outside, direction=direction)


def _onnx_weights(b: Context, cell: Cell) -> list[Value]:
    """A missing input gate is the forget gate negated, since 1 - sigmoid(z) is sigmoid(-z)."""
    gates = [cell.gates.get(index, cell.gates[FORGET]) for index in (INPUT, OUTPUT, FORGET, CELL)]
    signs = [1 if INPUT in cell.gates else -1, 1, 1, 1]
    bias = signed_stack(b, [gate.bias for gate in gates], signs)
    weights = [
        input_weights(b, gates, signs),
        signed_stack(b, [gate.recurrent for gate in gates], signs),
        with_second_bias(b, bias),
    ]
    if peepholes := [gate.peephole for gate in gates if gate.peephole]:
        weights.append(signed_stack(b, peepholes, signs[:3]))
    return weights


def _basic(b: Context, operands: Operands) -> list[Value]:
    """The oldest form: one matrix for all gates, and two intermediates as further outputs."""
    x, hidden, weights, bias, memory = (operands[position] for position in range(5))
    joined = b.Concat(x.value, hidden.value, axis=-1)
    offsets = b.dequantize(bias.value, bias.tensor.quantization)
    sums = b.Add(b.MatMul(joined, b.transpose(weights.value, [1, 0])), offsets)
    parts = b.node("Split", sums, axis=-1, num_outputs=4, outputs=4).outputs
    gates = {n: b.op("Tanh" if n == "c" else "Sigmoid", parts[i]) for i, n in enumerate("icfo")}
    new_hidden, new_memory = lstm_step(b, memory.value, lambda name, _: gates[name], b.Tanh)
    for state, value in ((hidden, new_hidden), (memory, new_memory)):
        if state.tensor.is_variable:
            b.state.current[state.tensor] = b.rounded(value, state.tensor)
    return [new_hidden, new_memory, joined, sums]
