"""The error of every value along the graph, from a few elements of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.floats import FLOAT, FLOATS, tensor_type
from onnxfit.graph.kinds import REARRANGERS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_values, read_values
from onnxfit.graph.tensors import Array
from onnxfit.runtimes.devices import Refusal
from onnxfit.samples import Sample
from onnxfit.verify.compare import relative_error
from onnxfit.verify.harness import Harness, Subject
from onnxfit.verify.instrument import Channel, add_taps

_WIDTH = 16384
_MOST_ELEMENTS = 1 << 22
_FIRST_STRIDED_SLICE = 10


@dataclass(frozen=True)
class Divergence:
    """The first value that is clearly wrong."""

    value: str
    node: str
    op_type: str
    error: float

    def __str__(self) -> str:
        how = "overflows or is NaN" if math.isinf(self.error) else f"is off by {self.error:.1e}"
        return f"{self.value!r}, from {self.op_type} node {self.node!r}, which {how}"


class Tracer:
    """Compares subjects with the float32 model on one sample. Values are paired by name."""

    def __init__(self, harness: Harness, sample: Sample, sizes: Mapping[str, float]) -> None:
        """``sizes`` has about how many elements each value holds, to spread the picks over them."""
        self.harness, self.sample, self._sizes = harness, sample, sizes
        self._names = {
            name_of(value)
            for value in all_values(harness.baseline.graph)
            if (node := value.producer()) and node.op_type not in REARRANGERS
            if tensor_type(value) in FLOATS
        }
        largest = int(max(sizes.values(), default=_WIDTH))
        self._width = max(64, min(_WIDTH, largest, _MOST_ELEMENTS // max(len(self._names), 1)))
        self.truth = self._read(harness.on_cpu(harness.baseline))

    def errors(self, subject: Subject) -> dict[str, float]:
        """Return the relative error of each value that both models compute."""
        try:
            picks = self._read(subject)
        except Refusal:  # Not every device has the operators that the taps are made of.
            return {}
        return {k: relative_error(picks[k], true) for k, true in self.truth.items() if k in picks}

    def first_divergence(self, errors: Mapping[str, float], limit: float) -> Divergence | None:
        """Return the first value past a limit, or failing that the first near the worst."""
        limit = min(limit, max(errors.values(), default=0.0) / 2)
        for node in self.harness.baseline.graph.all_nodes():
            for name in map(name_of, node.outputs):
                if errors.get(name, 0.0) > limit:
                    return Divergence(name, name_of(node), node.op_type, errors[name])
        return None

    def _read(self, subject: Subject) -> dict[str, Array]:
        model = self.harness.copy_of(subject)
        channel = Channel("ReduceMax", -math.inf, self._width)
        taps = add_taps(model, [channel], self._choose, self._pick)
        with self.harness.open(subject, model) as player:
            steps = [outputs[taps.outputs[0]] for outputs in player.play(self.sample.steps())]
        rows = np.concatenate([step.reshape(-1, self._width) for step in steps], axis=1)
        ran = ~np.all(rows == -math.inf, axis=1)
        return {name: row for name, row, used in zip(taps.names, rows, ran, strict=True) if used}

    def _choose(self, graph: ir.Graph) -> Sequence[ir.Value]:
        values = (value for node in graph for value in node.outputs)
        return [v for v in values if v.name in self._names and tensor_type(v) in FLOATS]

    def _pick(self, b: Builder, value: ir.Value) -> Sequence[ir.Value]:
        stride = int(self._sizes.get(name_of(value), 1) / self._width)
        while stride > 1 and math.gcd(stride, 2 * 3 * 5 * 7) > 1:
            stride -= 1  # So that the picks do not all fall in a few channels.
        flat = b.Reshape(value if value.dtype == FLOAT else b.Cast(value, to=FLOAT), [-1])
        if stride > 1 and b.opset >= _FIRST_STRIDED_SLICE:
            some = b.Slice(flat, starts=[0], ends=[stride * self._width], axes=[0], steps=[stride])
        else:
            some = b.Slice(flat, starts=[0], ends=[self._width])
        padded = b.Pad(some, pads=[0, self._width])
        return [b.Slice(padded, starts=[0], ends=[self._width])]


def errors_before_obstacles(
    harness: Harness, subject: Subject, outputs: Sequence[str]
) -> dict[str, dict[str, float]]:
    """For outputs that never move, return the errors of the last values before them that do."""
    source = replace(harness, baseline=harness.original)
    first, last = (Tracer(source, harness.samples[index], {}) for index in (0, -1))
    errors, found = last.errors(subject), {}
    moving = {
        name
        for name in errors.keys() & first.truth.keys()
        if np.isfinite(picks := last.truth[name]).all()
        if (picks != (picks[0] if first.sample is last.sample else first.truth[name])).any()
    }
    for output in (output for output in harness.original.graph.outputs if output.name in outputs):
        pending, seen = [output], {output}
        while pending:
            if (value := pending.pop()).name not in moving and (node := value.producer()):
                pending += [each for each in read_values(node) if each not in seen]
                seen.update(read_values(node))
        found[name_of(output)] = {k: errors[k] for k in sorted(moving & set(map(name_of, seen)))}
    return found
