"""What results are held to. All of it comes from the source, before any result exists."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from onnxfit.graph.clone import clone
from onnxfit.samples import Reserves, Sample
from onnxfit.verify.coverage import borrow_answers, idle_outputs
from onnxfit.verify.harness import Harness
from onnxfit.verify.noise import RoundingNoise, without_rounding
from onnxfit.verify.unround import Rounding, may_round, unround


@dataclass(frozen=True)
class Standard:
    harness: Harness
    """With the source's own answers."""
    tight: Harness
    """The same, or for a quantised source the one without its rounding."""
    noise: RoundingNoise | None = None
    borrowed: Sequence[str] = ()
    """The outputs for which only the import ever had an answer."""
    unproven: Collection[str] = ()
    """The outputs for which nothing ties the import to the source."""


def set_standard(
    harness: Harness, reserves: Reserves, cleanup: ExitStack, *, is_import: bool
) -> Standard:
    """Complete a harness. Further samples are drawn while some output has proved nothing."""
    for sample in harness.samples if is_import else ():
        borrow_answers(harness, sample)
    harness, gaps = _fill_gaps(harness, _gaps(harness), reserves.likely(), is_import)
    rounding = Rounding()
    if may_round(harness.original):
        rounding = unround(clone(harness.original), keep=harness.state)
    is_proven = not is_import
    if is_import and (gaps or rounding.is_present or _saturates(harness)):
        is_proven = any(map(harness.answers.check_layers, harness.samples))
    # Samples unlike any real input would mislead the plan, so they come only as a last resort.
    if gaps and not (is_proven and (rounding.is_present or gaps <= _in_reach(harness))):
        harness, gaps = _fill_gaps(harness, gaps, reserves.wild(), is_import)
    borrowed, unproven = _borrowed(harness), () if is_proven else gaps
    harness = replace(harness, idle=gaps - set(borrowed))
    if not rounding.is_present:
        return Standard(harness, harness, None, borrowed, unproven)
    harness = replace(harness, zero_points={**rounding.zero_points, **harness.zero_points})
    tight = without_rounding(harness)
    return Standard(harness, tight, RoundingNoise(harness, tight, cleanup), borrowed, unproven)


def _fill_gaps(
    harness: Harness, gaps: set[str], reserves: Iterable[Sequence[Sample]], is_import: bool
) -> tuple[Harness, set[str]]:
    for more in reserves if gaps else ():
        for sample in more if is_import else ():
            borrow_answers(harness, sample)
        wider = replace(harness, samples=[*harness.samples, *more])
        if (left := _gaps(wider)) < gaps:
            harness, gaps = wider, left
        if not gaps:
            break
    return harness, gaps


def _gaps(harness: Harness) -> set[str]:
    return idle_outputs(harness) | set(_borrowed(harness))


def _in_reach(harness: Harness) -> set[str]:
    """Return the outputs that can be compared on values that move, with no further sample."""
    return {*harness.decisions.decided, *harness.decisions.activations, *_borrowed(harness)}


def _borrowed(harness: Harness) -> list[str]:
    first, *others = (harness.answers.borrowed(sample) for sample in harness.samples)
    return [name for name in first if all(name in each for each in others)]


def _saturates(harness: Harness) -> bool:
    activations = harness.decisions.activations
    outputs = harness.answers[harness.samples[0]].steps[0] if activations else {}
    return any(each.is_saturated(outputs.get(name)) for name, each in activations.items())
