"""Keeping a product narrow although it would leave the range: scale it by a power of two.

Values that only move, add up or pass a Relu share one scale, and form a region. At its edges the
factor goes into a weight or a constant where it can, and into a new Mul where it cannot. A norm
does not see its input's scale, so there only the epsilon changes. Powers of two change no digit.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.edit import following, remove_unused
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import MEASURERS, MOVERS, PRODUCTS
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.scopes import all_nodes, owner
from onnxfit.graph.tensors import recast
from onnxfit.precision.analysis.bounds import Bound
from onnxfit.precision.analysis.ranges import HEADROOM, FloatLimits, Range
from onnxfit.precision.analysis.survey import Survey

_BOLDEST_GUESS = 2.0**-6
"""Where no run shows how small values usually are, a smaller factor might lose them."""
_SMALLEST_SCALED_RMS = 64
"""In smallest normal numbers."""
_JOINS = frozenset({"Add", "Sub", "Sum", "Max", "Min", "Concat", "Where"})
_UNARY = (MOVERS - _JOINS) | {"Relu", "LeakyRelu", "Neg", "MaxPool", "AveragePool"}
_FUSED_NORMS = ("LayerNormalization", "RMSNormalization")


@dataclass
class Rescaling:
    factors: dict[ir.Node, float] = field(default_factory=dict)
    """By product, the scale of its result or else of its operand."""
    added: list[ir.Node] = field(default_factory=list)
    """The Muls at the regions' edges."""


def rescale(
    survey: Survey, products: Collection[ir.Node], limits: FloatLimits, *, has_float32: bool
) -> Rescaling:
    """Edit the model, and its survey with it, so that these products are in range.

    Where there is float32, the residual stream stays in it, and regions are kept small. Without it
    the whole stream is one region, and each norm scales its own input to keep its squares in range.
    """
    regions = _Regions(survey, limits, has_float32)
    for node in survey.nodes:
        if node in products and regions.absorbs(node):
            regions.fit(regions.data(node), node)
            regions.fit(node.outputs[0])
    for value in () if has_float32 else regions.normalized:
        regions.fit(value)
    editor = _Editor(survey, regions)
    done = editor.apply() if regions.scales else Rescaling()
    if not has_float32:
        editor.fit_squares(math.sqrt(limits.largest) / HEADROOM)
    return done


class _Regions:
    def __init__(self, survey: Survey, limits: FloatLimits, has_float32: bool) -> None:
        self._survey, self._limits, self._has_float32 = survey, limits, has_float32
        self.scales: dict[ir.Value | None, float] = {}
        self._seen: set[ir.Value] = set()
        self.in_norm = {node: norm for norm in survey.norms for node in norm.match.nodes()}
        fused = (node.inputs[0] for node in survey.nodes if node.op_type in _FUSED_NORMS)
        spelt_out = (norm.match.values["x"] for norm in survey.norms)
        self.normalized = dict.fromkeys(filter(None, (*fused, *spelt_out)))

    def absorbs(self, node: ir.Node) -> bool:
        """Say whether a node has a constant factor that a scale can go into."""
        if node.op_type not in PRODUCTS | {"Mul", "Div"} or node in self.in_norm or node.domain:
            return False
        fixed = [constant_tensor(value) is not None for value in node.inputs if value]
        return fixed.count(False) == 1 and (fixed[1] or node.op_type in ("Mul", "MatMul"))

    def data(self, node: ir.Node) -> ir.Value:
        return next(value for value in node.inputs if value and constant_tensor(value) is None)

    def sharing(self, node: ir.Node) -> Sequence[ir.Value]:
        """Return the inputs that have to have the scale of a node's results."""
        floats = [value for value in node.inputs if value and tensor_type(value) == FLOAT]
        computed = [value for value in floats if constant_tensor(value) is None]
        if node in self.in_norm or node.domain or not computed:
            return ()
        if node.op_type == "Mul" and len(set(computed)) == 2:
            return [value for value in computed if self._is_projection(value)][:1]
        if node.op_type in _JOINS:
            return floats if len(computed) == 1 or not self._has_float32 else ()
        return floats[:1] if node.op_type in _UNARY else ()

    def fit(self, seed: ir.Value, reader: ir.Node | None = None) -> None:
        """Give a value's region a scale, if it needs one and there is one that does."""
        survey = self._survey
        if seed in self._seen or seed not in survey.ranges or seed in survey.masks:
            return
        region = list(self._flood(seed))
        self._seen.update(region)
        edges = {node for value in region for node in (value.producer(), *value.consumers())}
        layers = [
            node for node in edges if node and node.op_type in PRODUCTS and self.absorbs(node)
        ]
        if not layers or not survey.masks.isdisjoint(region):
            return
        for factor in self._candidates(region, reader):
            if factor != 1 and all(self._suits(node, set(region), factor) for node in layers):
                self.scales |= dict.fromkeys(region, factor)
                return

    def _candidates(self, region: list[ir.Value], reader: ir.Node | None) -> Iterator[float]:
        """Yield the factor that would prove a region in range, then one that fits its samples."""
        survey, limits = self._survey, self._limits
        found = [survey.ranges[value] for value in region if value in survey.ranges]
        peak = max(each.peak for each in found)
        if self._has_float32 and not survey.provable.isdisjoint(region):
            bound = max(survey.bound(value).peak for value in region if value in survey.provable)
            yield _power_of_two(limits.provable / bound)
        elif all(survey.is_proved(value, limits) for value in region) and peak >= limits.floor:
            peak = min(peak, limits.ceiling)
        ceiling = limits.ceiling
        sums = [survey.sum_peak(node) for v in region if (node := v.producer()) in survey.depths]
        peak = max([peak, *(total * limits.ceiling / limits.largest for total in sums)])
        peak = max([peak, *(self._largest_term(v.producer()) / HEADROOM for v in region)])
        if ceiling < peak < 1e30:
            yield _power_of_two(ceiling / peak)
        elif 0 < peak < limits.floor and all(each.observed for each in found):
            yield _power_of_two(1 / peak)
        elif reader and limits.constant_trouble(weights := self._weights(reader)):
            yield _power_of_two(
                min(weights.peak / 256 if weights.peak > 1 else weights.peak, ceiling / peak)
            )

    def _largest_term(self, node: ir.Node | None) -> float:
        """On another input, the peak that a sample showed may meet the largest weight."""
        if node is None or node.op_type not in PRODUCTS or not self.absorbs(node):
            return 0.0
        found = self._survey.ranges.get(self.data(node))
        is_open = (
            found and found.observed and not self._survey.is_proved(node.outputs[0], self._limits)
        )
        return found.peak * self._weights(node).peak if found and is_open else 0.0

    def _suits(self, node: ir.Node, region: Collection[ir.Value], factor: float) -> bool:
        """Say whether a product keeps its digits, and its weights their range."""
        limits, least = self._limits, self._limits.smallest * _SMALLEST_SCALED_RMS
        ends = self.data(node), node.outputs[0]
        before, after = (factor if v in region else self.scales.get(v, 1.0) for v in ends)
        for found in (self._survey.ranges.get(value) for value in ends if value in region):
            if found and factor < 1 and not found.observed and factor < _BOLDEST_GUESS:
                return False
            if found and factor < 1 and self._has_float32 and 0 < found.rms * factor < least:
                return False
        weights, gain = self._weights(node), after / before
        is_too_large = gain > 1 and weights.peak * gain > limits.largest
        return not (is_too_large or (gain < 1 and weights.rms * gain < least / 8))

    def _weights(self, node: ir.Node) -> Range:
        return self._survey.ranges[next(v for v in node.inputs if v and v is not self.data(node))]

    def _flood(self, seed: ir.Value) -> Iterator[ir.Value]:
        pending, seen = [seed], {seed}
        while pending:
            yield (value := pending.pop())
            users = [user for user in value.consumers() if value in self.sharing(user)]
            for node in filter(None, (value.producer(), *users)):
                shared = self.sharing(node)
                for other in (*shared, *node.outputs) if shared else ():
                    is_computed = tensor_type(other) == FLOAT and constant_tensor(other) is None
                    if is_computed and other not in seen:
                        seen.add(other)
                        pending.append(other)

    def _is_projection(self, value: ir.Value) -> bool:
        """Say whether a value is a layer's result that nothing else reads."""
        while len(value.uses()) == 1 and (node := value.producer()) is not None:
            if self.absorbs(node):
                return node.op_type in PRODUCTS
            if node.op_type == "Mul" or not (shared := self.sharing(node)):
                return False
            value = next(each for each in shared if constant_tensor(each) is None)
        return False


class _Editor:
    def __init__(self, survey: Survey, regions: _Regions) -> None:
        self._survey, self._regions, self._scales = survey, regions, regions.scales
        self._model, self._done = survey.model, Rescaling()
        self._undone: dict[ir.Value, ir.Value] = {}
        self._inner: dict[ir.Value, ir.Value] = {}
        self._normalized: dict[ir.Node, float] = {}
        """By a norm's last node, the scale of what it reads."""
        self._epsilons = {
            norm.end: (node, index)
            for norm in survey.norms
            for node, index in norm.match.values["epsilon"].uses()
            if regions.in_norm.get(node) is norm
        }

    def apply(self) -> Rescaling:
        regions, scales = self._regions, self._scales
        kinds = {
            node: (regions.absorbs(node), regions.sharing(node))
            for node in self._survey.nodes
            if any(value in scales for value in (*node.inputs, *node.outputs))
        }
        for value, factor in scales.items():
            assert value is not None
            absorbs, shared = kinds.get(value.producer(), (False, ()))  # type: ignore[arg-type]
            self._scale(value, factor, is_made_so=bool(absorbs or shared))
        for node, (absorbs, shared) in kinds.items():
            self._adapt(node, absorbs, shared)
        for node, factor in self._normalized.items():
            self._scale_epsilon(node, factor)
        remove_unused(self._model)
        self._survey.forget_unused(all_nodes(self._model.graph))
        return self._done

    def fit_squares(self, most: float) -> None:
        """Scale what enters each norm. The stream may span far more decades than squares can."""
        survey, in_norm = self._survey, self._regions.in_norm
        order = {node: place for place, node in enumerate(survey.nodes)}
        fused = [[node] for node in survey.nodes if node.op_type in _FUSED_NORMS]
        for nodes in (*fused, *(norm.match.nodes() for norm in survey.norms)):
            inside = {value for node in nodes for value in node.outputs}
            uses = [
                (node, index, value)
                for node in sorted(nodes, key=order.__getitem__)
                for index, value in enumerate(node.inputs[: 2 if node in in_norm else 1])
                if value and value not in inside and constant_tensor(value) is None
            ]
            first, _, x = uses[0]
            found = survey.ranges.get(x)
            if found is None or not 2 * most < found.peak < 1e30 or len(first.outputs) > 1:
                continue
            factor = _power_of_two(most / found.peak)
            scaled = Builder(self._model, before=first).Mul(x, factor)
            survey.ranges[scaled] = _times(found, factor)
            for node, index, _ in (use for use in uses if use[2] is x):
                node.replace_input_with(index, scaled)
            self._scale_epsilon(first, factor)
        survey.forget_unused(all_nodes(self._model.graph))

    def _scale(self, value: ir.Value, factor: float, *, is_made_so: bool) -> None:
        """Settle which value holds the scaled numbers, and which the source's, under its name."""
        survey, b = self._survey, following(self._model, value)
        other = b.Mul(value, 1 / factor if is_made_so else factor)
        scaled, plain = (value, other) if is_made_so else (other, value)
        if is_made_so:
            other.name, value.name = value.name, fresh_name(self._model, f"{value.name}/scaled")
            outputs = owner(value).outputs
            for index in [index for index, output in enumerate(outputs) if output is value]:
                outputs[index], other.shape, other.doc_string = other, value.shape, value.doc_string
        self._inner[value], self._undone[value] = scaled, plain
        self._done.added += filter(None, [other.producer()])
        found, bound, is_provable = (
            survey.ranges.get(value),
            survey.bound(value),
            value in survey.provable,
        )
        survey.provable.discard(value)
        survey.provable.update([plain] if is_provable else ())
        survey.bounds[plain], survey.bounds[scaled] = (
            bound,
            Bound(bound.low * factor, bound.high * factor),
        )
        if found is not None:
            survey.ranges[plain], survey.ranges[scaled] = found, _times(found, factor)

    def _adapt(self, node: ir.Node, absorbs: bool, shared: Sequence[ir.Value]) -> None:
        regions, scales = self._regions, self._scales
        after, norm = scales.get(node.outputs[0], 1.0), regions.in_norm.get(node)
        before = scales.get(regions.data(node), 1.0) if absorbs else after
        if absorbs and node.op_type in PRODUCTS:
            self._done.factors[node] = after if after != 1 else before
        for index, value in enumerate(node.inputs):
            if value is None or tensor_type(value) != FLOAT:
                continue
            if constant_tensor(value) is not None and (absorbs or value in shared):
                gain = after / before if absorbs and index < 2 else after
                self._scale_constant(node, index, 1 / gain if node.op_type == "Div" else gain)
            elif value in scales:
                is_normalized = value is norm.match.values["x"] if norm else False
                is_normalized |= (
                    node.op_type in _FUSED_NORMS and not index and len(node.outputs) == 1
                )
                takes_scaled = (
                    absorbs or value in shared or is_normalized or node.op_type in MEASURERS
                )
                node.replace_input_with(
                    index, (self._inner if takes_scaled else self._undone)[value]
                )
                if is_normalized:
                    self._normalized[norm.end if norm else node] = scales[value]

    def _scale_epsilon(self, node: ir.Node, factor: float) -> None:
        if (norm := self._regions.in_norm.get(node)) is None:
            epsilon = attribute(node, "epsilon", 1e-5) * factor**2
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
            return
        self._scale_constant(*self._epsilons[norm.end], factor**2)
        for each in (each.outputs[0] for each in norm.match.nodes() if each is not norm.end):
            each.name = fresh_name(self._model, f"{each.name}/scaled")
            self._survey.ranges.pop(each, None)

    def _scale_constant(self, node: ir.Node, index: int, factor: float) -> None:
        value = operand(node, index)
        if value is None or factor == 1 or (tensor := constant_tensor(value)) is None:
            return
        b = Builder(self._model, before=node)
        scaled = b.const(recast(tensor, FLOAT, factor), name=f"{name_of(value)}/scaled")
        self._survey.ranges[scaled] = _times(self._survey.ranges[value], factor)
        node.replace_input_with(index, scaled)


def _times(found: Range, factor: float) -> Range:
    return replace(found, low=found.low * factor, high=found.high * factor, rms=found.rms * factor)


def _power_of_two(at_most: float) -> float:
    return 2.0 ** math.floor(math.log2(at_most))
