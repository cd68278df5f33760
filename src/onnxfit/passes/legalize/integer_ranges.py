"""Bounds on integer values that hold for every input, from types, shapes and constants."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.kinds import MEASURERS, MOVERS
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.graph.tensors import chunks

SELECTING = MOVERS | {"Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "TopK"}
"""Operators whose first output holds only values that are among their data."""

_DATA_INPUTS = {"Concat": slice(None), "Max": slice(None), "Min": slice(None), "Where": slice(1, 3)}
_POSITIONS = {("ArgMax", 0), ("ArgMin", 0), ("NonZero", 0), ("TopK", 1)}


class Span(NamedTuple):
    """The whole numbers from ``low`` to ``high``, both included."""

    low: float
    high: float

    def holds(self, other: Span) -> bool:
        return self.low <= other.low and other.high <= self.high

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


ANYTHING = Span(-math.inf, math.inf)


def union(spans: Iterable[Span]) -> Span:
    ends = [end for span in spans for end in span]
    return Span(min(ends), max(ends))


def is_whole(dtype: ir.DataType | None) -> bool:
    return dtype is not None and (dtype == ir.DataType.BOOL or dtype.is_integer())


def capacity(dtype: ir.DataType) -> Span:
    """Return the run of whole numbers that a type holds, every one exactly."""
    if dtype == ir.DataType.BOOL:
        return Span(0, 1)
    if dtype.is_integer():
        return Span(int(dtype.min), int(dtype.max))
    limit = 2 ** (dtype.mantissa_bitwidth + 1)
    return Span(-limit, limit)


class Ranges:
    """Works bounds out when they are first asked for, and remembers them."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, Span] = {}

    def of(self, value: ir.Value) -> Span:
        """Bound a value. Only integers and booleans have bounds."""
        pending = [value]
        while pending:
            current = pending[-1]
            node = current.producer() if is_whole(current.dtype) else None
            unknown = [v for v in (node.inputs if node else ()) if v and v not in self._known]
            # Constants wait until a rule reads them, since they may be large.
            if computed := [v for v in unknown if v.producer() is not None]:
                pending += computed
            else:
                self._settle(pending.pop())
        return self._known[value]

    def unwrapped(self, value: ir.Value) -> Span:
        """Bound a node's result as it would be if integers never overflowed."""
        self.of(value)
        return self._computed(value)

    def _settle(self, value: ir.Value | None) -> Span:
        if value is None or value.dtype is None or not is_whole(value.dtype):
            if value is not None:
                self._known[value] = ANYTHING
            return ANYTHING
        if value not in self._known:
            whole, span = capacity(value.dtype), self._computed(value)
            self._known[value] = span if whole.holds(span) else whole
        return self._known[value]

    def _computed(self, value: ir.Value) -> Span:
        tensor, node = constant_tensor(value), value.producer()
        if tensor is not None and tensor.size and tensor.dtype.bitwidth >= 8:
            return union(Span(int(part.min()), int(part.max())) for part in chunks(tensor))
        if node is None or node.domain or not node.inputs:
            return ANYTHING
        sizes = static_shape(node.inputs[0])
        if (node.op_type, value.index()) in _POSITIONS:
            return ANYTHING if sizes is None else Span(0, max(sizes, default=0))
        if node.op_type in MEASURERS:
            largest = max(*sizes, math.prod(sizes), 0) if sizes else math.inf
            return Span(0, largest)
        if node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) is not None:
            return Span(int(fill.numpy().item()), int(fill.numpy().item()))
        if node.op_type in SELECTING:
            spans = list(map(self._settle, node.inputs[_DATA_INPUTS.get(node.op_type, slice(1))]))
            if pick := {"Max": max, "Min": min}.get(node.op_type):
                return Span(pick(s.low for s in spans), pick(s.high for s in spans))
            return union(spans)
        return self._arithmetic(node, sizes)

    def _arithmetic(self, node: ir.Node, sizes: tuple[int, ...] | None) -> Span:
        def span(index: int) -> Span:
            return self._settle(operand(node, index))

        match node.op_type:
            case "Cast":
                return span(0)
            case "Add":
                return Span(span(0).low + span(1).low, span(0).high + span(1).high)
            case "Sub":
                return Span(span(0).low - span(1).high, span(0).high - span(1).low)
            case "Mul":
                return _product(span(0), span(1))
            case "Neg":
                return Span(-span(0).high, -span(0).low)
            case "Abs" | "Relu":
                return Span(0, span(0).magnitude)
            case "Sign":
                return Span(-1, 1)
            case "Div" | "Mod":
                most = span(0 if node.op_type == "Div" else 1).magnitude
                return Span(0 if min(span(0).low, span(1).low) >= 0 else -most, most)
            case "Clip":
                low = span(1) if operand(node, 1) else span(0)
                raised = Span(max(span(0).low, low.low), max(span(0).high, low.high))
                high = span(2) if operand(node, 2) else raised
                return Span(min(raised.low, high.low), min(raised.high, high.high))
            case "Range":
                return union([span(0), span(1)])
            case "Trilu" | "Pad":
                filled = [span(2)] if node.op_type == "Pad" and operand(node, 2) else []
                return union([span(0), Span(0, 0), *filled])
            case "ReduceSum" | "CumSum" if sizes is not None:
                return _product(span(0), Span(0, math.prod(sizes)))
            case "MatMul" if (length := (dims(node.inputs[0]) or [None])[-1]) is not None:
                return _product(_product(span(0), span(1)), Span(0, length))
        return ANYTHING


def _product(left: Span, right: Span) -> Span:
    if ANYTHING in (left, right):
        return ANYTHING
    corners = [a * b for a, b in itertools.product(left, right)]
    return Span(min(corners), max(corners))
