"""Recognising the body of a loop as a recurrent cell, by what it computes and not by names.

Keras has written these cells in many ways: with one product or one for each gate, with split or
sliced weights. Each gate's argument is therefore reduced to a sum of products with constants.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from .scopes import Scope, definition, operands, output_index, results

_ADD = ("Add", "AddV2", "BiasAdd")
_SLICING = ("Split", "SplitV", "StridedSlice")
_FOLDABLE = (
    *_SLICING,
    "Unpack",
    "Pack",
    "Slice",
    "Transpose",
    "Reshape",
    "Cast",
    "Max",
    "Range",
    "Squeeze",
    "ConcatV2",
    "Mul",
)


class Mismatch(Exception):
    """The loop is something else, and stays a loop."""


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


@dataclass(frozen=True)
class Activation:
    """An activation by its ONNX name. Only HardSigmoid has a slope; its offset is in the bias."""

    name: str
    slope: float = 0.0


@dataclass(frozen=True)
class Affine:
    """``bias`` plus the sum of each tensor times its matrix."""

    terms: Mapping[str, Any]
    bias: Any

    def __add__(self, other: Affine) -> Affine:
        require(not self.terms.keys() & other.terms.keys())
        return Affine({**self.terms, **other.terms}, self.bias + other.bias)

    def weights(self, *tensors: str) -> list[Any]:
        """Return the matrices of exactly these tensors, in ONNX's orientation, then the bias."""
        require(self.terms.keys() == set(tensors))
        matrices = [self.terms[tensor].T for tensor in tensors]
        require(len({len(matrix) for matrix in matrices}) == 1)
        return [*matrices, np.broadcast_to(self.bias, len(matrices[0]))]


@dataclass(frozen=True)
class Cell:
    """One direction of an ONNX LSTM, GRU or RNN."""

    kind: str
    activations: Sequence[Activation]
    w: Any
    r: Any
    b: Any
    states: Sequence[tuple[str, str]]
    """The old and the new value of the hidden state, and then of an LSTM's cell state."""
    linear_before_reset: bool = False


def apply(node: Any, arrays: Sequence[Any], index: int) -> Any:
    """Compute one output of a node from constants."""
    settings = []
    for formal in definition(node.op).attr:
        value = node.attr[formal.name]
        kind = value.WhichOneof("value")
        settings += [formal.name, list(value.list.i) if kind == "list" else getattr(value, kind)]
    tensors, count = [tf.constant(array) for array in arrays], len(results(node, {}))
    outputs = execute.execute(node.op.encode(), count, tensors, tuple(settings), context.context())
    return outputs[index].numpy()


class Reader:
    """Reads a scope's arithmetic. ``outer`` has the source of each unchanging argument."""

    def __init__(
        self, scope: Scope, parent: Reader | None = None, outer: Mapping[str, str] | None = None
    ) -> None:
        self.scope, self._parent, self.outer = scope, parent, outer or {}
        self._constants: dict[str, Any] = {}

    def constant(self, tensor: str) -> Any:
        """Return a tensor's value, or None if it is not constant."""
        if tensor not in self._constants:
            node, value = self.scope.producer(tensor), None
            if self._parent and tensor in self.outer:
                value = self._parent.constant(self.outer[tensor])
            elif node.op == "Const":
                value = tf.make_ndarray(node.attr["value"].tensor)
            elif node.op in _FOLDABLE:
                arrays = [self.constant(given) for given in operands(node)]
                if all(array is not None for array in arrays):
                    value = apply(node, arrays, output_index(tensor))
            self._constants[tensor] = value
        return self._constants[tensor]

    def is_all(self, tensor: str, number: float) -> bool:
        if self._parent and tensor in self.outer:
            return self._parent.is_all(self.outer[tensor], number)
        if given := self.scope.made_by(tensor, "Fill"):
            return self.is_all(given[1], number)
        if self.scope.made_by(tensor, "OnesLike" if number else "ZerosLike"):
            return number in (0, 1)
        value = self.constant(tensor)
        return value is not None and bool(np.all(value == number))

    def pairs(self, tensor: str, *ops: str) -> Iterator[tuple[str, str]]:
        """Yield the operands of a commutative operator in both orders."""
        if given := self.scope.made_by(tensor, *ops):
            yield given[0], given[1]
            yield given[1], given[0]

    def undropped(self, tensor: str) -> str:
        """Look past the mask of ones by which Keras 2 multiplies when dropout is off."""
        kept = (a for a, b in self.pairs(tensor, "Mul") if self.is_all(b, 1))
        return next(kept, tensor)

    def activation(self, tensor: str) -> tuple[Activation, str]:
        made_by = self.scope.made_by
        if given := made_by(tensor, "Sigmoid", "Tanh", "Relu"):
            return Activation(self.scope.producer(tensor).op), given[0]
        if (low := made_by(tensor, "Maximum")) and (high := made_by(low[0], "Minimum")):
            require(self.is_all(low[1], 0) and self.is_all(high[1], 1))
            return Activation("HardSigmoid", 1.0), high[0]
        if (ratio := made_by(tensor, "RealDiv")) and (given := made_by(ratio[0], "Relu6")):
            require(self.is_all(ratio[1], 6))
            return Activation("HardSigmoid", 1 / 6), given[0]
        raise Mismatch

    def gate(self, tensor: str) -> tuple[Activation, Affine]:
        activation, argument = self.activation(tensor)
        return activation, self.affine(argument)

    def affine(self, tensor: str) -> Affine:
        if (value := self.constant(tensor)) is not None:
            require(value.ndim <= 1)
            return Affine({}, value)
        node = self.scope.producer(tensor)
        given = operands(node)
        if node.op in _ADD:
            return self.affine(given[0]) + self.affine(given[1])
        if node.op == "MatMul":
            matrix = self.constant(given[1])
            require(matrix is not None and not node.attr["transpose_a"].b)
            matrix = matrix.T if node.attr["transpose_b"].b else matrix
            return Affine({self.undropped(given[0]): matrix}, np.float32(0))
        for whole, other in self.pairs(tensor, "Mul"):
            if (factor := self.constant(other)) is not None and factor.ndim == 0:
                inner = self.affine(whole)
                terms = {name: matrix * factor for name, matrix in inner.terms.items()}
                return Affine(terms, inner.bias * factor)
        require(node.op in _SLICING)
        return self._columns(tensor)

    def _columns(self, tensor: str) -> Affine:
        """Slicing the columns of a product is slicing those of its weights."""
        node = self.scope.producer(tensor)
        given, position = operands(node), 1 if node.op == "Split" else 0
        arrays = [self.constant(each) for each in given]
        require(sum(array is None for array in arrays) == 1 and arrays[position] is None)
        if node.op == "StridedSlice":
            masks = {name: node.attr[f"{name}_mask"].i for name in ("begin", "end", "ellipsis")}
            every_row = masks["begin"] & masks["end"] & 1 and arrays[3][0] == 1
            require((every_row or masks["ellipsis"] == 1) and len(arrays[1]) == 2)
            require(not node.attr["shrink_axis_mask"].i and not node.attr["new_axis_mask"].i)
        else:
            require(arrays[0 if node.op == "Split" else 2] in (1, -1))

        def cut(matrix: Any) -> Any:
            arrays[position] = matrix
            return apply(node, arrays, output_index(tensor))

        whole = self.affine(given[position])
        require(whole.terms)
        width = max(matrix.shape[1] for matrix in whole.terms.values())
        bias = cut(np.broadcast_to(whole.bias, (1, width)))[0]
        return Affine({name: cut(matrix) for name, matrix in whole.terms.items()}, bias)


def read_cell(reader: Reader, step: str, output: str, updates: Mapping[str, str]) -> Cell:
    """Return the cell that makes ``output`` from ``step``. ``updates`` has the new states."""
    hidden = next((old for old, new in updates.items() if new == output), None)
    if hidden is None:
        raise Mismatch
    for build, ops in ((_lstm, ("Mul",)), (_gru, _ADD)):
        for first, second in reader.pairs(output, *ops):
            with contextlib.suppress(Mismatch):
                return build(reader, step, hidden, first, second, updates)
    activation, argument = reader.gate(output)
    w, r, b = argument.weights(step, hidden)
    return Cell(
        "RNN", [activation], w, r, np.concatenate([b, np.zeros_like(b)]), [(hidden, output)]
    )


def _factor(reader: Reader, product: str, known: str) -> str:
    """Return what a product multiplies a known tensor by."""
    for first, second in reader.pairs(product, "Mul"):
        if reader.undropped(second) == known:
            return first
    raise Mismatch


def _lstm(
    reader: Reader, step: str, hidden: str, gate: str, squashed: str, updates: Mapping[str, str]
) -> Cell:
    """c' = f * c + i * g(...) and h' = o * h(c')."""
    last, new_cell = reader.activation(squashed)
    cells = [old for old, new in updates.items() if new == new_cell]
    given = reader.scope.made_by(new_cell, *_ADD)
    require(len(cells) == 1 and given and last.name != "HardSigmoid")
    kept, added = given
    factors = reader.scope.made_by(added, "Mul")
    require(factors)
    order = (factors[0], gate, _factor(reader, kept, cells[0]), factors[1])  # ONNX's i, o, f, c.
    activations, arguments = zip(*map(reader.gate, order), strict=False)
    require(len(set(activations[:3])) == 1)
    w, r, b = map(
        np.concatenate, zip(*(each.weights(step, hidden) for each in arguments), strict=False)
    )
    states = [(hidden, updates[hidden]), (cells[0], new_cell)]
    biases = np.concatenate([b, np.zeros_like(b)])
    return Cell("LSTM", (activations[0], activations[3], last), w, r, biases, states)


def _gru(
    reader: Reader, step: str, hidden: str, kept: str, added: str, updates: Mapping[str, str]
) -> Cell:
    """h' = z * h + (1 - z) * g(...), with the reset gate before or after the product in g."""
    update = _factor(reader, kept, hidden)
    candidates = [
        candidate
        for rest, candidate in reader.pairs(added, "Mul")
        if (given := reader.scope.made_by(rest, "Sub"))
        if given[1] == update and reader.is_all(given[0], 1)
    ]
    require(candidates)
    squash, argument = reader.activation(candidates[0])
    summands = reader.scope.made_by(argument, *_ADD)
    require(summands)
    if after := reader.scope.made_by(summands[1], "Mul"):
        reset = after[0]
        w, b = reader.affine(summands[0]).weights(step)
        r, inner_bias = reader.affine(after[1]).weights(hidden)
    else:
        whole = reader.affine(argument)
        gated = next((tensor for tensor in whole.terms if tensor != step), step)
        reset = _factor(reader, gated, hidden)
        w, r, b = whole.weights(step, gated)
        inner_bias = np.zeros_like(b)
    (activation, for_update), (twin, for_reset) = reader.gate(update), reader.gate(reset)
    require(activation == twin)
    gates = [for_update.weights(step, hidden), for_reset.weights(step, hidden), [w, r, b]]
    w, r, b = map(np.concatenate, zip(*gates, strict=False))
    biases = np.concatenate([b, np.zeros(2 * len(inner_bias), b.dtype), inner_bias])
    states = [(hidden, updates[hidden])]
    return Cell("GRU", (activation, squash), w, r, biases, states, bool(after))
