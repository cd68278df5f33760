"""Replacing the Loop of a recurrent layer, or the two of a bidirectional one, by one node.

A Loop is replaced only if all of it is understood: its trip count, its cell, its mask, and each
result that the graph reads.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, scalar
from onnxfit.graph.edit import is_used, remove_unused, replace_value
from onnxfit.graph.scopes import all_nodes, owner, read_values
from onnxfit.graph.shapes import dims
from onnxfit.graph.shapes.sizes import elements, sizes
from onnxfit.graph.shapes.symbolic import slices
from onnxfit.importers.tflite.context import FLOAT, INT32, INT64, Context, Value
from onnxfit.importers.tflite.recurrent.cells import CellReader, Mismatch, bound, is_filled, require
from onnxfit.importers.tflite.recurrent.sequences import one_direction, recurrent_node
from onnxfit.passes.patterns import Op
from onnxfit.passes.rewrite import first, made_by
from onnxfit.passes.simplify.sweep import sweep

_CHOICE = Op("Where", "m", "a", "b")
_FIRST = -(2**63)


class _Result(NamedTuple):
    """What one output of a Loop holds."""

    state: int
    rank: int
    is_every_step: bool
    start: Value | None
    """What masked steps give until one is kept, after which they repeat it. None for zeros."""


def fuse_recurrent_loops(model: ir.Model, before: Callable[[ir.Node], Context]) -> None:
    """``before`` returns a builder that puts nodes ahead of one."""
    if not any(node.op_type == "Loop" for node in all_nodes(model.graph)):
        return
    sweep(model)  # After this, equal values are one value.
    layers = []
    for loop in (node for node in all_nodes(model.graph) if node.op_type == "Loop"):
        b, body = before(loop), attribute(loop, "body")
        reader = CellReader(b, body)
        for hidden in body.inputs[2:]:
            with contextlib.suppress(Mismatch):
                layers.append(_Layer(b, loop, reader, hidden))
                break
    groups = {layer: [layer] for layer in layers}
    for forward, backward in ((one, other) for one in layers for other in layers):
        is_single = groups.get(forward) == [forward] and groups.get(backward) == [backward]
        if is_single and forward.mirrors(backward):
            groups[forward] += groups.pop(backward)
    # The Loops' results stay in the graph until the end, since one layer may read another's.
    replaced = [pair for group in groups.values() for pair in _one_node(group)]
    for old, new in replaced:
        replace_value(model, old, new)
        _cancel_reversals(new)
    model.graph.sort()
    remove_unused(model)


class _Layer:
    """A Loop that is one direction of a recurrent layer, with this for its hidden state."""

    def __init__(self, b: Context, loop: ir.Node, reader: CellReader, hidden: Value) -> None:
        self.b, self.loop, self._reader = b, loop, reader
        body, self.rounds = attribute(loop, "body"), require(loop.inputs[0])
        require(not any(loop.inputs[1:2]) and hidden.dtype == FLOAT)
        carried = body.inputs[2:]
        results = [first(n) if (n := made_by(v, "Identity")) else v for v in body.outputs[1:]]
        self.starts = dict(zip(carried, map(require, loop.inputs[2:]), strict=True))
        updates = dict(zip(carried, results, strict=False))
        self._counters = {
            old
            for old, new in updates.items()
            if scalar(self.starts[old]) == 0 and [old] in bound(Op("Add", "x", 1), new, "x")
        }
        self._step_mask = next((m for [m] in bound(_CHOICE, updates[hidden], "m")), None)
        self._updates = {
            old: chosen for old, new in updates.items() if (chosen := self._unmasked(new, old))
        }
        require(hidden in self._updates)
        self.cell = reader.cell(hidden, self._updates)
        self.sequence = self._sequence(self.cell.x)
        self.mask = self._step_mask and self._sequence(self._step_mask)
        require(not self.mask or b.dims(self.mask)[2] == 1)
        self.results, self.counts = {}, []
        for index, (output, result) in enumerate(zip(loop.outputs, results, strict=True)):
            old = carried[index] if index < len(carried) else None
            if is_used(output) and old in self._counters:
                self.counts.append((output, b.Expand(self.rounds, b.sizes(self.starts[old]))))
            elif is_used(output):
                self.results[output] = self._result(result, is_every_step=old is None)

    def _unmasked(self, value: Value, old: Value) -> Value | None:
        choices = bound(_CHOICE, value, "mab")
        masked = (a for m, a, b in choices if m is self._step_mask and b is old)
        return next(masked, None) if self._step_mask else value

    def _sequence(self, row: Value) -> Value:
        """Return the tensor outside the loop whose rows the rounds read, one after another."""
        node = require(made_by(row, "Gather"))
        require(node.inputs[1] in self._counters and not attribute(node, "axis"))
        whole = self._reader.outside(first(node))
        require(len(dims(whole) or ()) == 3 and dims(node.inputs[1]) == [])
        lengths = [(sizes(each) or ())[:1] for each in (whole, _unreversed(self.b, whole, 0))]
        if elements(self.rounds) in lengths and scalar(self.rounds) != 0:
            return whole
        # ONNX Runtime aborts on an empty sequence, which a count that is fed could ask for.
        return self.b.Slice(whole, [0], [require(int(scalar(self.rounds) or 0))], [0])

    def _result(self, value: Value, is_every_step: bool) -> _Result:
        rank = len(dims(value) or ())
        if (node := made_by(value, "Unsqueeze", "Reshape")) and not is_every_step:
            require(dims(value) == [1, *(dims(value := first(node)) or ())])
        for state, own in enumerate(self.cell.states[: 1 if is_every_step else None]):
            new = self._updates[own]
            for old in (old for old, same in self._updates.items() if same is new):
                if self._unmasked(value, old) is new:
                    return _Result(state, rank, is_every_step, self.starts[old])
            for m, a, b in bound(_CHOICE, value, "mab"):
                if m is self._step_mask and a is new and is_filled(b, 0):
                    return _Result(state, rank, is_every_step, None)
        raise Mismatch

    def mirrors(self, other: _Layer) -> bool:
        """Say whether another layer is this one's backward direction."""

        def form(layer: _Layer) -> tuple[object, ...]:
            cell = layer.cell
            return cell.op_type, cell.linear_before_reset, dims(cell.weights[0]), owner(layer.loop)

        return (
            form(self) == form(other)
            and _unreversed(self.b, other.sequence, 0) is self.sequence
            and (other.mask and (_unreversed(self.b, other.mask, 0) or other.mask)) is self.mask
            and (other.mask is None or other.mask is not self.mask)
            and not (_reads(self.loop, other.loop) or _reads(other.loop, self.loop))
        )


def _reads(node: ir.Node, other: ir.Node) -> bool:
    pending, seen = [node], set[ir.Node | None]([None])
    for each in pending:
        earlier = {value.producer() for value in read_values(each)} - seen
        seen |= earlier
        pending += filter(None, earlier)
    return other in seen


def _unreversed(b: Context, value: Value, axis: int) -> Value | None:
    """Return the tensor that this one is, backwards along an axis."""
    node = made_by(value, "Slice")
    is_reversal = node and slices(b.model, node) == [(axis, -1, _FIRST, -1)]
    return first(node) if node and is_reversal else None


def _one_node(group: Sequence[_Layer]) -> list[tuple[Value, Value]]:
    """Add the node for one or two directions, and pair the Loops' results with its own."""
    b, cell, xs = group[0].b, group[0].cell, group[0].sequence
    mask = group[0].mask and _Mask(b, group[0].mask)
    starts = zip(*([each.starts[s] for s in each.cell.states] for each in group), strict=True)
    names, slopes = zip(*(pair for each in group for pair in each.cell.activations), strict=True)
    ys, *last = recurrent_node(
        b,
        cell.op_type,
        mask.pack(xs) if mask else xs,
        [each.cell.weights for each in group],
        [None if all(is_filled(s, 0) for s in states) else b.pack(states) for states in starts],
        names,
        sequence_lens=mask and b.cast(b.Reshape(mask.lengths, [-1]), INT32),
        direction="bidirectional" if len(group) == 2 else None,
        activation_alpha=[slope for slope in slopes if slope] or None,
        activation_beta=[0.0 for slope in slopes if slope] or None,
        linear_before_reset=cell.linear_before_reset or None,
    )
    pairs = [(old, b.Cast(count, to=old.dtype)) for each in group for old, count in each.counts]
    for index, layer in enumerate(group):
        for old, result in layer.results.items():
            if result.is_every_step:
                new = one_direction(b, ys, index, axis=1)
                new = mask.unpack(new, bool(index), result.start) if mask else new
                if index:  # The backward loop wrote in its own order.
                    new = b.Slice(new, [-1], [_FIRST], [0], [-1])
                    new.meta["reversal"] = b
            else:
                new = one_direction(b, last[result.state], index, axis=0)
                new = mask.last(new, bool(index), result.start) if mask else new
                new = b.Unsqueeze(new, [0]) if result.rank == 3 else new
            pairs.append((old, new))
    return pairs


def _cancel_reversals(value: Value) -> None:
    """Keras turns a backward layer's outputs round again, after moving the batch to the front."""
    b, reversal = value.meta.pop("reversal", None), value.producer()
    for swap in value.consumers() if b and reversal else ():
        if swap.op_type == "Transpose" and tuple(attribute(swap, "perm")) == (1, 0, 2):
            for again in (user.outputs[0] for user in swap.outputs[0].consumers()):
                if reversal and _unreversed(b, again, 1):
                    replace_value(b.model, again, b.Transpose(first(reversal), perm=[1, 0, 2]))


class _Mask:
    """A mask of any pattern, as the lengths that ONNX takes: the kept steps move to the front."""

    def __init__(self, b: Context, kept: Value) -> None:
        self.b, self.kept = b, kept
        self._counts = b.cast(kept, INT64)
        self.lengths = b.ReduceSum(self._counts, axes=[0], keepdims=0)

    def _seen(self, *, exclusive: bool = False) -> Value:
        return self.b.CumSum(self._counts, np.int64(0), exclusive=exclusive)

    def pack(self, x: Value) -> Value:
        b = self.b
        skipped = b.CumSum(b.Sub(1, self._counts), np.int64(0))
        places = b.Sub(b.Where(self.kept, self._seen(), b.Add(self.lengths, skipped)), 1)
        return b.ScatterElements(x, b.Expand(places, b.Shape(x)), x, axis=0)

    def unpack(self, y: Value, backward: bool, start: Value | None) -> Value:
        """Give each step the output of the last kept step that its direction has passed."""
        b = self.b
        places = self._seen(exclusive=True) if backward else b.Sub(self._seen(), 1)
        valid = b.And(b.GreaterOrEqual(places, 0), b.Less(places, self.lengths))
        rows = b.GatherElements(y, b.Expand(b.Where(valid, places, 0), b.Shape(y)), axis=0)
        return b.Where(valid if start else self.kept, rows, start or 0.0)

    def last(self, state: Value, backward: bool, start: Value | None) -> Value:
        """Runtimes give zeros for a sequence of no length, where Keras keeps the first state."""
        b, end = self.b, np.int64(0 if backward else -1)
        is_set = b.Greater(self.lengths, 0) if start else b.Gather(self.kept, end)
        return b.Where(is_set, state, start or 0.0)
