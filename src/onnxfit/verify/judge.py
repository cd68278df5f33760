"""Whether a model gives the source's answers."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from onnxfit.errors import RunnerError
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Sample
from onnxfit.verify.compare import Check, Measure, close_call_error, is_float, worst_excess
from onnxfit.verify.coverage import is_informative
from onnxfit.verify.decisions.exercise import exercise
from onnxfit.verify.decisions.inspect import Inspector
from onnxfit.verify.findings import Finding, Verdict, as_judged, output_checks, output_measure
from onnxfit.verify.harness import Harness, Player, Subject
from onnxfit.verify.margin import strains, worst_strain
from onnxfit.verify.noise import RoundingNoise
from onnxfit.verify.reference import Expected
from onnxfit.verify.trace import errors_before_obstacles

_WATCHED = 0.5
"""Below this strain, a sample will hardly lack its margin in a wider model."""


class _Comparison(NamedTuple):
    """One output at one step, beside the nearest of the source's answers."""

    step: int
    name: str
    got: Any
    wanted: Any
    measure: Measure


def judge(harness: Harness, subject: Subject) -> Verdict:
    """Run a subject on every sample, and hold each output to its tolerance."""
    findings: dict[str, Finding] = {}
    return _judge(Verdict(harness, subject, findings), findings, None)


def judge_trial(earlier: Verdict, subject: Subject, unseen: Collection[Sample]) -> Verdict:
    """Judge a search's wider model where an earlier one was strained, the worst sample first.

    It only steers. It ends once it has plainly failed, and leaves out the ``unseen`` samples.
    """
    found = sorted(strains(earlier), key=lambda strain: -strain.amount)
    found = [each for each in found if each.amount > _WATCHED and each.sample not in unseen]
    samples = list(dict.fromkeys(strain.sample for strain in found))
    findings: dict[str, Finding] = {}
    verdict = Verdict(earlier.harness, subject, findings)

    def strain() -> float:
        for name in findings.keys() & earlier.findings.keys():
            findings[name].elements = earlier.findings[name].elements  # The margin is of them all.
        return worst_strain([verdict])

    def until_failed() -> Iterator[Sample]:
        for count, sample in enumerate(samples):
            if count.bit_count() == 1 and strain() > 1:  # Each look goes over all so far.
                return
            yield sample

    if any(each.check.is_pooled for each in found):
        every = earlier.harness.samples_for(subject)
        _judge(verdict, findings, [sample for sample in every if sample not in unseen])
    else:
        _judge(verdict, findings, until_failed())
    strain()
    return verdict


def _judge(
    verdict: Verdict, findings: dict[str, Finding], samples: Iterable[Sample] | None
) -> Verdict:
    harness, subject = verdict.harness, verdict.subject
    with ExitStack() as cleanup:
        inspector = Inspector(harness, subject, cleanup)
        runs = _direct(harness, subject, inspector.open(), samples, findings)
        for sample, outputs, compared in runs:
            direct = [output_checks(harness, sample, *each[1:]) for each in compared]
            doubts = [
                _is_in_doubt(harness, subject, *p) for p in zip(compared, direct, strict=True)
            ]
            steps = inspector.inspect(sample, outputs, findings) if any(doubts) else []
            for (step, name, got, wanted, _), checks, doubt in zip(
                compared, direct, doubts, strict=True
            ):
                if doubt and worst_excess(checks):
                    excuse = inspector.excuse(name, got, wanted, steps[step], sample)
                    checks = min(checks, excuse, key=worst_excess)
                findings[name].add(checks, sample)
                if doubt:
                    is_decided = name in harness.decisions.decided
                    judged_by = "selection" if is_decided else "activation"
                    findings[name].judged_by = f"what enters its {judged_by}"
    for ties, sample in inspector.ties():
        for finding in (findings[name] for name in ties.decision.outputs & findings.keys()):
            finding.add(ties.checks(), sample)
            finding.differing = max(finding.differing or 0.0, ties.differing)
    if subject.is_thorough and harness.idle:
        _look_past_obstacles(harness, subject, inspector, findings)
    return verdict


def judge_loosely(harness: Harness, subject: Subject, noise: RoundingNoise) -> Verdict:
    """Hold a quantised model's outputs to what rounding does to the source's own."""
    findings: dict[str, Finding] = {}
    with harness.open(subject) as player:
        for sample, _, compared in _direct(harness, subject, player, None, findings):
            for _, name, got, wanted, measured in compared:
                measured = as_judged(harness, sample, name, got, wanted, measured)
                findings[name].add([check := noise.check(name, got, wanted, measured)], sample)
                findings[name].tolerance = check.allowed
    return Verdict(harness, subject, findings, is_loose=True)


def _direct(
    harness: Harness,
    subject: Subject,
    player: Player,
    samples: Iterable[Sample] | None,
    findings: dict[str, Finding],
) -> Iterator[tuple[Sample, Sequence[Feed], list[_Comparison]]]:
    """Run the subject as it is, and note in the findings what a user would measure."""

    def play(sample: Sample) -> tuple[Expected, list[Feed]]:
        expected = harness.answers[sample]
        return expected, _play(player, harness, subject, sample) if any(expected.steps) else []

    samples = harness.samples_for(subject) if samples is None else samples
    for sample, (expected, outputs) in player.each(play, samples, is_device=subject.is_device):
        if not outputs:  # All lies behind an operator that does not run here.
            continue
        compared = []
        declared = {output.name for output in harness.baseline.graph.outputs}
        for step, given in enumerate(outputs):
            for name in (k for k in expected.steps[step] if k in given or k in declared):
                got, tolerance = given.get(name), harness.tolerance(name)
                rivals = [run[step][name] for run in (expected.steps, *expected.alternatives)]
                nearest = min(
                    (
                        _Comparison(step, name, got, r, output_measure(harness, name, got, r))
                        for r in rivals
                    ),
                    key=lambda each: (each.measure.excess(tolerance), each.measure.error),
                )
                moved = name not in harness.idle
                fresh = Finding(tolerance, moved=moved, is_compared=moved)
                finding = findings.setdefault(name, fresh)
                if sample not in harness.edges:
                    _note(harness, finding, sample, nearest)
                compared.append(nearest)
        yield sample, outputs, compared


def _note(harness: Harness, finding: Finding, sample: Sample, compared: _Comparison) -> None:
    _, name, got, wanted, measured = compared
    finding.measure = finding.measure.worst(measured)
    if not (isinstance(got, np.ndarray) and got.size and got.shape == np.shape(wanted)):
        return
    finding.elements += got.size
    if name == harness.logits:
        finding.next_token.add(got, wanted)
    activation = harness.decisions.activations.get(name)
    if activation and activation.node.op_type == "Softmax" and measured.error and is_float(got):
        worst = finding.on_a_close_call
        worst[sample] = max(worst.get(sample, 0.0), close_call_error(got, wanted))


def _play(player: Player, harness: Harness, subject: Subject, sample: Sample) -> list[Feed]:
    try:
        return list(player.play(sample.steps()))
    except RunnerError:
        if sample not in harness.edges or subject.transform or subject.is_device:
            raise
    # The source took this edge input with no optimisation, and fused kernels refuse some.
    with harness.open(harness.on_cpu(subject.model, "the result")) as plain:
        return list(plain.play(sample.steps()))


def _is_in_doubt(
    harness: Harness, subject: Subject, compared: _Comparison, checks: Sequence[Check]
) -> bool:
    """Say whether an output's own values leave the verdict open, one way or the other."""
    decisions, name = harness.decisions, compared.name
    activation, fails = decisions.activations.get(name), worst_excess(checks) > 1
    if activation is not None and activation.is_saturated(compared.wanted):
        return subject.is_thorough or bool(worst_excess(checks) > 0.1)
    if name not in decisions.decided:
        return subject.is_thorough and activation is not None and name in harness.idle
    return fails or (subject.is_thorough and (name in decisions.discrete or name in harness.idle))


def _look_past_obstacles(
    harness: Harness, subject: Subject, inspector: Inspector, findings: Mapping[str, Finding]
) -> None:
    """Compare what the idle outputs hide: all that follows a decision, or else what comes first."""
    sample, outputs = harness.samples[-1], inspector.informed & findings.keys() & {*harness.idle}
    idle = [d for d in inspector.paired if d.outputs & outputs and d not in inspector.fired]
    seen = {name: [harness.answers[sample].steps[0][name]] for name in outputs}
    for got, wanted in exercise(harness, subject, inspector, idle) if idle else ():
        for name in outputs:
            checks = output_checks(harness, sample, name, got.get(name), wanted[name])
            where = "with the decisions before it made to fire"
            findings[name].add((c._replace(name=f"{c.name}, {where},") for c in checks), sample)
            seen[name].append(wanted[name])
    for name, answers in seen.items():
        findings[name].is_compared, findings[name].moved = True, is_informative(answers)
    if stuck := [name for name, finding in findings.items() if not finding.moved]:
        for name, errors in errors_before_obstacles(harness, subject, stuck).items():
            finding = findings[name]
            finding.is_compared |= bool(errors)
            for value, error in errors.items():
                finding.add(
                    [Check(f"error of {value!r} before it", error, finding.tolerance)], sample
                )
