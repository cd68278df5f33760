"""One direction of an LSTM: its operands, and a step spelled out where ONNX's LSTM differs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from onnxfit.graph.tensors import Array
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.recurrent.sequences import (
    Operand,
    Operands,
    project,
    read_state,
    scan,
    stack,
    write_state,
)
from onnxfit.importers.tflite.schema.model import Tensor
from onnxfit.passes.legalize.lowerings.recurrent import lstm_step

INPUT, FORGET, CELL, OUTPUT = range(4)
"""The gates, in the order of TFLite's operands."""

_INT16_STEPS = 32767
_GATE_LIMIT = 8.0  # The integer kernel's gates have three bits before the point.
_NORM_BIAS_STEP = 2.0**-10
_NORM_EPSILON = 1e-8
_HIDDEN = 4  # The intermediate tensor that describes the output before its projection.


@dataclass(frozen=True)
class Gate:
    weights: Operand
    recurrent: Operand
    bias: Operand
    peephole: Operand | None
    norm: Operand | None
    auxiliary: Operand | None


@dataclass(frozen=True)
class Cell:
    x: Operand
    gates: dict[int, Gate]
    """With no input gate, one minus the forget gate serves as that."""
    projection: Operand | None
    projection_bias: Operand | None
    hidden: Operand
    memory: Operand
    activation: str
    memory_clip: float
    projection_clip: float

    @property
    def units(self) -> int:
        return self.gates[FORGET].weights.tensor.shape[0]

    @property
    def is_integer(self) -> bool:
        return self.x.tensor.is_quantized

    def start(self, b: Context) -> tuple[Value, Value]:
        width = self.projection.tensor.shape[0] if self.projection else self.units
        return read_state(b, self.hidden, width), read_state(b, self.memory, self.units)

    def finish(self, b: Context, hidden: Value, memory: Value) -> None:
        write_state(b, self.hidden, hidden)
        write_state(b, self.memory, memory)


def read_gates(
    operands: Operands, first: int, norms: int | None = None, auxiliary: int | None = None
) -> dict[int, Gate]:
    """Read the gates whose weights start at ``first``, and whose optional parts start as given."""
    peepholes = {INPUT: first + 8, FORGET: first + 9, OUTPUT: first + 10}
    return {
        gate: Gate(
            weights=operands[first + gate],
            recurrent=operands[first + 4 + gate],
            bias=operands[first + 11 + gate],
            peephole=operands.get(peepholes.get(gate)),
            norm=operands.get(norms and norms + gate),
            auxiliary=operands.get(auxiliary and auxiliary + gate),
        )
        for gate in (INPUT, FORGET, CELL, OUTPUT)
        if gate != INPUT or operands.get(first)
    }


def input_weights(b: Context, gates: Sequence[Gate], signs: Sequence[int]) -> Value:
    """Stack the weights of the input, with those of any auxiliary input beside them."""
    sides = [[gate.weights for gate in gates], [gate.auxiliary for gate in gates if gate.auxiliary]]
    stacked = [signed_stack(b, parts, signs) for parts in sides if parts]
    return b.Concat(*stacked, axis=1) if len(stacked) > 1 else stacked[0]


def signed_stack(b: Context, parts: Sequence[Operand], signs: Sequence[int]) -> Value:
    return stack(b, parts, [part.scale * sign for part, sign in zip(parts, signs, strict=True)])


def clipped(b: Context, x: Value, limit: float) -> Value:
    """Clip both ways. As in TFLite's options, 0 means no limit."""
    return b.Clip(x, -limit, limit) if limit > 0 else x


def run_spelled_out(b: Context, xs: Value, cell: Cell, reverse: bool) -> Value:
    """Run any LSTM with plain operators, and return its outputs."""
    step = _Step(b, cell)
    ys, last = scan(b, step, step.from_input(b, xs), cell.start(b), reverse)
    cell.finish(b, *last)
    return ys


class _Step:
    """The integer kernel is followed in floats, with its saturations and its 8-bit roundings."""

    def __init__(self, b: Context, cell: Cell) -> None:
        self.cell, self.gates = cell, list(cell.gates.values())
        self.intermediates = b.operator.intermediates
        if cell.is_integer and (cell.x.tensor.type != "INT8" or len(self.intermediates) != 5):
            raise b.unsupported("in integers other than 8-bit activations with 16-bit gates")
        self.has_norm = cell.gates[FORGET].norm is not None
        self.is_diagonal = any(len(gate.recurrent.tensor.shape) == 1 for gate in self.gates)

    def from_input(self, b: Context, xs: Value) -> Value:
        """Compute the input's share of every gate at every time, in one product."""
        weights, bias = input_weights(b, self.gates, [1] * len(self.gates)), None
        if not self.has_norm:
            steps = [self.cell.x.scale * gate.weights.scale for gate in self.gates]
            bias = self._bias(b, [gate.bias for gate in self.gates], steps)
        return self._saturated(b, project(b, xs, weights, bias), list(self.cell.gates))

    def __call__(self, b: Context, x: Value, state: Sequence[Value]) -> list[Value]:
        cell, (hidden, memory) = self.cell, state
        squash = partial(b.activation, name="TANH" if cell.is_integer else cell.activation)
        total = self._saturated(b, self._plus_recurrent(b, x, hidden), list(cell.gates))
        parts = b.node("Split", total, axis=1, num_outputs=len(self.gates), outputs=len(self.gates))
        sums = dict(zip(cell.gates, parts.outputs, strict=True))

        @cache
        def gate(name: str, memory: Value) -> Value:
            if (index := "ifco".index(name)) not in sums:
                return b.Sub(1, gate("f", memory))
            total = self._gate(b, index, sums[index], memory)
            return squash(total) if index == CELL else b.Sigmoid(total)

        hidden, memory = lstm_step(b, memory, gate, squash, self._memory_limit())
        return [b.rounded(self._projected(b, hidden), cell.hidden.tensor), memory]

    def _plus_recurrent(self, b: Context, x: Value, hidden: Value) -> Value:
        if not self.is_diagonal:
            return b.Gemm(hidden, stack(b, [gate.recurrent for gate in self.gates]), x, transB=1)
        shares = []
        for gate in self.gates:
            weights = stack(b, [gate.recurrent])
            is_vector = b.rank(weights) == 1
            shares.append(
                b.Mul(hidden, weights) if is_vector else project(b, hidden, weights, None)
            )
        return b.Add(x, b.Concat(*shares, axis=1))

    def _gate(self, b: Context, index: int, total: Value, memory: Value) -> Value:
        gate = self.cell.gates[index]
        if gate.peephole:
            total = b.Add(total, b.Mul(memory, stack(b, [gate.peephole])))
            total = self._saturated(b, total, [index])
        if not gate.norm:
            return total
        bias = self._bias(b, [gate.bias], [gate.norm.scale * _NORM_BIAS_STEP])
        total = b.LayerNormalization(total, stack(b, [gate.norm]), bias, epsilon=_NORM_EPSILON)
        return clipped(b, total, _GATE_LIMIT * self.cell.is_integer)

    def _projected(self, b: Context, hidden: Value) -> Value:
        cell = self.cell
        if not cell.projection:
            return hidden
        step = cell.projection.scale
        if cell.is_integer:
            hidden = _before_projection(b, hidden, self.intermediates[_HIDDEN])
            step = step * _scale(self.intermediates[_HIDDEN])
        bias = self._bias(b, [cell.projection_bias], [step]) if cell.projection_bias else None
        y = b.Gemm(hidden, stack(b, [cell.projection]), bias, transB=1)
        quantization = cell.hidden.tensor.quantization
        if not (cell.is_integer and quantization):
            return clipped(b, y, cell.projection_clip)
        # The kernel clips the stored integers, with no regard for their zero point.
        steps = min(int(cell.projection_clip / quantization.scale), 127)
        low, high = (
            (n - int(quantization.zero_point)) * quantization.scale for n in (-steps, steps)
        )
        return b.Clip(y, float(low), float(high)) if steps > 0 else y

    def _bias(self, b: Context, parts: Sequence[Operand], steps: Sequence[Array]) -> Value:
        """An integer bias counts in the steps of the sum that it joins, whatever it declares."""
        return stack(b, parts, steps if self.cell.is_integer else None)

    def _memory_limit(self) -> float:
        cell = self.cell
        if not cell.is_integer:
            return cell.memory_clip
        return min(cell.memory_clip or np.inf, _INT16_STEPS * float(cell.memory.scale))

    def _saturated(self, b: Context, total: Value, gates: Sequence[int]) -> Value:
        """Hold the sums of some gates to what the integer kernel's 16 bits can."""
        if not self.cell.is_integer:
            return total
        if not self.has_norm:
            return clipped(b, total, _GATE_LIMIT)
        limits = [_INT16_STEPS * _scale(self.intermediates[gate]) for gate in gates]
        limit = np.repeat(np.array(limits, np.float32), self.cell.units)
        return b.Max(b.Min(total, limit), -limit)


def _before_projection(b: Context, hidden: Value, tensor: Tensor) -> Value:
    """Here the kernel negates the zero point, which mirrors the range that it keeps."""
    scale = _scale(tensor)
    zero = int(tensor.quantization.zero_point) if tensor.quantization else 0
    return b.Mul(b.Clip(b.Round(b.Div(hidden, scale)), zero - 128, zero + 127), scale)


def _scale(tensor: Tensor) -> float:
    if tensor.quantization is None:
        raise ValueError(f"its intermediate {tensor.name} has no scale")
    return float(tensor.quantization.scale)
