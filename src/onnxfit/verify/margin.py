"""How much of the tolerance the samples may use, since users' inputs differ from them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxfit.samples import Sample
from onnxfit.verify.compare import Check
from onnxfit.verify.findings import Verdict

_USUAL, _UNUSUAL = 0.5, 0.8
"""For the samples themselves, and for the edge inputs and held-out ones that test their margin."""
FEW_ELEMENTS = 64
_SCATTER = 3.0
"""An error that was measured on n elements may be this over the root of n too small."""


class Strain(NamedTuple):
    amount: float
    """A check as a multiple of its margin."""
    output: str
    sample: Sample
    check: Check


def strains(verdict: Verdict) -> Iterator[Strain]:
    for name, finding in verdict.findings.items():
        for sample, check in finding.by_sample.items():
            margin = 1.0 if verdict.is_loose else _UNUSUAL
            if not verdict.is_loose and sample not in verdict.harness.edges:
                scatter = 0 if check.node else _SCATTER / math.sqrt(max(finding.elements, 1))
                margin = (_UNUSUAL if sample in verdict.harness.held_out else _USUAL) / (
                    1 + scatter
                )
            yield Strain(check.excess / margin, name, sample, check)


def worst_strain(verdicts: Iterable[Verdict]) -> float:
    return max((each.amount for verdict in verdicts for each in strains(verdict)), default=0.0)
