"""The operator that onnxfit's TensorFlow runner puts in the place of a recurrent layer's loop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxfit.graph.kinds import USUAL_ACTIVATIONS
from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import INT32, INT64, Context, Value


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

    def unpack(self, y: Value, backward: bool, zeros: bool) -> Value:
        """Give each step the output of the last kept step that its direction has passed."""
        b = self.b
        places = self._seen(exclusive=True) if backward else b.Sub(self._seen(), 1)
        valid = b.And(b.GreaterOrEqual(places, 0), b.Less(places, self.lengths))
        rows = b.GatherElements(y, b.Expand(b.Where(valid, places, 0), b.Shape(y)), axis=0)
        return b.Where(self.kept if zeros else valid, rows, 0.0)

    def last(self, hidden: Value, backward: bool, zeros: bool) -> Value:
        b = self.b
        if zeros:
            return b.Where(b.Gather(self.kept, np.int64(0 if backward else -1)), hidden, 0.0)
        return self.state(hidden, None)

    def state(self, last: Value, first: Value | None) -> Value:
        """Runtimes give zeros for a sequence of no length, where Keras keeps the first state."""
        return self.b.Where(self.b.Greater(self.lengths, 0), last, 0.0 if first is None else first)


@flex("OnnxfitRecurrent")
def recurrent(
    b: Context,
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    *rest: Value,
    kind: str,
    activations: Sequence[str],
    slopes: Sequence[float] = (),
    linear_before_reset: bool,
    every_step: bool,
    masked_steps: str,
) -> list[Value]:
    """The runner's ``recurrent.py`` describes the inputs and outputs."""
    directions, _, units = b.dims(r)
    assert directions is not None
    count = 2 if kind == "LSTM" else 1
    mask = _Mask(b, rest[0]) if masked_steps else None
    first = rest[1:] if mask else rest

    def stacked(states: Sequence[Value]) -> Value:
        parts = [b.Unsqueeze(state, axes=[0]) for state in states]
        return b.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def direction(value: Value, index: int, axis: int) -> Value:
        if directions == 1:
            return b.Squeeze(value, axes=[axis])
        return b.Gather(value, np.int64(index), axis=axis)

    usual = USUAL_ACTIVATIONS[kind] * directions
    y, *last = b.node(
        kind,
        mask.pack(x) if mask else x,
        w,
        r,
        bias,
        b.cast(b.Reshape(mask.lengths, [-1]), INT32) if mask else None,
        *(stacked(first[index::count]) for index in range(count) if first),
        outputs=1 + count,
        hidden_size=units,
        direction="bidirectional" if directions == 2 else None,
        activations=None if activations == usual else activations,
        activation_alpha=slopes or None,
        activation_beta=[0.0] * len(slopes) or None,
        linear_before_reset=linear_before_reset or None,
    ).outputs
    results, zeros = [], masked_steps == "zeros"
    for index in range(directions):
        states = [direction(value, index, 0) for value in last]
        if every_step:
            outputs = direction(y, index, 1)
            results.append(mask.unpack(outputs, index == 1, zeros) if mask else outputs)
        else:
            output = mask.last(states[0], index == 1, zeros) if mask else states[0]
            results.append(b.Unsqueeze(output, axes=[0]))
        for state, start in zip(states, first[index * count :] or [None] * count, strict=False):
            results.append(mask.state(state, start) if mask else state)
    return results
