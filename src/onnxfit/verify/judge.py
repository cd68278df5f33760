"""Whether a model gives the source's answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.runtimes.session import Feed
from onnxfit.verify.bench import Bench, Subject
from onnxfit.verify.compare import UNRELATED, Measure
from onnxfit.verify.findings import Finding, Movement, Verdict, against_source, allowing_ties
from onnxfit.verify.reference import Expected
from onnxfit.verify.samples import Sample
from onnxfit.verify.second_opinion import second_opinion
from onnxfit.verify.witnesses import Witnesses, find_witnesses


def judge(bench: Bench, subject: Subject, *, rounds: bool) -> Verdict:
    """Run a subject on every sample. ``rounds`` says that it computes in 16 bits somewhere."""
    witnesses, selections = find_witnesses(bench.baseline.graph)
    tally = _Tally(bench, witnesses)
    with bench.open(subject) as player:
        for sample in bench.samples:
            expected = bench.answers[sample]
            if any(expected.steps):  # Otherwise all lies behind an operator that does not run here.
                for step, outputs in enumerate(player.play(sample.steps())):
                    tally.add(sample, expected, step, outputs)
    findings, present = tally.findings, {node.name for node in subject.model.graph}
    selected = {name: witnesses[name] for name in tally.tied if tally.needs_witnesses(name)}
    activations = {name: node for name, node in tally.saturated.items() if node.name in present}
    pinned = selections if selected and all(node.name in present for node in selections) else []
    second: Mapping[str, Finding] = {}
    if rounds and (pinned or activations):
        second = second_opinion(bench, subject, findings, pinned, selected, activations)
    for name, finding in second.items():
        if finding.excess >= findings[name].excess or (pinned and name in selected):
            findings[name] = finding
        findings[name].moved |= finding.moved
    for name in selected:
        if not (pinned and name in second) and findings[name].excess > 1 >= tally.tied[name].excess:
            findings[name] = tally.tied[name]
    return Verdict(subject, findings)


class _Tally:
    """The outputs themselves, against the source's."""

    def __init__(self, bench: Bench, witnesses: Mapping[str, Witnesses]) -> None:
        self._bench, self._witnesses, self._movement = bench, witnesses, Movement()
        self.findings: dict[str, Finding] = {}
        self.tied: dict[str, Finding] = {}
        """For outputs behind a selection, findings that allow for near ties."""
        self.saturated: dict[str, ir.Node] = {}
        """For outputs that were saturated, their last activation."""

    def add(self, sample: Sample, expected: Expected, step: int, outputs: Feed) -> None:
        for name, wanted in expected.steps[step].items():
            if name in outputs or name in self._witnesses:
                rivals = [wanted, *(other[step][name] for other in expected.alternatives)]
                self._add_output(name, outputs.get(name), rivals, sample, expected)

    def needs_witnesses(self, name: str) -> bool:
        """A threshold deep in a model is no matter as long as the floats after it match."""
        finding = self.findings[name]
        return finding.excess > 1 or finding.measure.exact or self._witnesses[name].behind_ranking

    def _add_output(
        self, name: str, got: Any, rivals: Sequence[Any], sample: Sample, expected: Expected
    ) -> None:
        bench, wanted, behind = self._bench, rivals[0], self._witnesses.get(name)
        finding = self.findings.setdefault(name, Finding(bench.default_tolerance))
        usual = max(finding.tolerance, expected.tolerance.get(name, 0.0))
        finding.tolerance = tolerance = bench.tolerances.get(name, usual)
        finding.moved |= self._movement.moved(name, wanted) or expected.proven
        results = [against_source(bench, name, got, rival, expected) for rival in rivals]
        result = min(results, key=lambda each: each.excess(tolerance))
        is_float_output = name not in bench.zero_points
        if behind and behind.activation and is_float_output and behind.is_saturated(wanted):
            self.saturated[name] = behind.activation
            result = _absolute(got, wanted, result)
        finding.add(result, sample)
        if behind and behind.behind_selection:
            loose = self.tied.setdefault(name, Finding(tolerance, judged_by="its rows, as a set"))
            loose.tolerance, loose.moved = tolerance, finding.moved
            if result.excess(tolerance) > 1:
                result = allowing_ties(got, rivals, behind, tolerance)
            loose.add(Measure(result.error), sample)


def _absolute(got: Any, wanted: Any, relative: Measure) -> Measure:
    """Hold a saturated output to the span of its activation, which is about one."""
    if got is None or np.shape(got) != wanted.shape:
        return UNRELATED
    gap = float(np.max(np.abs(got.astype(np.float32) - wanted.astype(np.float32))))
    return UNRELATED if math.isnan(gap) else Measure(min(gap, relative.error), top1=relative.top1)
