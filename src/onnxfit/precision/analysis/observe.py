"""The range of every value on the samples, gathered inside the graph so that few are kept."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxfit.errors import LimitError, RunnerError
from onnxfit.graph.builder import Builder
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import INTEGER_PRODUCTS, REARRANGERS
from onnxfit.graph.memory import most_elements
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes, defined_values
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array
from onnxfit.precision.analysis.ranges import Range
from onnxfit.runtimes.ort import SUMMARY
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Sample
from onnxfit.verify.harness import Harness
from onnxfit.verify.instrument import Channel, add_taps

_CHANNELS = (
    Channel("ReduceMin", math.inf),
    Channel("ReduceMax", -math.inf),
    Channel("ReduceSum", 0.0),
    Channel("ReduceSum", 0, dtype=ir.DataType.INT64),
)
_SMALL = 1 << 16
"""The most elements of a value that is kept whole. Up to 1,000 such are alive at once."""


@dataclass(frozen=True)
class Observations:
    """What running the float32 model showed. Values that never ran have no range."""

    ranges: Mapping[str, Range] = field(default_factory=dict)
    depths: Mapping[str, float] = field(default_factory=dict)
    """By node, how many terms each element of a MatMul sums."""
    idle_branches: Sequence[str] = ()
    probes: Sequence[str] = ()
    """The other scales that the ranges also cover."""

    @property
    def sizes(self) -> dict[str, float]:
        return {name: found.size for name, found in self.ranges.items()}


def observe(harness: Harness, probes: Sequence[Sample] = ()) -> Observations:
    """Run the float32 model on the samples. Edge inputs and probes only stretch the extremes."""
    model = harness.copy_of(harness.on_cpu(harness.baseline))
    branches, depths = _mark_branches(model), _mark_depths(model)
    small = _small_values(model.graph, harness.answers.largest_axes)
    subject = harness.on_cpu(harness.baseline, summarised=list(map(name_of, small)))
    flat = cache(lambda graph: Builder(model, graph).const([-1]))

    def read(b: Builder, value: ir.Value) -> Sequence[ir.Value]:
        row = b.Reshape(b.cast(value, FLOAT), flat(b.graph))
        return b.ReduceMin(row), b.ReduceMax(row), b.ReduceSumSquare(row), b.Shape(row)

    taps = add_taps(model, _CHANNELS, lambda g: [v for v in _choose(g) if v not in small], read)
    names = [*taps.names, *map(name_of, small)]
    totals, covered = _Totals(taps.outputs, len(names)), []
    with harness.open(subject, model) as player:
        samples = [*harness.samples, *harness.edges]
        for sample, steps in player.each(lambda each: list(player.play(each.steps())), samples):
            (totals.stretch if sample in harness.edges else totals.add)(steps)
        for probe in probes:
            with contextlib.suppress(RunnerError, LimitError):
                totals.stretch(player.play(probe.steps()))
                covered.append(probe.label)
    ranges = dict(totals.ranges(names))
    for node in all_nodes(harness.baseline.graph):
        source = name_of(node.inputs[0]) if node.op_type in REARRANGERS and node.inputs[0] else ""
        if source in ranges:
            ranges[name_of(node.outputs[0])] = ranges[source]
    return Observations(
        ranges,
        {node: ranges[mark].high for mark, node in depths.items() if mark in ranges},
        [branch for mark, branch in branches.items() if mark not in ranges],
        covered,
    )


class _Totals:
    def __init__(self, outputs: Sequence[str], count: int) -> None:
        self._outputs, self._runs = outputs, 0
        self._low, self._high = np.full(count, np.inf), np.full(count, -np.inf)
        self._squares, self._sizes = np.zeros(count), np.zeros(count)

    def add(self, steps: Iterable[Feed]) -> None:
        for outputs in steps:
            low, high, squares, sizes = self._columns(outputs)
            self._extend(low, high)
            self._squares += squares
            self._sizes += sizes
            self._runs += 1

    def stretch(self, steps: Iterable[Feed]) -> None:
        for outputs in steps:
            low, high, squares, _ = self._columns(outputs)
            # A probe that breaks the float32 model is not an input that anyone brings.
            if not np.any(np.isnan(squares) & ~np.isnan(self._squares)):
                self._extend(low, high)

    def ranges(self, names: Sequence[str]) -> Iterable[tuple[str, Range]]:
        rms = np.sqrt(self._squares / np.maximum(self._sizes, 1))
        columns = (self._low, self._high, rms, self._sizes / max(self._runs, 1))
        for name, *numbers in zip(names, *(column.tolist() for column in columns), strict=True):
            if numbers[-1]:
                yield name, Range(*numbers)

    def _columns(self, outputs: Feed) -> Array:
        tapped = np.array([outputs[name] for name in self._outputs], float)
        return np.hstack([tapped, outputs[SUMMARY].T]) if SUMMARY in outputs else tapped

    def _extend(self, low: Array, high: Array) -> None:
        self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)


def _choose(graph: ir.Graph) -> Sequence[ir.Value]:
    return [
        value
        for value in defined_values(graph)
        if (tensor_type(value) == FLOAT or _is_integer_product(value)) and value.const_value is None
        if not ((node := value.producer()) and node.op_type in REARRANGERS)
    ]


def _is_integer_product(value: ir.Value) -> bool:
    """Its size tells how many of the MACs are done in integers."""
    return (node := value.producer()) is not None and node.op_type in INTEGER_PRODUCTS


def _small_values(
    graph: ir.Graph, largest_axes: Mapping[tuple[str, int], int]
) -> dict[ir.Value, None]:
    """Return those that are cheaper to keep until their stage ends than to add five nodes for."""
    size, made = most_elements(graph, largest_axes), (v for v in _choose(graph) if v.producer())
    return dict.fromkeys(v for v in made if v.dtype == FLOAT and size(v) <= _SMALL)


def _mark_branches(model: ir.Model) -> dict[str, str]:
    """Put a value in each body, whose range shows that the body ran."""
    marks = {}
    for node in all_nodes(model.graph):
        for key in ("then_branch", "else_branch", "body"):
            if key in node.attributes and node.op_type in ("If", "Loop"):
                b = Builder(model, node.attributes[key].value, prefix="ran")
                marks[name_of(b.Abs([1.0]))] = f"{key} of {node.name}"
    return marks


def _mark_depths(model: ir.Model) -> dict[str, str]:
    """Put the length of each MatMul's sums in a value, unless a shape shows it."""
    marks = {}
    for node in all_nodes(model.graph):
        if node.op_type == "MatMul" and all(v and v.const_value is None for v in node.inputs):
            if (dims(node.inputs[0]) or [None])[-1]:
                continue
            b = Builder(model, before=node, infer=False)
            last = b.Slice(b.Shape(node.inputs[0]), starts=[-1], ends=[2**31])
            depth = b.Cast(last, to=FLOAT)
            depth.type, depth.shape = ir.TensorType(FLOAT), ir.Shape([1])
            marks[name_of(depth)] = name_of(node)
    return marks
