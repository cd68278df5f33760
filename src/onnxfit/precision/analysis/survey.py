"""All that the planner knows about a model's numbers: proved, observed, or guessed."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import INTEGER_PRODUCTS, MULTIPLIERS
from onnxfit.graph.masks import find_masks
from onnxfit.graph.names import name_of
from onnxfit.graph.products import sum_length
from onnxfit.graph.scopes import all_nodes, all_values
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import INLINE_BYTES, in_parallel
from onnxfit.passes.simplify.fuse.norms import Norm, find_norms
from onnxfit.precision.analysis.bounds import UNBOUNDED, Bound, find_bounds
from onnxfit.precision.analysis.estimate import Estimator, typical_size
from onnxfit.precision.analysis.observe import Observations
from onnxfit.precision.analysis.ranges import FloatLimits, Range, scan
from onnxfit.samples.inputs import InputSpec

_STEEP = ("Pow", "Exp")
_LOOSEST_BOUND = 2.0**10
"""Past the type's range, how far a bound may be and still be worth a rescaling to prove."""


@dataclass(frozen=True)
class Statics:
    """What the graph and its weights show, with nothing run."""

    weights: dict[ir.Value, Range]
    norms: list[Norm]
    bounds: dict[ir.Value, Bound]
    state: Collection[str]


@dataclass
class Survey:
    """A float32 model, with a range for each of its float tensors and a bound for many."""

    model: ir.Model
    nodes: list[ir.Node]
    inputs: Sequence[InputSpec]
    state: Collection[str]
    """The inputs that hold what the model itself wrote."""
    ranges: dict[ir.Value, Range]
    bounds: dict[ir.Value, Bound]
    norms: list[Norm]
    """Those that are spelt out."""
    masks: set[ir.Value]
    depths: dict[ir.Node, float]
    """How many terms each element of a float multiplier's result sums."""
    work: dict[ir.Node, float]
    """Multiply-accumulates in a run, those in integers too."""
    provable: set[ir.Value] = field(default_factory=set)
    """The values whose bounds are past the type's range, but not hopelessly."""

    @cached_property
    def all_work(self) -> float:
        return sum(self.work.values())

    @cached_property
    def _norm_ends(self) -> set[ir.Node]:
        return {norm.end for norm in self.norms}

    def share(self, node: ir.Node) -> float:
        """Return a node's share of the MACs."""
        return self.work.get(node, 0.0) / (self.all_work or 1.0)

    def bound(self, value: ir.Value) -> Bound:
        found = self.ranges.get(value) if constant_tensor(value) is not None else None
        return Bound.between(found.low, found.high) if found else self.bounds.get(value, UNBOUNDED)

    def is_proved(self, value: ir.Value, limits: FloatLimits) -> bool:
        most = limits.provable if constant_tensor(value) is None else limits.largest
        return self.bound(value).peak <= most

    def ends_norm(self, node: ir.Node) -> bool:
        is_norm = node.op_type.endswith("Normalization") and node.op_type != "BatchNormalization"
        return is_norm or node in self._norm_ends

    def sum_peak(self, node: ir.Node | None) -> float:
        """Estimate a product's running sum, which passes its result where terms cancel."""
        found = [self.ranges.get(value) for value in (node.inputs[:2] if node else ()) if value]
        if node is None or len(found) < 2 or not all(each and each.observed for each in found):
            return 0.0
        return self.depths[node] * math.prod(each.rms for each in found if each)

    def find_provable(self, limits: FloatLimits) -> None:
        """Bounds that only grow from layer to layer, as in a CNN, are not worth following."""
        inside = {node for norm in self.norms for node in norm.match.nodes()}
        hopeless: set[ir.Value | None] = set()
        for node in reversed(self.nodes):
            for value in node.outputs if node not in inside else ():
                peak = self.bound(value).peak
                if limits.provable < peak < math.inf and value not in self.masks:
                    is_layer = node in self.depths or node.op_type not in _STEEP
                    if value in hopeless or (is_layer and peak > limits.largest * _LOOSEST_BOUND):
                        hopeless.update(node.inputs)
                    else:
                        self.provable.add(value)

    def forget_unused(self, nodes: list[ir.Node]) -> None:
        """Follow an edit of the model."""
        self.nodes = nodes
        self.ranges = {value: found for value, found in self.ranges.items() if value.graph}


def study(model: ir.Model, state: Collection[str]) -> Statics:
    weights, norms = scan_weights(model), find_norms(model)
    return Statics(weights, norms, find_bounds(model, weights, norms, state), state)


def scan_weights(model: ir.Model) -> dict[ir.Value, Range]:
    """Measure every float32 constant."""
    tensors = {
        value: tensor
        for value in all_values(model.graph)
        if (tensor := constant_tensor(value)) is not None and tensor.dtype == FLOAT
    }
    large = [value for value, tensor in tensors.items() if tensor.nbytes > 64 * INLINE_BYTES]
    found = dict(zip(large, in_parallel(scan, [tensors[value] for value in large]), strict=True))
    return {value: found.get(value) or scan(tensor) for value, tensor in tensors.items()}


def survey(
    model: ir.Model, statics: Statics, seen: Observations, inputs: Sequence[InputSpec]
) -> Survey:
    weights, bounds = statics.weights, statics.bounds
    nodes, ranges = all_nodes(model.graph), dict(weights)
    for value in all_values(model.graph):
        if value.name in seen.ranges and value not in ranges:
            ranges[value] = seen.ranges[name_of(value)]
    multipliers = [
        n for n in nodes if n.op_type in MULTIPLIERS and tensor_type(n.inputs[0]) == FLOAT
    ]
    depths = {node: seen.depths.get(name_of(node)) or sum_length(node) for node in multipliers}
    Estimator(model, ranges, depths, bounds).fill(model.graph)
    work = {node: _work(node, ranges, depths[node]) for node in multipliers}
    work |= {n: _work(n, ranges, sum_length(n)) for n in nodes if n.op_type in INTEGER_PRODUCTS}
    if any(found.observed for value, found in ranges.items() if value not in weights):
        work |= {n: 0.0 for n in work if n.inputs[0] in ranges and _never_ran(n, ranges)}
    masks = find_masks(model.graph)
    return Survey(
        model, nodes, inputs, statics.state, ranges, bounds, statics.norms, masks, depths, work
    )


def _never_ran(node: ir.Node, ranges: dict[ir.Value, Range]) -> bool:
    return not any(ranges[value].observed for value in node.outputs if value in ranges)


def _work(node: ir.Node, ranges: dict[ir.Value, Range], depth: float) -> float:
    def size(value: ir.Value | None) -> float:
        return ranges[value].size if value in ranges else typical_size(value)

    if node.op_type == "ConvTranspose":
        filters = (dims(node.inputs[1]) or [1])[0] or 1
        return size(node.inputs[0]) * size(node.inputs[1]) / filters
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return size(node.inputs[0]) / depth * (size(node.inputs[1]) + size(node.inputs[2]))
    return size(node.outputs[0]) * depth
