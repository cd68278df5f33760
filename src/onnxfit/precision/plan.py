"""A type for each node, and a reason for each wide one."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.kinds import INTEGER_PRODUCTS, PRODUCTS, QUANTIZERS
from onnxfit.graph.names import name_of
from onnxfit.options import matching
from onnxfit.passes.fusable import find_attention, small_groups
from onnxfit.passes.legalize.slots import Slots, narrow_slots, takes_any_float
from onnxfit.passes.rewrite import first, made_by
from onnxfit.passes.simplify.fuse.norms import find_norms
from onnxfit.precision.analysis.ranges import limits_of
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.placement import Placement
from onnxfit.precision.rescale import rescale
from onnxfit.precision.rules import apply_rules
from onnxfit.precision.rules.reasons import Reason, Reasons, Rule
from onnxfit.precision.weights.packing import needing_float32
from onnxfit.targets import Profile

_SMALLEST_STORED = 128
"""Fewer elements than this save less than their Cast node takes."""
_LONG_LIKE_SIGNED_SUM = 1024
_YIELDS_TO_ATTENTION = (Rule.MASK, Rule.LARGE_BOUND, Rule.GUARD, Rule.POSITION)

_COST = Reason(Rule.CAST_COST, "narrowing it would save less than its casts take")
_ACCURACY = Reason(Rule.ACCURACY, "rounding here costs too much accuracy")


@dataclass(frozen=True)
class Plan:
    """Everything by name, so that it applies to any clone of the model."""

    dtype: ir.DataType = FLOAT
    narrow: Mapping[str, Slots] = field(default_factory=dict)
    reasons: Mapping[str, Reason] = field(default_factory=dict)
    """For each float32 node, and for each narrow one that was rescaled."""
    stored: Collection[str] = ()
    """The constants that are stored in 16 bits, whichever way they are read."""
    clamped: Collection[str] = ()
    """Those of them that are outside the type's range, and move to its edge."""
    narrow_share: float | None = None
    """Of the multiply-accumulates; None if there are none."""
    proved_share: float | None = None
    """Of the 16-bit ones, those that cannot overflow."""


class Planner:
    """Settles what the rules decide once, and then plans around whatever else is widened.

    Settling may rescale the model. Planning never edits it.
    """

    def __init__(
        self,
        survey: Survey,
        dtype: ir.DataType,
        profile: Profile,
        io_types: Mapping[str, ir.DataType],
        keep_fp32: Sequence[str] = (),
    ) -> None:
        self.survey, self.dtype, self.profile = survey, dtype, profile
        self.limits, self.slots = limits_of(dtype), dict[ir.Node, Slots]()
        self._narrow_ends = {name for name, each in io_types.items() if each == dtype}
        self._kept = kept_nodes(survey.nodes, keep_fp32)
        self._attention = [] if profile.rounds_float32 else find_attention(survey.model)
        if profile.rounds_float32:  # No norm's statistics can stay wide, so each has to be scaled.
            survey.norms = find_norms(survey.model, over_any_axes=True)
        survey.find_provable(self.limits)
        self._apply_rules()
        # The nodes of a fused pattern have to stay as they are.
        whole = {node for each in self._attention for node in each.nodes}
        free = {
            n for n in survey.depths if n in self.slots and n not in self._fixed and n not in whole
        }
        self._rescaling = rescale(survey, free, self.limits, has_float32=not profile.rounds_float32)
        if self._rescaling.factors or profile.rounds_float32:
            self._apply_rules()
        self._apply_ranges()
        self.groups, self.soft_groups = self._find_groups()
        self._placement = Placement(
            survey,
            self.slots,
            [*self.groups, *self.soft_groups],
            self._narrow_ends,
            not profile.prefers_float32,
        )

    def plan(self, widened: Collection[ir.Node | ir.Value] = ()) -> Plan:
        """``widened`` has the nodes and the weights that are not to be rounded."""
        survey = self.survey
        wide = {node: _ACCURACY for node in widened if isinstance(node, ir.Node)} | self._fixed
        candidates = [node for node in self.slots if node not in wide]
        narrow = set(candidates)
        if not self.profile.rounds_float32:
            narrow = self._placement.choose(candidates)
        wide |= {node: _COST for node in candidates if node not in narrow}
        stored = self._stored(narrow, {*self._exact_weights, *widened})
        work = {node: survey.work[node] for node in survey.depths if node in narrow}
        proved = sum(macs for node, macs in work.items() if self.is_proved(node))
        reasons = {name_of(n): wide[n] for n in survey.nodes if n in wide and _has_floats(n)}
        for node, factor in self._rescaling.factors.items():
            sentence = f"it is scaled by 2^{math.log2(factor):.0f} to stay in range"
            reasons.setdefault(name_of(node), Reason(Rule.RESCALED, sentence))
        return Plan(
            self.dtype,
            {name_of(node): self.slots[node] for node in candidates if node in narrow},
            reasons,
            {name_of(value) for value in stored},
            {name_of(v) for v in stored if self.profile.rounds_float32 and self._misfit(v)},
            sum(work.values()) / survey.all_work if survey.all_work else None,
            proved / sum(work.values()) if any(work.values()) else None,
        )

    def is_proved(self, node: ir.Node) -> bool:
        """Say whether no input can make a narrow node overflow."""
        values = self.slots[node].values(node)
        return all(self.survey.is_proved(value, self.limits) for value in values)

    def first_overflow(self) -> ir.Value | None:
        """Return the first value that was seen past the type's range, masks and integers aside."""
        for value in (value for node, slots in self.slots.items() for value in slots.values(node)):
            found = self.survey.ranges.get(value)
            is_over = found and found.observed and max(found.high, -found.low) > self.limits.largest
            is_accumulator = (cast := made_by(value, "Cast")) and first(cast).dtype != FLOAT
            if is_over and not is_accumulator and value not in self.survey.masks:
                return value
        return None

    def _apply_rules(self) -> None:
        self._fixed: Reasons = {}
        self._exact_weights: set[ir.Value] = set()
        known, self.slots = self.slots, {}
        for node in self.survey.nodes:
            found = known.get(node) or narrow_slots(
                self.survey.model, node, self.dtype, self.profile
            )
            if isinstance(found, Slots):
                self.slots[node] = found
            elif found is not None:
                self._fixed[node] = Reason(Rule.NO_KERNEL, found)
        if not self.profile.rounds_float32:  # Then float32 is not to be had, so no rule could help.
            reasons, self._exact_weights = apply_rules(
                self.survey, self.limits, self.profile.narrow_sums, self._narrow_ends
            )
            self._yield_to_attention(reasons)
            self._fixed |= {node: why for node, why in reasons.items() if node in self.slots}
        for node in needing_float32(self.survey.model):
            sentence = "in a branch, ONNX Runtime's CPU provider misreads quantised 16-bit weights"
            self._fixed[node] = Reason(Rule.NO_KERNEL, sentence)
        for node in self._kept:
            self._fixed[node] = Reason(Rule.KEEP_FP32, "--keep-fp32 names it")
            self._exact_weights.update(filter(None, node.inputs))

    def _yield_to_attention(self, reasons: Reasons) -> None:
        """A mask that a pass has bounded needs no float32, and attention stays fusable without."""
        self._bounded_masks: set[ir.Value] = set()
        for attention in self._attention:
            if attention.mask is None or attention.scale.producer() is not None:
                nodes = [*attention.nodes, *attention.mask_nodes]
                self._bounded_masks.update(value for node in nodes for value in node.outputs)
                for node in nodes:
                    if node in reasons and reasons[node].rule in _YIELDS_TO_ATTENTION:
                        del reasons[node]
        self._bounded_masks &= self.survey.masks

    def _apply_ranges(self) -> None:
        if self.profile.rounds_float32:
            return
        for node in self._rescaling.added:
            self._fixed[node] = Reason(Rule.RESCALED, "it scales the values of a 16-bit product")
        for node in self.slots:
            if node not in self._fixed and (
                reason := self._stalls(node) or self._range_trouble(node)
            ):
                self._fixed[node] = reason

    def _find_groups(self) -> tuple[list[list[ir.Node]], list[list[ir.Node]]]:
        """Return the patterns that take one type, and those that do unless accuracy forbids it."""
        groups = (
            []
            if self.profile.rounds_float32
            else small_groups(self.survey.model, self.survey.norms)
        )
        merged: dict[ir.Node, Sequence[ir.Node]] = {}
        for group in groups:
            nodes = [
                other for node in group if node in self.slots for other in merged.get(node, [node])
            ]
            merged |= dict.fromkeys(nodes, tuple(dict.fromkeys(nodes)))
        whole = [list(group) for group in {id(each): each for each in merged.values()}.values()]
        for group in whole:
            if cause := next((node for node in group if node in self._fixed), None):
                reason = Reason(Rule.FUSION, f"it is fused with a float32 node ({cause.name})")
                self._fixed |= {node: reason for node in group if node not in self._fixed}
        layers = (
            [n for n in (*a.nodes, *a.mask_nodes) if n in self.slots] for a in self._attention
        )
        return whole, [nodes for nodes in layers if self._fixed.keys().isdisjoint(nodes)]

    def _misfit(self, value: ir.Value) -> str | None:
        found = self.survey.ranges.get(value)
        is_constant = constant_tensor(value) is not None
        if not (is_constant and found):
            return None
        # A faint bias does not set the size of its layer's result, as a faint factor would.
        is_bias = all(user.op_type in PRODUCTS and index == 2 for user, index in value.uses())
        return None if is_bias and found.peak < 1 else self.limits.constant_trouble(found)

    def _range_trouble(self, node: ir.Node) -> Reason | None:
        survey, limits = self.survey, self.limits
        for value in self.slots[node].values(node):
            found, is_constant = survey.ranges.get(value), constant_tensor(value) is not None
            if trouble := self._misfit(value):
                return Reason(Rule.RANGE, f"one of its constants {trouble}")
            if found is None or is_constant or value in self._bounded_masks:
                continue
            if trouble := limits.trouble(found, is_proved=survey.is_proved(value, limits)):
                side = "result" if value.producer() is node else "input"
                return Reason(Rule.RANGE, f"its {side} {trouble}")
        sums_narrow = self.profile.narrow_sums and node in survey.depths
        if sums_narrow and not self.is_proved(node) and survey.sum_peak(node) > limits.largest:
            return Reason(
                Rule.RANGE, f"its running sum may pass {limits.name}'s {limits.largest:.5g}"
            )
        return None

    def _stalls(self, node: ir.Node) -> Reason | None:
        """A product's sum can grow until its terms are below its last digit."""
        if not self.profile.narrow_sums or self.survey.depths.get(node, 0) <= _LONG_LIKE_SIGNED_SUM:
            return None
        found = [self.survey.ranges.get(value) for value in node.inputs[:2] if value is not None]
        known = [each for each in found if each and each.observed]
        if known and all(found) and all(each.is_one_signed for each in known):
            return Reason(
                Rule.LONG_SUM, "it adds up many terms of one sign, which 16 bits stop counting"
            )
        return None

    def _stored(
        self, narrow: Collection[ir.Node], exact: Collection[ir.Node | ir.Value]
    ) -> list[ir.Value]:
        """Storage is decided apart from compute: a wide node can read a narrow weight."""

        def is_stored(value: ir.Value) -> bool:
            if all(user in narrow and i in self.slots[user].inputs for user, i in value.uses()):
                return bool(value.uses()) and not value.is_graph_output()
            is_scale = any(u.op_type in QUANTIZERS | INTEGER_PRODUCTS for u in value.consumers())
            is_large = self.survey.ranges[value].size >= _SMALLEST_STORED
            return is_large and not (is_scale or self._misfit(value) or value in exact)

        if self.survey.model.opset_imports.get("", 0) < 13 and self.dtype != ir.DataType.FLOAT16:
            return []  # Cast has no bfloat16 yet.
        return [v for v in self.survey.ranges if constant_tensor(v) is not None and is_stored(v)]


def _has_floats(node: ir.Node) -> bool:
    reads = () if takes_any_float(node) else node.inputs
    return any(value is not None and value.dtype == FLOAT for value in (*reads, *node.outputs))


def kept_nodes(nodes: Sequence[ir.Node], globs: Sequence[str]) -> list[ir.Node]:
    """Return those that ``--keep-fp32`` names."""
    names = dict.fromkeys([*(node.op_type for node in nodes), *map(name_of, nodes)])
    wanted = {name for glob in globs for name in matching("--keep-fp32", glob, names)}
    return [node for node in nodes if node.op_type in wanted or node.name in wanted]
