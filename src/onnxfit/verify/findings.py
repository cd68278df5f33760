"""What a comparison with the source finds, output by output."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxfit.samples import Sample
from onnxfit.verify.compare import Check, Measure, changed_ids, measure
from onnxfit.verify.harness import Harness, Subject
from onnxfit.verify.next_token import NextToken

_LONE, _BLANK = 2, 1e-3


@dataclass
class Finding:
    """How one output did, at its worst."""

    tolerance: float
    measure: Measure = field(default_factory=Measure)
    """What a user would measure with both files."""
    by_sample: dict[Sample, Check] = field(default_factory=dict)
    """The check that came nearest to failing, or failed by most."""
    elements: int = 0
    """How many were compared, edge inputs aside."""
    judged_by: str = "its values"
    differing: float | None = None
    """The largest share of choices that differ at a decision before the output."""
    moved: bool = True
    """Whether it was compared on answers that vary, without which a match proves nothing."""
    is_compared: bool = True
    """Whether it was, or at least the values before whatever holds it still."""
    on_a_close_call: dict[Sample, float] = field(default_factory=dict)
    """Of a Softmax's output, the error that it would have if two classes were nearly tied."""
    next_token: NextToken = field(default_factory=NextToken)
    """Of a decoder's logits."""

    @property
    def worst_sample(self) -> Sample | None:
        return max(self.by_sample, key=lambda sample: self.by_sample[sample].excess, default=None)

    @property
    def check(self) -> Check | None:
        return max(self.by_sample.values(), key=lambda check: check.excess, default=None)

    @property
    def excess(self) -> float:
        return self.check.excess if self.check else 0.0

    def add(self, checks: Iterable[Check], sample: Sample) -> None:
        for check in checks:
            if sample not in self.by_sample or check.excess > self.by_sample[sample].excess:
                self.by_sample[sample] = check


@dataclass(frozen=True)
class Verdict:
    """The findings for one way of running a model."""

    harness: Harness
    subject: Subject
    findings: Mapping[str, Finding]
    is_loose: bool = False
    """Whether it allows for the source's own rounding, so that passing leaves no margin to keep."""

    @property
    def excess(self) -> float:
        """The worst check, as a multiple of what it allows."""
        excess = max((finding.excess for finding in self.findings.values()), default=0.0)
        return 0.0 if self.is_loose and excess <= 1 else excess

    @property
    def worst(self) -> tuple[str, Finding]:
        return max(self.findings.items(), key=lambda item: item[1].excess)

    @property
    def worst_sample(self) -> Sample:
        return self.worst[1].worst_sample or self.harness.samples[0]


def output_measure(harness: Harness, name: str, got: Any, wanted: Any) -> Measure:
    """Quantised integers are compared as the numbers that they stand for."""
    if name in harness.zero_points and isinstance(got, np.ndarray):
        zero = np.float32(harness.zero_points[name])
        got, wanted = (each.astype(np.float32) - zero for each in (got, wanted))
    return measure(got, wanted)


def output_checks(
    harness: Harness,
    sample: Sample,
    name: str,
    got: Any,
    wanted: Any,
    measured: Measure | None = None,
) -> list[Check]:
    measured = as_judged(harness, sample, name, got, wanted, measured)
    ids = [changed_ids(got, wanted)] if name in harness.decisions.ids else []
    return [*measured.checks(harness.tolerance(name)), *ids]


def as_judged(
    harness: Harness, sample: Sample, name: str, got: Any, wanted: Any, measured: Measure | None
) -> Measure:
    """On an input that we made, an output may be all but zero, and then show any relative error.

    A lone number is so by chance, and any output may be on a blank input.
    """
    measured = measured or output_measure(harness, name, got, wanted)
    measured = measured if sample in harness.samples else measured.plain()
    is_tensor = isinstance(wanted, np.ndarray) and np.shape(got) == wanted.shape
    if not (sample.generated and is_tensor and measured.error > 0):
        return measured
    share = 1.0 if wanted.size <= _LONE else _BLANK if sample in harness.edges else 0.0
    if not share or name not in harness.usual_sizes or not np.isfinite(wanted).all():
        return measured
    floor = share * harness.usual_sizes[name] * math.sqrt(wanted.size)
    distance = float(np.linalg.norm(got.astype(float) - wanted))
    return (
        replace(measured, error=distance / floor) if distance < measured.error * floor else measured
    )
