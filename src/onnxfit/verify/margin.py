"""How much of the tolerance the samples may use, since users' inputs differ from them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxfit.samples import Sample
from onnxfit.verify.compare import Check
from onnxfit.verify.findings import Verdict

_USUAL, _UNUSUAL = 0.5, 0.8
"""For the samples themselves, and for the edge inputs and held-out ones that test their margin."""
FEW_ELEMENTS = 64
_SCATTER, _EVEN = 3.0, 20


class Strain(NamedTuple):
    amount: float
    """A check as a multiple of its margin."""
    output: str
    sample: Sample
    check: Check


def strains(verdict: Verdict) -> Iterator[Strain]:
    for name, finding in verdict.findings.items():
        for sample, check in finding.by_sample.items():
            yield Strain(_strain(verdict, name, sample, check), name, sample, check)


def _strain(verdict: Verdict, name: str, sample: Sample, check: Check) -> float:
    harness, finding = verdict.harness, verdict.findings[name]
    if verdict.is_loose or sample in harness.edges:
        return check.excess / (1.0 if verdict.is_loose else _UNUSUAL)
    # A Softmax's error always lies in its close calls, and what those would show is measured.
    places = math.inf if finding.on_a_close_call else check.places
    scatter = 0 if check.node or name in harness.state else _scatter(finding.elements, places)
    close_call = finding.on_a_close_call.get(sample, 0.0) / finding.tolerance / _USUAL
    if sample in harness.held_out:
        return max(check.excess / max(_UNUSUAL / (1 + scatter), _USUAL), close_call)
    return max(check.excess * (1 + scatter) / _USUAL, close_call)


def worst_strain(verdicts: Iterable[Verdict]) -> float:
    return max((each.amount for verdict in verdicts for each in strains(verdict)), default=0.0)


def _scatter(elements: int, places: float) -> float:
    """Return how much too small an error may be, when it was measured on few numbers.

    An error that lies in a few places of a large output, as in one syllable of speech, is such too.
    """
    return max(_SCATTER / math.sqrt(max(elements, 1)), min(_EVEN / places - 1, 1.0))
