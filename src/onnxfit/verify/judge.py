"""Whether a model gives the source's answers."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.edit import remove_unused, replace_value
from onnxfit.graph.floats import FLOATS, tensor_type
from onnxfit.graph.names import name_of
from onnxfit.verify.bench import Bench, Subject
from onnxfit.verify.compare import UNRELATED, Measure, is_float, measure, unmatched_rows
from onnxfit.verify.reference import Expected
from onnxfit.verify.samples import Sample
from onnxfit.verify.stand_ins import expose
from onnxfit.verify.witnesses import Witnesses, choices, find_witnesses

_TIED_ROWS, _TIED_ELEMENTS = 0.1, 0.01
"""The share of a selection that near ties may change, where what enters it cannot be compared."""


@dataclass
class Finding:
    """How one output did, at its worst."""

    tolerance: float
    measure: Measure = field(default_factory=Measure)
    judged_by: str = "its values"
    worst_sample: Sample | None = None
    moved: bool = False
    """Whether the source's answers differed at all, without which a match proves little."""

    @property
    def excess(self) -> float:
        return self.measure.excess(self.tolerance)

    def add(self, result: Measure, sample: Sample) -> None:
        if self.worst_sample is None or result.excess(self.tolerance) > self.excess:
            self.worst_sample = sample
        self.measure = self.measure.worst(result)


@dataclass(frozen=True)
class Verdict:
    """The findings for one way of running a model."""

    subject: Subject
    findings: Mapping[str, Finding]

    @property
    def excess(self) -> float:
        """The worst error, as a multiple of its tolerance."""
        return max((finding.excess for finding in self.findings.values()), default=0.0)

    @property
    def worst(self) -> tuple[str, Finding]:
        return max(self.findings.items(), key=lambda item: item[1].excess)


def judge(bench: Bench, subject: Subject, *, rounds: bool) -> Verdict:
    """Run a subject on every sample. ``rounds`` says that it computes in 16 bits somewhere."""
    witnesses, selections = find_witnesses(bench.baseline.graph)
    findings, saturated, tied = _compare_outputs(bench, subject, witnesses)
    chosen = {
        name
        for name, finding in findings.items()
        if name in witnesses
        and witnesses[name].behind_selection
        and (finding.excess > 1 or witnesses[name].behind_ranking or finding.measure.exact)
    }
    activations = {name: node for name in saturated if (node := witnesses[name].activation)}
    present = {node.name for node in subject.model.graph}
    activations = {name: node for name, node in activations.items() if node.name in present}
    pinned = selections if chosen and all(node.name in present for node in selections) else []
    second: Mapping[str, Finding] = {}
    if rounds and (pinned or activations):
        second = _compare_witnesses(bench, subject, findings, pinned, activations, chosen)
    for name, finding in second.items():
        if finding.excess >= findings[name].excess or name in chosen:
            findings[name] = finding
        findings[name].moved |= finding.moved
    for name in chosen - second.keys():
        if findings[name].excess > 1 and tied[name].excess <= 1:
            findings[name] = tied[name]
    return Verdict(subject, findings)


def _compare_outputs(
    bench: Bench, subject: Subject, witnesses: Mapping[str, Witnesses]
) -> tuple[dict[str, Finding], list[str], dict[str, Finding]]:
    """Return the plain findings, the saturated outputs, and findings that allow for near ties."""
    findings: dict[str, Finding] = {}
    tied: dict[str, Finding] = {}
    saturated: dict[str, None] = {}
    movement = _Movement()
    with bench.open(subject) as player:
        for sample in bench.samples:
            expected = bench.answers[sample]
            if not any(expected.steps):
                continue  # Everything lies behind an operator that does not run here.
            for step, outputs in enumerate(player.play(sample.steps())):
                for name, wanted in expected.steps[step].items():
                    if name not in outputs and name not in witnesses:
                        continue
                    finding = findings.setdefault(name, Finding(0.0))
                    finding.tolerance = max(finding.tolerance, _tolerance(bench, name, expected))
                    finding.moved |= movement.moved(name, wanted) or expected.proven
                    rivals = [wanted, *(other[step][name] for other in expected.alternatives)]
                    got, behind = outputs.get(name), witnesses.get(name)
                    results = [_measure(bench, name, got, each, expected) for each in rivals]
                    result = min(results, key=lambda each: each.excess(finding.tolerance))
                    if behind and name not in bench.zero_points and behind.is_saturated(wanted):
                        saturated[name] = None
                        result = _absolute(got, wanted, result)
                    finding.add(result, sample)
                    if behind and behind.behind_selection:
                        loose = tied.setdefault(name, Finding(0.0, judged_by="its rows, as a set"))
                        loose.tolerance, loose.moved = finding.tolerance, finding.moved
                        if result.excess(finding.tolerance) > 1:
                            result = _allowing_ties(got, rivals, behind, finding.tolerance)
                        loose.add(Measure(result.error), sample)
    return findings, list(saturated), tied


def _tolerance(bench: Bench, name: str, expected: Expected) -> float:
    usual = max(bench.default_tolerance, expected.tolerance.get(name, 0.0))
    return bench.tolerances.get(name, usual)


def _measure(bench: Bench, name: str, got: Any, wanted: Any, expected: Expected) -> Measure:
    if name in bench.zero_points and got is not None:
        got, wanted = (each.astype(np.float32) - bench.zero_points[name] for each in (got, wanted))
    result = measure(got, wanted)
    if name in bench.zero_points or name in expected.tolerance:
        # Quantisation noise is as large in a quiet channel as in a loud one.
        return Measure(result.error, top1=result.top1, exact=result.exact)
    return result


def _absolute(got: Any, wanted: Any, relative: Measure) -> Measure:
    """Hold a saturated output to the span of its activation, which is about one."""
    if got is None or np.shape(got) != wanted.shape:
        return UNRELATED
    gap = float(np.max(np.abs(got.astype(np.float32) - wanted.astype(np.float32))))
    return UNRELATED if math.isnan(gap) else Measure(min(gap, relative.error), top1=relative.top1)


def _allowing_ties(got: Any, rivals: Sequence[Any], behind: Witnesses, tolerance: float) -> Measure:
    """Measure so that the tolerance is reached when the share allowed for ties differs."""
    if not isinstance(got, np.ndarray):
        return UNRELATED
    if behind.behind_ranking:
        share = min(unmatched_rows(got, wanted, tolerance) for wanted in rivals)
        return Measure(share * tolerance / max(_TIED_ROWS, tolerance))
    shares = [
        np.mean(~np.isclose(got, wanted, tolerance, 0) if is_float(wanted) else got != wanted)
        for wanted in rivals
        if wanted.shape == got.shape
    ]
    return Measure(
        float(min(shares, default=math.inf)) * tolerance / max(_TIED_ELEMENTS, tolerance)
    )


def _compare_witnesses(
    bench: Bench,
    subject: Subject,
    direct: Mapping[str, Finding],
    selections: Sequence[ir.Node],
    activations: Mapping[str, ir.Node],
    chosen: Iterable[str],
) -> dict[str, Finding]:
    """Compare with the float32 model what enters each selection and saturated activation.

    The subject is handed that model's choices, so that all after them is compared as well.
    """
    watched = [*selections, *activations.values()]
    leader_subject = bench.on_cpu(bench.baseline)
    leader, follower = bench.copy_of(leader_subject), bench.copy_of(subject)
    entering = _expose_inputs(leader, watched)
    _expose_inputs(follower, watched)
    picks = _hand_over_choices(leader, follower, selections)
    to_selections = [port for node in selections for port in entering.get(name_of(node), [])]
    ports = {name: [name, *to_selections] for name in chosen if picks}
    for name, node in activations.items():
        ports.setdefault(name, []).extend(entering.get(name_of(node), []))
    findings = {
        name: Finding(
            direct[name].tolerance,
            judged_by="what enters its " + ("activation" if name in activations else "selection"),
            moved=direct[name].moved,
        )
        for name in ports
    }
    witnesses, movement = find_witnesses(bench.baseline.graph)[0], _Movement()
    with bench.open(leader_subject, leader) as first, bench.open(subject, follower) as second:
        for sample in bench.samples:
            steps, expected = sample.steps(), bench.answers[sample]
            led = list(first.play(steps))
            feeds = [
                step | {k: lead[k] for k in picks} for step, lead in zip(steps, led, strict=True)
            ]
            for step, outputs in enumerate(second.play(feeds)):
                for name, finding in findings.items():
                    for port in filter(outputs.__contains__, ports[name]):
                        result = measure(outputs[port], led[step][port])
                        finding.add(Measure(result.error) if port == name else result, sample)
                        finding.moved |= movement.moved(port, led[step][port])
                    if name in ports[name]:  # The float32 model itself has to match the source.
                        ours, wanted = led[step][name], expected.steps[step][name]
                        if (
                            _measure(bench, name, ours, wanted, expected).excess(finding.tolerance)
                            > 1
                        ):
                            finding.add(
                                _allowing_ties(ours, [wanted], witnesses[name], finding.tolerance),
                                sample,
                            )
    return findings


def _expose_inputs(model: ir.Model, nodes: Sequence[ir.Node]) -> dict[str, list[str]]:
    own = {node.name: node for node in model.graph}
    ports: dict[str, list[str]] = {}
    for node in nodes:
        if node.name in own and name_of(node) not in ports:
            ports[name_of(node)] = [
                name_of(expose(model, mine, f"{node.name} (witness {index})"))
                for index, (value, mine) in enumerate(
                    zip(node.inputs, own[node.name].inputs, strict=False)
                )
                if value and mine and value.producer() and tensor_type(value) in FLOATS
            ]
    return ports


def _hand_over_choices(
    leader: ir.Model, follower: ir.Model, selections: Sequence[ir.Node]
) -> list[str]:
    """Make each choice an output of one model, and an input of the other."""
    leading, following = ({node.name: node for node in m.graph} for m in (leader, follower))
    picks = []
    for name in (node.name for node in selections if node.name in leading):
        for index in choices(leading[name]):
            picks.append(port := f"{name} (choice {index})")
            expose(leader, leading[name].outputs[index], port)
            own = following[name].outputs[index]
            follower.graph.inputs.append(given := ir.Value(name=port, type=own.type))
            replace_value(follower, own, given)
    remove_unused(follower)
    return picks


class _Movement:
    """Tells whether a value has shown more than one answer."""

    def __init__(self) -> None:
        self._first: dict[str, bytes] = {}

    def moved(self, name: str, value: Any) -> bool:
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return True
        # A few thousand elements spread over the tensor tell as much as all of them.
        spread = np.ravel(value)[:: value.size // 4099 | 1]
        digest = hashlib.blake2b(spread.tobytes()).digest()
        return self._first.setdefault(name, digest) != digest
