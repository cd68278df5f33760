"""A type for each node, and a reason for each wide one. Deciding never edits the graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor, scalar
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.names import name_of
from onnxfit.options import matching
from onnxfit.precision.analysis.fusions import Fusions, find_fusions
from onnxfit.precision.analysis.ranges import bounds_of
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.placement import Placement
from onnxfit.precision.rescale import Rescale, choose_rescale, sum_peak
from onnxfit.precision.rules import Reasons, wide_by_meaning
from onnxfit.precision.slots import Slots, narrow_slots, takes_any_float
from onnxfit.targets import Profile
from onnxfit.targets.profile import CUDA

_SMALLEST_STORED = 128
"""Fewer elements than this save less than their Cast node takes."""
_LONG_LIKE_SIGNED_SUM = 1024

COST = "narrowing it would save less than its casts take"


@dataclass(frozen=True)
class Plan:
    """Everything by name, so that it applies to any clone of the model."""

    dtype: ir.DataType = FLOAT
    narrow: Mapping[str, Slots] = field(default_factory=dict)
    wide: Mapping[str, str] = field(default_factory=dict)
    """The reason for each float32 node."""
    rescaled: Mapping[str, Rescale] = field(default_factory=dict)
    stored: Collection[str] = ()
    """The constants that are stored in 16 bits, whichever way they are read."""
    clamped: Collection[str] = ()
    """Those of them that are outside the type's range, and move to its edge."""
    narrow_share: float | None = None
    """Of the multiply-accumulates; None if there are none."""


class Planner:
    """Settles what the rules decide once, and then plans around whatever else is widened."""

    def __init__(
        self,
        survey: Survey,
        dtype: ir.DataType,
        profile: Profile,
        ports: Mapping[str, ir.DataType],
        keep_fp32: Sequence[str] = (),
    ) -> None:
        self.survey, self.dtype, self.profile = survey, dtype, profile
        self._bounds = bounds_of(dtype)
        self.slots: dict[ir.Node, Slots] = {}
        self.rescaled: dict[ir.Node, Rescale] = {}
        self._fixed: Reasons = {}
        self._exact_weights: set[ir.Value] = set()
        self._clampable: set[ir.Value] = set()
        for node in survey.nodes:
            found = narrow_slots(survey.model, node, dtype, profile)
            if isinstance(found, Slots):
                self.slots[node] = found
            elif found is not None:
                self._fixed[node] = found
        self._fusions = find_fusions(survey.nodes) if profile.provider == CUDA else Fusions()
        self._groups = [[n for n in group if n in self.slots] for group in self._fusions.groups]
        self._apply_rules()
        narrow_ports = {name for name, each in ports.items() if each == dtype}
        fused = {node for group in self._groups for node in group}
        self._placement = Placement(
            survey, self.slots, self.rescaled, fused, narrow_ports, not profile.prefers_float32
        )
        for node in _chosen(survey.nodes, keep_fp32):
            self._fixed[node] = "--keep-fp32 names it"
            self._exact_weights.update(filter(None, node.inputs))

    def plan(self, widened: Reasons | None = None, wide_weights: Collection[ir.Value] = ()) -> Plan:
        wide = {node: why for node, why in (widened or {}).items() if node in self.slots}
        wide |= self._fixed
        for group in self._groups:
            if cause := next((node for node in group if node in wide), None):
                reason = f"it is fused with a float32 node ({cause.name})"
                wide.update({node: reason for node in group if node not in wide})
        candidates = [node for node in self.slots if node not in wide]
        narrow = set(candidates)
        if not self.profile.rounds_float32:
            narrow = self._placement.choose(candidates)
        wide |= {node: COST for node in candidates if node not in narrow}
        stored = self._stored(narrow, self._exact_weights.union(wide_weights))
        total = sum(self.survey.work.values())
        done_narrow = sum(self.survey.work[node] for node in self.survey.depths if node in narrow)
        return Plan(
            self.dtype,
            {name_of(node): self.slots[node] for node in candidates if node in narrow},
            {name_of(n): wide[n] for n in self.survey.nodes if n in wide and _has_floats(n)},
            {name_of(node): rescale for node, rescale in self.rescaled.items() if node in narrow},
            {name_of(value) for value in stored},
            {name_of(value) for value in stored if value in self._clampable},
            done_narrow / total if total else None,
        )

    def first_overflow(self) -> ir.Value | None:
        """Return the first value that was seen past the type's range. Masks do not count."""
        for value in (value for node in self.slots for value in self._floats(node)):
            found = self.survey.ranges.get(value)
            if (
                found
                and found.observed
                and self._bounds.largest < max(found.high, -found.low) < 1e38
            ):
                return value
        return None

    def _apply_rules(self) -> None:
        if self.profile.rounds_float32:  # Float32 is not to be had, so no rule could help.
            self._clampable = {
                v for node in self.slots for v in self._floats(node) if self._misfits(v)
            }
            return
        fused = {node for group in self._groups for node in group}
        # A fused norm takes its epsilon as a float32 setting, and keeps its statistics so too.
        scalars = (v for node in fused for v in self._floats(node) if scalar(v) is not None)
        self._clampable = {v for v in scalars if 0 < (scalar(v) or 0) < 1 and self._misfits(v)}
        self._clampable |= set(filter(self._misfits, self._fusions.masks))
        meaning, self._exact_weights = wide_by_meaning(self.survey, self.profile.narrow_sums, fused)
        for node in self.slots:
            if node in meaning:
                self._fixed[node] = meaning[node]
            elif self._stalls(node):
                self._fixed[node] = "it adds up many terms of one sign, which 16 bits stop counting"
            elif trouble := self._range_trouble(node):
                if rescale := choose_rescale(self.survey, node, self._bounds):
                    self.rescaled[node] = rescale
                else:
                    self._fixed[node] = trouble

    def _floats(self, node: ir.Node) -> list[ir.Value]:
        return self.slots[node].values(node)

    def _misfits(self, value: ir.Value) -> bool:
        """Say whether a value is a constant outside the type's range."""
        is_constant = constant_tensor(value) is not None and value in self.survey.ranges
        return is_constant and bool(self._bounds.constant_trouble(self.survey.ranges[value]))

    def _range_trouble(self, node: ir.Node) -> str | None:
        for value in self._floats(node):
            found = self.survey.ranges.get(value)
            if found is None or value in self._clampable or value in self._fusions.masks:
                continue
            if constant_tensor(value) is not None:
                if trouble := self._bounds.constant_trouble(found):
                    return f"one of its constants {trouble}"
            elif trouble := self._bounds.trouble(found):
                return f"its {'result' if value.producer() is node else 'input'} {trouble}"
        if self._sums_narrow(node) and sum_peak(self.survey, node) > self._bounds.largest:
            return f"its running sum may pass {self._bounds.name}'s {self._bounds.largest:.5g}"
        return None

    def _sums_narrow(self, node: ir.Node) -> bool:
        operands = node.inputs[:2] if node in self.survey.depths else ()
        known = len(operands) == 2 and all(value in self.survey.ranges for value in operands)
        return self.profile.narrow_sums and known

    def _stalls(self, node: ir.Node) -> bool:
        """Say whether a product's sum grows until its terms are below its last digit."""
        if not self._sums_narrow(node) or self.survey.depths[node] <= _LONG_LIKE_SIGNED_SUM:
            return False
        found = [self.survey.ranges[value] for value in node.inputs[:2] if value is not None]
        known = [each for each in found if each.observed]
        return bool(known) and all(each.is_one_signed for each in known)

    def _stored(self, narrow: Collection[ir.Node], exact: Collection[ir.Value]) -> list[ir.Value]:
        """Storage is decided apart from compute: a wide node can read a narrow weight."""

        def is_stored(value: ir.Value) -> bool:
            if all(user in narrow and i in self.slots[user].inputs for user, i in value.uses()):
                return bool(value.uses()) and not value.is_graph_output()
            found = self.survey.ranges[value]
            fits = not self._bounds.constant_trouble(found)
            return fits and found.size >= _SMALLEST_STORED and value not in exact

        if self.survey.model.opset_imports.get("", 0) < 13 and self.dtype != ir.DataType.FLOAT16:
            return []  # Cast has no bfloat16 yet.
        return [v for v in self.survey.ranges if constant_tensor(v) is not None and is_stored(v)]


def _has_floats(node: ir.Node) -> bool:
    reads = () if takes_any_float(node) else node.inputs
    return any(value is not None and value.dtype == FLOAT for value in (*reads, *node.outputs))


def _chosen(nodes: Sequence[ir.Node], globs: Sequence[str]) -> list[ir.Node]:
    names = dict.fromkeys([*(node.op_type for node in nodes), *map(name_of, nodes)])
    wanted = {name for glob in globs for name in matching("--keep-fp32", glob, names)}
    return [node for node in nodes if node.op_type in wanted or node.name in wanted]
