"""What a comparison with the source finds, output by output."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfit.verify.bench import Bench, Subject
from onnxfit.verify.compare import UNRELATED, Measure, is_float, measure, unmatched_rows
from onnxfit.verify.reference import Expected
from onnxfit.verify.samples import Sample
from onnxfit.verify.witnesses import Witnesses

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

    @property
    def worst_sample(self) -> Sample:
        sample = self.worst[1].worst_sample
        assert sample is not None
        return sample


def against_source(bench: Bench, name: str, got: Any, wanted: Any, expected: Expected) -> Measure:
    if name in bench.zero_points and got is not None:
        got, wanted = (each.astype(np.float32) - bench.zero_points[name] for each in (got, wanted))
    result = measure(got, wanted)
    if name in bench.zero_points or name in expected.tolerance:
        # Quantisation noise is as large in a quiet channel as in a loud one.
        return Measure(result.error, top1=result.top1, exact=result.exact)
    return result


def allowing_ties(got: Any, rivals: Sequence[Any], behind: Witnesses, tolerance: float) -> Measure:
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
    share = float(min(shares, default=math.inf))
    return Measure(share * tolerance / max(_TIED_ELEMENTS, tolerance))


class Movement:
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
