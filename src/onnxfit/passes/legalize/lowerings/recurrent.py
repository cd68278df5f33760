"""LSTM, GRU, RNN and Scan, unrolled over a static number of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand
from onnxfit.graph.edit import is_used
from onnxfit.graph.kinds import USUAL_ACTIVATIONS
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.legalize.lowerings.registry import Lowered, dtype_of, given, lowers
from onnxfit.passes.legalize.retyping import copy_node

_MOST_STEPS = 1024
_PLAIN_ACTIVATIONS = {name.lower(): name for name in ("Sigmoid", "Tanh", "Relu", "HardSigmoid")}

State = list[ir.Value]
"""The hidden state, and for an LSTM the cell state after it."""


def lstm_step(
    b: Builder,
    memory: ir.Value,
    gate: Callable[[str, ir.Value], ir.Value],
    squash: Callable[[ir.Value], ir.Value],
    limit: float = 0.0,
) -> State:
    """``gate`` activates "i", "o", "f" or "c", given the memory for its peephole to see."""
    kept, news = b.Mul(gate("f", memory), memory), b.Mul(gate("i", memory), gate("c", memory))
    memory = b.Clip(b.Add(kept, news), -limit, limit) if limit > 0 else b.Add(kept, news)
    return [b.Mul(gate("o", memory), squash(memory)), memory]


@dataclass(frozen=True)
class _Cell:
    """One direction's weights, and one step of it."""

    b: Builder
    node: ir.Node
    activations: Sequence[str]
    recurrence: ir.Value
    bias: ir.Value | None
    peepholes: Sequence[ir.Value] | None

    def recur(self, hidden: ir.Value) -> ir.Value:
        product = self.b.MatMul(hidden, self.recurrence)
        return product if self.bias is None else self.b.Add(product, self.bias)

    def gate(self, which: int, x: ir.Value) -> ir.Value:
        if (limit := attribute(self.node, "clip")) is not None:
            x = self.b.Clip(x, min=-limit, max=limit)
        return self.b.op(self.activations[which], x)

    def lstm(self, x: ir.Value, state: State) -> State:
        b, sums = self.b, _parts(self.b, self.b.Add(x, self.recur(state[0])), 4, 1)

        @cache
        def gate(name: str, memory: ir.Value) -> ir.Value:
            if name == "f" and attribute(self.node, "input_forget"):
                return b.Sub(1, gate("i", memory))
            total = sums[at := "iofc".index(name)]
            if self.peepholes and name != "c":
                total = b.Add(total, b.Mul(self.peepholes[at], memory))
            return self.gate(name == "c", total)

        return lstm_step(b, state[1], gate, getattr(b, self.activations[2]))

    def gru(self, x: ir.Value, state: State) -> State:
        b, (hidden,) = self.b, state
        fed, recurred = _parts(b, x, 3, 1), _parts(b, self.recur(hidden), 3, 1)
        keep, reset = (self.gate(0, b.Add(fed[i], recurred[i])) for i in range(2))
        if attribute(self.node, "linear_before_reset"):
            past = b.Mul(reset, recurred[2])
        else:
            past = _parts(b, self.recur(b.Mul(reset, hidden)), 3, 1)[2]
        update = self.gate(1, b.Add(fed[2], past))
        return [b.Add(b.Mul(b.Sub(1, keep), update), b.Mul(keep, hidden))]

    def rnn(self, x: ir.Value, state: State) -> State:
        return [self.gate(0, self.b.Add(x, self.recur(state[0])))]


@lowers("LSTM", "GRU", "RNN")
def unroll(b: Builder, node: ir.Node) -> Lowered:
    x, batch_first = given(node)[0], attribute(node, "layout")
    sizes, weights = static_shape(x), static_shape(node.inputs[2])
    if not sizes or not weights or not 0 < sizes[1 if batch_first else 0] <= _MOST_STEPS:
        return None
    directions, usual = weights[0], USUAL_ACTIVATIONS[node.op_type]
    names = [name.lower() for name in attribute(node, "activations", usual * directions)]
    tuned = attribute(node, "activation_alpha") or attribute(node, "activation_beta")
    if tuned or not _PLAIN_ACTIVATIONS.keys() >= set(names):
        return None
    activations = [_PLAIN_ACTIVATIONS[name] for name in names]
    if batch_first:
        x = b.Transpose(x, perm=[1, 0, 2])
    runs = [_run(b, node, x, i, activations[i * len(usual) :]) for i in range(directions)]
    results: list[ir.Value | None] = []
    for index, output in enumerate(node.outputs):
        if not is_used(output):
            results.append(None)
        elif index == 0:
            sequences = [_stack(b, steps, 1 if batch_first else 0) for steps, _ in runs]
            results.append(_stack(b, sequences, 2 if batch_first else 1))
        else:
            results.append(_stack(b, [last[index - 1] for _, last in runs], int(bool(batch_first))))
    return results


def _run(
    b: Builder, node: ir.Node, x: ir.Value, direction: int, activations: Sequence[str]
) -> tuple[list[ir.Value], State]:
    """Return one direction's output at each step, and its last state."""

    def own(index: int, axis: int = 0) -> Any:
        value = operand(node, index)
        return None if value is None else b.Gather(value, direction, axis=axis)

    steps, batch, width = static_shape(x) or ()
    fed = b.MatMul(b.Reshape(x, [steps * batch, width]), b.Transpose(own(1)))
    biases = _parts(b, own(3), 2, 0) if operand(node, 3) else None
    fed = b.Add(fed, biases[0]) if biases else fed
    peepholes = _parts(b, own(7), 3, 0) if operand(node, 7) else None
    cell = _Cell(
        b, node, activations, b.Transpose(own(2)), biases[1] if biases else None, peepholes
    )
    step: Callable[[ir.Value, State], State] = getattr(cell, node.op_type.lower())

    zeros = np.zeros((batch, (static_shape(node.inputs[2]) or ())[2]), dtype_of(x).numpy())
    initial = (5, 6) if node.op_type == "LSTM" else (5,)
    state = [own(index, attribute(node, "layout", 0)) or b.const(zeros) for index in initial]
    lengths = operand(node, 4)
    if (known := constant(lengths)) is not None and (known == steps).all():
        lengths = None
    column = None if lengths is None else b.Unsqueeze(lengths, axes=[1])
    backwards = direction == 1 or attribute(node, "direction") == "reverse"
    outputs = {}
    for time, row in list(enumerate(_parts(b, fed, steps, 0)))[:: -1 if backwards else 1]:
        after = step(row, state)
        outputs[time] = after[0]
        if column is not None:  # Past its length a sequence gives zeros, and keeps its state.
            running = b.Greater(column, time)
            outputs[time] = b.Where(running, after[0], 0)
            after = [b.Where(running, new, old) for new, old in zip(after, state, strict=True)]
        state = after
    if column is not None:
        state = [b.Where(b.Greater(column, 0), value, 0) for value in state]
    return [outputs[time] for time in range(steps)], state


@lowers("Scan")
def unroll_scan(b: Builder, node: ir.Node) -> Lowered:
    body, inputs = attribute(node, "body"), given(node)
    carried = len(inputs) - attribute(node, "num_scan_inputs")

    def each(name: str, count: int) -> Sequence[int]:
        return list(attribute(node, f"scan_{name}", [0] * count))

    scanned = inputs[carried:]
    axes, backwards = each("input_axes", len(scanned)), each("input_directions", len(scanned))
    sizes = dims(scanned[0])
    steps = sizes[axes[0]] if sizes else None
    if b.opset < 9 or not steps or steps > _MOST_STEPS or any(map(subgraphs, body)):
        return None
    weights = {v: b.const(v.const_value) for v in body.initializers.values()}
    state, results = inputs[:carried], []
    for time in range(steps):
        rows = [
            b.Gather(value, steps - 1 - time if reverse else time, axis=axis)
            for value, axis, reverse in zip(scanned, axes, backwards, strict=True)
        ]
        values = weights | dict(zip(body.inputs, [*state, *rows], strict=True))
        for step in body:
            read = [None if value is None else values.get(value, value) for value in step.inputs]
            values.update(zip(step.outputs, copy_node(b, step, read).outputs, strict=True))
        outputs = [values.get(value, value) for value in body.outputs]
        state = outputs[:carried]
        results.append(outputs[carried:])
    count = len(body.outputs) - carried
    columns = zip(
        zip(*results, strict=True),
        each("output_axes", count),
        each("output_directions", count),
        strict=True,
    )
    return [
        *state,
        *(_stack(b, rows[:: -1 if reverse else 1], axis) for rows, axis, reverse in columns),
    ]


def _parts(b: Builder, x: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
    if count == 1:
        return [x]
    equal = count if b.opset >= 18 else None
    return b.node("Split", x, outputs=count, axis=axis, num_outputs=equal).outputs


def _stack(b: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
    spread = [b.Unsqueeze(value, axes=[axis]) for value in values]
    return spread[0] if len(spread) == 1 else b.Concat(*spread, axis=axis)
