"""Looking into a result's decisions, with nothing in the result substituted.

The source is handed what enters each of the result's decisions, and chooses by that.
Its outputs are then what it would give if its near ties fell as the result's do. The result has to
match them, and each choice that changes on the way has to be a near tie.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.errors import RunnerError
from onnxfit.graph.clone import clone_node
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.names import name_of
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Sample
from onnxfit.verify.compare import Check, measure
from onnxfit.verify.decisions.find import Decision, Kind
from onnxfit.verify.decisions.pairs import Axes, Pair, matching_axes, operand_names, pair_decisions
from onnxfit.verify.decisions.ties import Ties
from onnxfit.verify.findings import Finding, output_checks
from onnxfit.verify.harness import Harness, Player, Subject
from onnxfit.verify.instrument import expose

_HANDED = ", handed over"


@dataclass(frozen=True)
class Step:
    """What three runs showed at one step of a sample."""

    free: Feed
    """The source, left to itself."""
    result: Feed
    handed: Feed
    """The source, on the result's operands."""


class Inspector:
    """Follows one subject over the samples. It loads nothing until it is asked."""

    def __init__(self, harness: Harness, subject: Subject, cleanup: ExitStack) -> None:
        self._harness, self._subject, self._cleanup = harness, subject, cleanup
        self._decisions = harness.decisions
        self._shown = {each.shown_by: each for each in self._decisions.found}
        self._ties: dict[tuple[Decision, bool], tuple[Ties, Sample]] = {}
        self._handed: Player | None = None
        self._is_paired = False
        # A simulation is a copy in any case, so one run gives its outputs and its operands.
        self._is_shown = bool(subject.transform and self._decisions.found)
        self.paired: list[Decision] = []
        self.axes: dict[str, Axes] = {}
        """How to transpose the result's operands into the source's."""
        self.fired: set[Decision] = set()
        """Those that have made more than one choice, in one run."""
        self.informed: set[str] = set()
        """The outputs before which values that vary were compared."""

    def open(self) -> Player:
        """Return what runs the subject for its outputs."""
        if self._is_shown:
            return self._tapped[0]
        return self._cleanup.enter_context(self._harness.open(self._subject))

    def inspect(
        self, sample: Sample, outputs: Sequence[Feed], findings: Mapping[str, Finding]
    ) -> list[Step]:
        """Add what enters each decision to the findings, and count the choices that differ."""
        feeds = sample.steps()
        key = self._harness.original, self._harness.unrounds, sample
        free = self._harness.memory.recall(key, lambda: self._free.play(feeds))
        theirs = list(map(dict, outputs) if self._is_shown else self._tapped[0].play(feeds))
        if not self._is_paired:
            self._handed, self._is_paired = self._hand_over(free[0], theirs[0]), True
        for shown in theirs:
            shown |= {name: shown[name].transpose(order) for name, order in self.axes.items()}
        handed = free
        if self._handed is not None:
            with suppress(RunnerError):  # The result's operands do not even fit the source.
                handed = list(
                    self._handed.play(
                        feed | {name + _HANDED: value for name, value in step.items()}
                        for feed, step in zip(feeds, theirs, strict=True)
                    )
                )
        steps = list(map(Step, free, theirs, handed, strict=True))
        for step, given in zip(steps, outputs, strict=True):
            for decision in self._decisions.found:
                self._look_into(decision, step, given, sample, findings)
        return steps

    def excuse(self, name: str, got: Any, wanted: Any, step: Step, sample: Sample) -> list[Check]:
        """Return what has to hold for an output to be right although it is not the source's."""
        if (decision := self._shown.get(name)) is not None:
            if not (
                sample in self._harness.edges or np.array_equal(wanted, step.free[name])
            ):  # The import itself met a tie.
                self._count(decision, step.free, [wanted], None, sample, is_import=True)
            return []
        pairs = ((got, step.handed[name]), (step.free[name], wanted))
        activation = self._decisions.activations.get(name)
        if activation in self.paired and activation and activation.is_saturated(step.handed[name]):
            return [_absolute(*pair, self._harness.tolerance(name)) for pair in pairs]
        return [
            check for pair in pairs for check in output_checks(self._harness, sample, name, *pair)
        ]

    def ties(self) -> Iterator[tuple[Ties, Sample]]:
        """Yield each decision's count, with the last sample on which a choice differed."""
        return iter(self._ties.values())

    def _look_into(
        self,
        decision: Decision,
        step: Step,
        outputs: Feed,
        sample: Sample,
        findings: Mapping[str, Finding],
    ) -> None:
        names, moved = operand_names(decision) if decision.outputs else [], None
        is_edge = sample in self._harness.edges
        if decision in self.paired:
            moved = [step.result[name] for name in names]
            where = f" entering {decision.node.op_type} {decision.node.name!r}"
            for value, name in zip(decision.operands, names, strict=True):
                found = measure(step.result[name], step.handed[name])
                found = found if sample in self._harness.samples else found.plain()
                for output in decision.outputs & findings.keys():
                    checks = found.checks(findings[output].tolerance, where)
                    findings[output].add(
                        (c._replace(node=name_of(decision.node)) for c in checks), sample
                    )
                if constant_tensor(value) is None and np.isfinite(step.handed[name]).any():
                    self.informed |= decision.outputs
        # On a blank input everything is tied, and how many fall otherwise says nothing.
        if decision.kind is Kind.SATURATION or is_edge:
            return
        if decision.shown_by in outputs:
            self._count(decision, step.handed, [outputs[decision.shown_by]], moved, sample)
        elif moved is not None:
            theirs = _choices(decision, step.handed, _HANDED) or _choices(decision, step.handed)
            self._count(decision, step.handed, theirs, moved, sample)
        own = _choices(decision, step.handed)
        if (
            own
            and isinstance(own[0], np.ndarray)
            and own[0].size
            and (own[0] != own[0].flat[:1]).any()
        ):
            self.fired.add(decision)

    def _count(
        self,
        decision: Decision,
        run: Feed,
        theirs: Sequence[Any],
        moved: Sequence[Any] | None,
        sample: Sample,
        *,
        is_import: bool = False,
    ) -> None:
        tolerance = min(map(self._harness.tolerance, decision.outputs))
        ties, worst = self._ties.get((decision, is_import), (Ties(decision, tolerance), sample))
        before = ties.differing
        operands = [run[name] for name in operand_names(decision)]
        ties.add(operands, _choices(decision, run), theirs, moved)
        self._ties[decision, is_import] = ties, sample if ties.differing > before else worst

    @cached_property
    def _tapped(self) -> tuple[Player, dict[Decision, Pair]]:
        model = self._harness.copy_of(self._subject)
        pairs = pair_decisions(self._decisions, model)
        for pair in pairs.values():
            pair.expose_operands(model)
        return self._cleanup.enter_context(self._harness.open(self._subject, model)), pairs

    @cached_property
    def _free(self) -> Player:
        return self._open_source(())

    def _hand_over(self, free: Feed, result: Feed) -> Player | None:
        for decision, pair in self._tapped[1].items():
            names = [] if pair.is_certain else operand_names(decision)
            orders = {name: matching_axes(result[name], free[name]) for name in names}
            if None not in orders.values():
                self.paired.append(decision)
                self.axes |= {name: order for name, order in orders.items() if order}
        # Nothing follows a choice that is an output, so the source needs no second run for it.
        handed = [
            decision
            for decision in self.paired
            if decision.kind is not Kind.SATURATION and decision.outputs != {decision.shown_by}
        ]
        return self._open_source(handed) if handed else None

    def _open_source(self, handed: Sequence[Decision]) -> Player:
        source = self._harness.on_cpu(self._harness.original, "the source")
        model = self._harness.copy_of(source)
        for decision, pair in pair_decisions(self._decisions, model).items():
            pair.expose_operands(model)
            if decision.kind is Kind.SATURATION:
                continue
            own = pair.node
            if decision in handed:
                own = clone_node(pair.node, f"{pair.node.name} (own)")
                model.graph.insert_before(pair.node, own)
                pair.feed_operands(model, _HANDED)
                _expose_choices(model, decision, pair.node, _HANDED)
            _expose_choices(model, decision, own)
        return self._cleanup.enter_context(self._harness.open(source, model))


def _expose_choices(model: ir.Model, decision: Decision, node: ir.Node, suffix: str = "") -> None:
    for index in decision.choices:
        expose(model, node.outputs[index], f"{decision.node.name} (choice {index}){suffix}")


def _choices(decision: Decision, run: Feed, suffix: str = "") -> list[Any]:
    names = (f"{decision.node.name} (choice {index}){suffix}" for index in decision.choices)
    return [run[name] for name in names if name in run]


def _absolute(got: Any, wanted: Any, tolerance: float) -> Check:
    """Hold a saturated output to the span of its activation, which is about one."""
    gap = math.inf
    if np.shape(got) == np.shape(wanted):
        gap = float(np.max(np.abs(got.astype(np.float32) - wanted.astype(np.float32))))
    error = math.inf if math.isnan(gap) else min(gap, measure(got, wanted).error)
    return Check("absolute error", error, tolerance)
