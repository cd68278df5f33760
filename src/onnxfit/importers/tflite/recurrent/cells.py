"""Recognising the step of an LSTM, a GRU or an RNN in a Loop's body, by what it computes.

Keras has written these in many ways: with one product or one for each gate, with split or sliced
weights. Each gate's argument is therefore reduced to rows of weights that no round changes.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant, operand, scalar
from onnxfit.graph.kinds import is_random
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.shapes import dims
from onnxfit.graph.shapes.symbolic import bounds, slices
from onnxfit.graph.tensors import Array
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.passes.legalize.retyping import copy_node
from onnxfit.passes.patterns import Either, Op, Pattern, matches
from onnxfit.passes.rewrite import first, kind, made_by

Activation = tuple[str, float]
"""ONNX's name, and the slope of a HardSigmoid, whose offset is in the bias."""

_RELU6, _CAPPED = Op("Clip", "x", 0, 6), Op("Min", "x", 1)
_ACTIVATIONS: dict[Activation, Pattern] = {
    ("HardSigmoid", 1.0): Either(Op("Clip", "x", 0, 1), Op("Max", _CAPPED, 0), Op("Relu", _CAPPED)),
    ("HardSigmoid", 1 / 6): Either(Op("Div", _RELU6, 6), Op("Mul", _RELU6, 1 / 6)),
    **{(name, 0.0): Op(name, "x") for name in ("Sigmoid", "Tanh", "Relu")},
}
_PRODUCT = Op("Mul", "a", "b")
_LSTM_MEMORY = Op("Add", Op("Mul", "f", "c"), Op("Mul", "i", "g"))
_GRU_OUTPUT = Op("Add", Op("Mul", "z", "h"), Op("Mul", Op("Sub", 1, "z"), "n"))
_RESET_AFTER = Op("Add", "x", Op("Mul", "r", "h"))
_MOST_TERMS = 32


class Mismatch(Exception):
    """The loop is something else, and stays a loop."""


class Cell(NamedTuple):
    """One direction of ONNX's operator."""

    op_type: str
    activations: Sequence[Activation]
    x: Value
    states: Sequence[Value]
    """The body's inputs for the hidden state, and for an LSTM's memory."""
    weights: Sequence[Value]
    """W, R and B, outside the loop."""
    linear_before_reset: bool = False


class _Term(NamedTuple):
    """Some rows of weights times an operand, or with no operand some entries of a bias."""

    operand: Value | None
    weights: Value
    rows: Array


def require[T](found: T | None) -> T:
    if not found:
        raise Mismatch
    return found


def bound(pattern: Pattern, value: Value, names: str) -> Iterator[list[Value]]:
    """Yield the values of some one-letter names, for each way in which a pattern makes a value."""
    return ([match.values[name] for name in names] for match in matches(pattern, value))


def is_filled(value: Value, number: float) -> bool:
    if node := made_by(value, "ConstantOfShape"):
        fill = attribute(node, "value")
        return bool((fill.numpy().item() if fill else 0) == number)
    array = constant(first(node) if (node := made_by(value, "Expand")) else value)
    return array is not None and bool((array == number).all())


def _activation(value: Value) -> tuple[Activation, Value]:
    found = ((name, x) for name, shape in _ACTIVATIONS.items() for [x] in bound(shape, value, "x"))
    return require(next(found, None))


def _undropped(value: Value) -> Value:
    """Look past the mask of ones by which Keras 2 multiplies when dropout is off."""
    return next((a for a, b in bound(_PRODUCT, value, "ab") if is_filled(b, 1)), value)


class CellReader:
    """Reads one body. ``b`` builds before its Loop, and a failed reading leaves unused nodes."""

    def __init__(self, b: Context, body: ir.Graph) -> None:
        self._b, self._body, self.varying = b, body, set[Value | None](body.inputs)
        for node in body:
            if is_random(node) or subgraphs(node) or not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)
        self.outside, self._matrix = cache(self._copied_out), cache(self._matrix_of)
        self._cut = cache(lambda matrix, start, end: b.Slice(matrix, [start], [end], [1]))

    def cell(self, hidden: Value, updates: Mapping[Value, Value]) -> Cell:
        """Return the cell that renews a hidden state. ``updates`` has each state's new value."""
        output = updates[hidden]
        for o, squashed in bound(_PRODUCT, output, "ab"):
            with contextlib.suppress(Mismatch):
                return self._lstm(hidden, o, squashed, updates)
        for z, h, n in bound(_GRU_OUTPUT, output, "zhn"):
            if _undropped(h) is hidden:
                return self._gru(hidden, z, n)
        activation, terms = self._gate(output)
        return self._cell("RNN", [activation], [hidden], [terms])

    def _lstm(self, h: Value, o: Value, squashed: Value, updates: Mapping[Value, Value]) -> Cell:
        last, memory = _activation(squashed)
        for i, f, g, c in bound(_LSTM_MEMORY, memory, "ifgc"):
            if updates.get(c) is memory and not last[1]:
                activations, gates = zip(*map(self._gate, (i, o, f, g)), strict=True)
                if len(set(activations[:3])) == 1:
                    return self._cell("LSTM", [*activations[2:], last], [h, c], gates)
        raise Mismatch

    def _gru(self, hidden: Value, z: Value, n: Value) -> Cell:
        """The reset gate comes after the product with the hidden state, or before it."""
        (activation, update), (squash, argument) = self._gate(z), _activation(n)
        for x, r, h in bound(_RESET_AFTER, argument, "xrh"):
            with contextlib.suppress(Mismatch):
                (same, reset), news, past = self._gate(r), self._terms(x), self._terms(h)
                require(same == activation and {t.operand for t in past} <= {hidden, None})
                require(all(term.operand is not hidden for term in news))
                news += [term for term in past if term.operand]
                bias = [term for term in past if not term.operand]
                return self._cell("GRU", [same, squash], [hidden], [update, reset, news], bias)
        news = self._terms(argument)
        require(all(term.operand is not hidden for term in news))
        for index, term in enumerate(news):
            for r, h in bound(_PRODUCT, term.operand, "ab") if term.operand else ():
                if _undropped(h) is hidden and (gate := self._gate(r))[0] == activation:
                    news[index] = term._replace(operand=hidden)
                    gates = [update, gate[1], news]
                    return self._cell("GRU", [activation, squash], [hidden], gates)
        raise Mismatch

    def _cell(
        self,
        op_type: str,
        activations: Sequence[Activation],
        states: Sequence[Value],
        gates: Sequence[Sequence[_Term]],
        reset_bias: Sequence[_Term] | None = None,
    ) -> Cell:
        """Stack the gates' weights. ``reset_bias`` is what a reset gate multiplies too."""
        b, units = self._b, len(gates[0][0].rows)
        x = require(next((t.operand for t in gates[0] if t.operand not in (None, states[0])), None))
        for terms in gates:
            operands = [term.operand for term in terms if term.operand]
            require(len(operands) == 2 and {*operands} == {x, states[0]})
            require(len(terms[0].rows) == units)

        def matrix(source: Value) -> Value:
            parts = [term for terms in gates for term in terms if term.operand is source]
            if len({part.weights for part in parts}) == 1:
                return b.Gather(parts[0].weights, np.concatenate([part.rows for part in parts]))
            return b.Concat(*(b.Gather(part.weights, part.rows) for part in parts), axis=0)

        def bias(terms: Sequence[_Term]) -> Value:
            parts = [b.Gather(term.weights, term.rows) for term in terms if not term.operand]
            return reduce(b.Add, parts, b.const(np.zeros(units, np.float32)))

        biases = map(bias, [*gates, *[()] * (len(gates) - 1), reset_bias or ()])
        weights = matrix(x), matrix(states[0]), b.Concat(*biases, axis=0)
        return Cell(op_type, activations, x, states, weights, reset_bias is not None)

    def _gate(self, value: Value) -> tuple[Activation, list[_Term]]:
        activation, argument = _activation(value)
        return activation, self._terms(argument)

    def _terms(self, total: Value) -> list[_Term]:
        """Explain a matrix as a sum. Slicing a product's columns is slicing its weights' rows."""
        b, terms = self._b, list[_Term]()
        pending = [(total, np.arange(_width(total), dtype=np.int64), 1.0)]
        for value, rows, factor in pending:
            require(len(pending) < _MOST_TERMS)
            node, source, weights = value.producer(), None, None
            if value not in self.varying:
                require(value.shape is not None and set(b.dims(value)[:-1]) <= {1})
                weights = b.Reshape(self.outside(value), [-1])
                rows = rows * 0 if b.dims(weights) == [1] else rows
            elif node is None or rows.max() >= _width(value):
                raise Mismatch
            elif kind(node) == "Add":
                pending += [(part, rows, factor) for part in node.inputs if part]
            elif kind(node) in ("MatMul", "Gemm"):
                require(node.attributes.keys() <= {"transB"})
                source, matrix = _undropped(first(node)), require(node.inputs[1])
                weights = self._matrix(matrix, bool(attribute(node, "transB")))
                pending += [(bias, rows, factor) for bias in [operand(node, 2)] if bias]
            elif kind(node) == "Split" and attribute(node, "axis") in (1, -1):
                start = sum(map(_width, node.outputs[: value.index()]))
                pending.append((first(node), rows + start, factor))
            elif kind(node) == "Slice":
                pending.append((first(node), _columns(b, node)[rows], factor))
            else:
                scaled = ((a, n) for a, c in bound(_PRODUCT, value, "ab") if (n := scalar(c)))
                part, number = require(next(scaled, None))
                pending.append((part, rows, factor * number))
            if weights is not None:
                term = _Term(source, weights if factor == 1 else b.Mul(weights, factor), rows)
                terms += self._parts(term)
        return terms

    def _parts(self, term: _Term) -> Iterator[_Term]:
        """TensorFlow 1's cells join the input and the state for one product."""
        node, start = made_by(term.operand, "Concat"), 0
        if node is None or attribute(node, "axis") not in (1, -1):
            yield term
            return
        for part in map(require, node.inputs):
            yield _Term(
                part, self._cut(term.weights, start, start := start + _width(part)), term.rows
            )

    def _matrix_of(self, value: Value, is_by_rows: bool) -> Value:
        """Runtimes fold a Cast and a Mul when they load, which they never do with quantisers."""
        b = self._b
        require(len(dims(value) or ()) == 2)
        matrix = self.outside(value) if is_by_rows else b.transpose(self.outside(value), [1, 0])
        node = made_by(matrix, "DequantizeLinear")
        zero = node and operand(node, 2)
        if not node or attribute(node, "block_size") or (zero and not is_filled(zero, 0)):
            return matrix
        scale = require(node.inputs[1])
        is_by_row = b.rank(scale) and attribute(node, "axis") == 0
        return b.Mul(
            b.Cast(first(node), to=matrix.dtype), b.Unsqueeze(scale, [1]) if is_by_row else scale
        )

    def _copied_out(self, value: Value) -> Value:
        """Return a value that is the same in every round, as computed before the loop."""
        require(value not in self.varying)
        if value.graph is not self._body:
            return value
        if (node := value.producer()) is None:
            return self._b.const(value.const_value)
        inputs = [given and self.outside(given) for given in node.inputs]
        return copy_node(self._b, node, inputs).outputs[value.index() or 0]


def _width(matrix: Value) -> int:
    sizes = dims(matrix) or ()
    return require(sizes[1] if len(sizes) == 2 else None)


def _columns(b: Context, node: ir.Node) -> Array:
    match slices(b.model, node):
        case [(1 | -1, int(start), int(end), int(step))]:
            return np.array(bounds(_width(first(node)), start, end, step), np.int64)
    raise Mismatch
