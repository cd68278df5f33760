"""What each rounding adds to the squared error, and which nodes have to be wide to avoid it."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import MOVERS, PRODUCTS
from onnxfit.graph.scopes import with_nested
from onnxfit.graph.shapes import rank
from onnxfit.graph.tensors import chunks
from onnxfit.precision.analysis.ranges import limits_of
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.sensitivity.backward import Backward, Seed
from onnxfit.precision.sensitivity.gradients import again, gradient, squares
from onnxfit.samples import Sample
from onnxfit.verify.harness import Harness

Item = ir.Node | ir.Value
"""A node that may be narrow, or a weight that may be stored so."""

WORK_BUDGET = 6e9
"""The MACs of the forward runs that one blame is worth."""
_MOST_DRAWS = 4
"""One projection can miss an error that lies in few elements, so cheap models get several."""
_FAINT = 64
"""In smallest normal numbers: below this a value's error is no longer in proportion to it."""
_MEASURED = 8191
"""About how many of a weight's numbers show how well it rounds."""
_LARGEST_TRIED = 1 << 18
"""Larger weights are taken to cost what their layer's input does, which saves a second product."""


class Blame(NamedTuple):
    """An error that arises if any of some items is narrow."""

    items: tuple[Item, ...]
    amount: float


def blame_roundings(
    harness: Harness,
    sample: Sample,
    seeds: Mapping[str, Seed],
    survey: Survey,
    dtype: ir.DataType,
    *,
    narrow_sums: bool,
) -> list[Blame]:
    backward = Backward(harness, sample)
    meter = _Meter(backward.builder, survey, dtype)
    values = {value.name: value for node in survey.nodes for value in node.outputs}
    for value, first in backward.seed(seeds):
        if value.name in values:
            meter.read_value(value, first, _holders(values[value.name]))
    nodes = {node.name: node for node in survey.nodes}
    for node, outgoing, incoming in backward.steps():
        if (own := nodes.get(node.name)) is not None and node.op_type not in MOVERS:
            meter.read_node(node, own, outgoing, incoming, narrow_sums)
    if not meter.readings:
        return []
    total = backward.builder.Concat(*meter.readings, axis=0)
    amounts = backward.run(total, int(np.clip(WORK_BUDGET / (survey.all_work + 1), 1, _MOST_DRAWS)))
    return [Blame(items, amounts[index] * factor) for items, index, factor in meter.accounts]


class _Meter:
    def __init__(self, b: Builder, survey: Survey, dtype: ir.DataType) -> None:
        self._b, self._survey, self._dtype, self._limits = b, survey, dtype, limits_of(dtype)
        self._ranges = {value.name: found for value, found in survey.ranges.items()}
        self._one = b.const([1])
        self.readings: list[ir.Value] = []
        self.accounts: list[tuple[tuple[Item, ...], int, float]] = []
        """Who is to blame, for which reading, times what."""

    def read_value(
        self, value: ir.Value, g: ir.Value, items: tuple[Item, ...], factor: float = 1.0
    ) -> None:
        b, step = self._b, self._limits.step
        found = self._ranges.get(value.name)
        may_be_whole = found and found.low % 1 == found.high % 1 == 0
        if found and (may_be_whole or found.rms < _FAINT * self._limits.smallest):
            value, step = self._rounding_error(value), 1.0
        self._read(squares(b, b.Mul(g, value)), items, factor * step**2)

    def read_node(
        self,
        node: ir.Node,
        own: ir.Node,
        outgoing: ir.Value,
        incoming: Mapping[int, ir.Value],
        narrow_sums: bool,
    ) -> None:
        """``node`` is of the model that runs, and ``own`` is the same in the planned one."""
        for index, g in incoming.items():
            value, ours = node.inputs[index], [*own.inputs, None][min(index, len(own.inputs))]
            if value is not None and ours is not None:
                holders = _holders(ours)
                tables = [each for each in holders if isinstance(each, ir.Value)]
                is_looked_up = all(isinstance(h, ir.Value) or h.op_type in MOVERS for h in holders)
                if is_looked_up and tables and None not in map(constant_tensor, tables):
                    factor = max(map(self._inexactness, tables))
                else:
                    factor = 1.0
                self.read_value(value, g, (own, *holders), factor)
        if narrow_sums and own in self._survey.depths:
            # Each term of a sum rounds all that came before it.
            self.read_value(node.outputs[0], outgoing, (own,), self._survey.depths[own] / 2)
        if len(inner := with_nested(own)) > 1:
            self.read_value(node.outputs[0], outgoing, tuple(inner), math.sqrt(len(inner)))
        for index, (value, ours) in enumerate(zip(node.inputs, own.inputs, strict=False)):
            tensor = constant_tensor(value)
            if value and ours and tensor is not None and tensor.dtype == FLOAT and incoming:
                self._read_weight(node, index, outgoing, (own, ours))

    def _read_weight(self, node: ir.Node, index: int, g: ir.Value, items: tuple[Item, ...]) -> None:
        """A weight is off in the same way at every position, so its errors may add up in step."""
        b, weight, count = self._b, node.inputs[index], rank(node.outputs[0])
        assert weight is not None and weight.const_value is not None
        size = weight.const_value.size
        if node.op_type in ("Add", "Sub", "Mul", "Div") and size <= _LARGEST_TRIED:
            exact = weight.const_value.numpy()
            with np.errstate(over="ignore", invalid="ignore"):
                error = np.nan_to_num(exact.astype(self._dtype.numpy()).astype(np.float32) - exact)
            if error.any():
                self._read(squares(b, b.Mul(gradient(b, node, index, [g]), error)), items, 1.0)
        elif node.op_type in PRODUCTS and index and size <= _LARGEST_TRIED and count:
            channels, error = (
                1 if "Conv" in node.op_type else count - 1,
                self._rounding_error(weight),
            )
            others = [axis for axis in range(count) if axis != channels]
            effect = g if index == 2 else b.Mul(g, again(b, node, node.inputs[0], error, None))
            effect = b.ReduceSum(effect, axes=others, keepdims=0) if others else effect
            self._read(squares(b, b.Mul(effect, error) if index == 2 else effect), items, 1.0)
        elif size > 1 and self.accounts:
            reading, factor = self._last_input
            self.accounts.append((items, reading, factor * self._inexactness(weight)))

    def _inexactness(self, weight: ir.Value) -> float:
        """Return a weight's squared error beside the usual one. Many were trained in 16 bits."""
        assert weight.const_value is not None
        exact = next(chunks(weight.const_value))
        exact = exact[:: exact.size // _MEASURED | 1]
        with np.errstate(all="ignore"):
            error = exact.astype(self._dtype.numpy()).astype(np.float32) - exact
            return (
                float(np.nan_to_num(error @ error / (exact @ exact), nan=0.0))
                / self._limits.step**2
            )

    def _read(self, reading: ir.Value, items: tuple[Item, ...], factor: float) -> None:
        self.accounts.append((items, len(self.readings), factor))
        self._last_input = len(self.readings), factor
        self.readings.append(self._b.Reshape(reading, self._one))

    def _rounding_error(self, value: ir.Value) -> ir.Value:
        b = self._b
        return b.Sub(b.Cast(b.Cast(value, to=self._dtype), to=FLOAT), value)


def _holders(value: ir.Value) -> tuple[Item, ...]:
    """Return what rounds a value on its way: its maker, and the movers since."""

    def walk() -> Iterator[Item]:
        pending, seen = [value], {value}
        while pending:
            node = (current := pending.pop()).producer()
            yield node or current
            sources = node.inputs if node and node.op_type in MOVERS else ()
            fresh = [v for v in sources if v and tensor_type(v) == FLOAT and v not in seen]
            seen.update(fresh)
            pending += fresh

    return tuple(walk())
