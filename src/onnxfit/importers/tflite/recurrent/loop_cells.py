"""Keras LSTM and GRU layers that the converter left as a WHILE become one ONNX node each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.graph.constants import scalar
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.recurrent.counted_loop import CountedLoop, with_unset_items
from onnxfit.importers.tflite.recurrent.sequences import Operand, by_direction, stack
from onnxfit.importers.tflite.schema.model import Dims, Tensor

_LSTM_OUTPUT = ("MUL", ("LOGISTIC", "o"), ("TANH", "new_c"))
_LSTM_MEMORY = ("ADD", ("MUL", ("LOGISTIC", "f"), "c"), ("MUL", ("LOGISTIC", "i"), ("TANH", "g")))
_GRU_UPDATE = ("LOGISTIC", ("ADD", "xz", "hz"))
_GRU_NEWS = ("TANH", ("ADD", "xn", ("MUL", ("LOGISTIC", ("ADD", "xr", "hr")), "hn")))
_GRU_OUTPUT = ("ADD", ("MUL", _GRU_UPDATE, "h"), ("MUL", ("SUB", "one", _GRU_UPDATE), _GRU_NEWS))

_MOST_TERMS = 8


@dataclass(frozen=True)
class _Product:
    """Gates as ``operand @ weights.T + bias``, with their rows in ONNX's order."""

    operand: Tensor
    weights: Value
    bias: Value


@dataclass(frozen=True)
class _Cell:
    op_type: str
    state: Sequence[int]
    """The positions of the output and of any memory among the loop's values."""
    from_input: _Product
    from_state: _Product


def as_one_node(b: Context, loop: CountedLoop, arguments: Sequence[Any]) -> list[Any] | None:
    """Return the loop's results if one recurrent node gives them all."""
    rounds = loop.rounds(b)
    cells = (find(b, loop, at) for at in range(len(arguments)) for find in (_lstm, _gru))
    if rounds is None or (cell := next(filter(None, cells), None)) is None:
        return None
    body, lists = loop.body, loop.lists()
    gather = loop.maker(cell.from_input.operand, "GATHER")
    if gather is None or any(gather.options.values()) or gather.inputs[1] not in loop.counters:
        return None
    xs, hidden = loop.outer(b, gather.inputs[0]), body.outputs[cell.state[0]]
    if xs is None or xs.dtype != FLOAT or xs.shape is None or b.rank(xs) != 3:
        return None
    copies = [
        position
        for position, result in enumerate(body.outputs)
        if loop.unstacked(lists.get(position, result)) is hidden
    ]
    for position, given in enumerate(body.inputs):
        if not (position in (*cell.state, *copies) or given in {*loop.fixed, *loop.counters}):
            return None

    outputs, last = _run(b, cell, xs, rounds, [arguments[position] for position in cell.state])
    results = [
        b.Reshape(rounds, b.sizes(value)) if given in loop.counters else value
        for given, value in zip(body.inputs, arguments, strict=True)
    ]
    for position, value in zip(cell.state, last, strict=True):
        results[position] = _after(b, rounds, b.Squeeze(value, [0]), arguments[position])
    for position in copies:
        if position in lists:
            results[position] = with_unset_items(b, outputs, arguments[position])
        else:
            results[position] = _after(b, rounds, last[0], arguments[position])
    return results


def _run(
    b: Context, cell: _Cell, xs: Value, rounds: Value, state: Sequence[Value]
) -> tuple[Value, Sequence[Value]]:
    """ONNX Runtime aborts on an empty sequence, so one that may be empty gets a spare step."""
    xs, products = b.Slice(xs, [0], rounds, [0]), (cell.from_input, cell.from_state)
    if not scalar(rounds):
        xs = b.Pad(xs, b.vector([0, 0, 0], b.Sub(b.Max(rounds, 1), rounds), [0, 0]))
    ys, *last = b.node(
        cell.op_type,
        xs,
        *(by_direction(b, [product.weights]) for product in products),
        by_direction(b, [b.Concat(*(product.bias for product in products), axis=0)]),
        None,
        *(b.Unsqueeze(value, [0]) for value in state),
        hidden_size=b.dims(cell.from_state.weights)[1],
        linear_before_reset=1 if cell.op_type == "GRU" else None,
        outputs=1 + len(state),
    ).outputs
    ys = b.Squeeze(ys, [1])
    return ys if scalar(rounds) else b.Slice(ys, [0], rounds, [0]), last


def _after(b: Context, rounds: Value, last: Value, first: Value) -> Value:
    return last if scalar(rounds) else b.Where(b.Greater(rounds, 0), last, first)


def _lstm(b: Context, loop: CountedLoop, position: int) -> _Cell | None:
    body = loop.body
    for outer in loop.matches(body.outputs[position], _LSTM_OUTPUT, {}):
        if outer["new_c"] not in body.outputs:
            continue
        memory = body.outputs.index(outer["new_c"])
        for found in loop.matches(outer["new_c"], _LSTM_MEMORY, outer | {"c": body.inputs[memory]}):
            products = _products(b, loop, [found[gate] for gate in "iofg"])
            products.sort(key=lambda product: product.operand is body.inputs[position])
            if len(products) == 2 and products[1].operand is body.inputs[position]:
                return _Cell("LSTM", [position, memory], *products)
    return None


def _gru(b: Context, loop: CountedLoop, position: int) -> _Cell | None:
    """Only with the reset applied after the product, which is the default in Keras."""
    hidden = loop.body.inputs[position]
    for found in loop.matches(loop.body.outputs[position], _GRU_OUTPUT, {"h": hidden}):
        sides = [_products(b, loop, [found[side + gate] for gate in "zrn"]) for side in "xh"]
        is_affine = all(len(products) == 1 for products in sides)
        if is_affine and sides[1][0].operand is hidden and loop.index(found["one"]) == [1]:
            return _Cell("GRU", [position], sides[0][0], sides[1][0])
    return None


def _products(b: Context, loop: CountedLoop, gates: Sequence[Tensor]) -> list[_Product]:
    """Explain gates as equal slices of one sum of matrix products. The first gets every bias."""
    slices = [_columns(loop, gate, len(gates)) for gate in gates]
    wholes, order = {whole for whole, _ in slices}, [part for _, part in slices]
    if len(wholes) > 1 or sorted(order) != list(range(len(gates))):
        return []
    whole, terms = slices[0][0], list[Tensor | None](wholes)
    if whole is None or len(whole.shape) != 2:
        return []
    rows = np.arange(whole.shape[1], dtype=np.int64).reshape(len(gates), -1)[order].ravel()
    zeros = bias = b.const(np.zeros(len(rows), np.float32))
    factors = []
    for term in terms:
        if len(terms) > _MOST_TERMS or not term:
            return []
        if (offsets := _constant(b, loop, term, whole.shape[1:])) is not None:
            bias = b.Add(bias, b.Gather(offsets, rows))
        elif operator := loop.maker(term, "ADD"):
            terms.extend(operator.inputs)
        elif (operator := loop.maker(term, "FULLY_CONNECTED")) and (x := operator.inputs[0]):
            weights = _constant(
                b, loop, operator.inputs[1], (len(rows), *(x.signature or x.shape)[1:])
            )
            is_plain = operator.options.get("weights_format", "DEFAULT") == "DEFAULT"
            if weights is None or not is_plain or (x.type, term.type) != ("FLOAT32",) * 2:
                return []
            factors.append((x, b.Gather(weights, rows)))
            terms.extend(filter(None, operator.inputs[2:]))
        else:
            return []
    return [_Product(*factor, zeros if i else bias) for i, factor in enumerate(factors)]


def _columns(loop: CountedLoop, gate: Tensor, count: int) -> tuple[Tensor | None, int]:
    """Return the matrix of which a gate is one of ``count`` equal runs of columns, and which."""
    if (split := loop.maker(gate, "SPLIT")) and len(split.outputs) == count:
        if loop.index(split.inputs[0]) in ([1], [-1]):
            return split.inputs[1], split.outputs.index(gate)
    elif (cut := loop.maker(gate, "STRIDED_SLICE")) and (whole := cut.inputs[0]):
        begin, end, strides = (loop.index(tensor) or [] for tensor in cut.inputs[1:])
        masks = dict(cut.options)
        from_start, to_end = masks.pop("begin_mask", 0), masks.pop("end_mask", 0)
        is_plain = not any(masks.values()) and strides == [1, 1] and len(begin) == len(end) == 2
        if is_plain and from_start & to_end & 1 and len(whole.shape) == 2:
            width = whole.shape[1]
            bounds = 0 if from_start & 2 else begin[1], width if to_end & 2 else end[1]
            runs: list[tuple[complex, complex]] = [
                (i * width / count, (i + 1) * width / count) for i in range(count)
            ]
            return whole, runs.index(bounds) if bounds in runs else -1
    return None, -1


def _constant(b: Context, loop: CountedLoop, tensor: Tensor | None, shape: Dims) -> Value | None:
    """Return weights as real numbers, if they have a shape, in which None fits any size."""
    if widen := loop.maker(tensor, "DEQUANTIZE"):
        tensor = widen.inputs[0]
    value = loop.outer(b, tensor)
    if tensor is None or value is None or tensor.signature or len(tensor.shape) != len(shape):
        return None
    if any(wanted not in (size, None) for size, wanted in zip(tensor.shape, shape, strict=True)):
        return None
    quantization = tensor.quantization
    if quantization and (quantization.block_size or quantization.zero_point.any()):
        return None
    if quantization and quantization.scale.ndim and quantization.axis:
        return None
    return stack(b, [Operand(b.real(value, tensor), tensor)])
