"""What results are held to. All of it comes from the source, before any result exists."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxfit.errors import RunnerError
from onnxfit.graph.clone import clone
from onnxfit.samples import Reserves, Sample
from onnxfit.verify.compare import is_float
from onnxfit.verify.coverage import borrow_answers, idle_outputs
from onnxfit.verify.harness import Harness, Player
from onnxfit.verify.margin import FEW_ELEMENTS
from onnxfit.verify.noise import RoundingNoise, answer_unrounded, without_rounding
from onnxfit.verify.reference import TOLERANCES
from onnxfit.verify.unround import Rounding, may_round, unround

_HELD_OUT, _FOR_FEW_ELEMENTS = 1, 4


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
    reserves: Reserves | None = None
    is_import: bool = False

    def with_held_out(self) -> Standard:
        """Return this with further samples, to judge a search's result by."""
        if self.reserves is None or self.harness.held_out:
            return self
        more = _completed(self.harness, self.reserves.variants(_HELD_OUT), self.is_import)
        if self.noise is not None:
            answer_unrounded(self.tight, more)
        harness, tight = (replace(each, held_out=more) for each in (self.harness, self.tight))
        return replace(self, harness=harness, tight=tight)


def set_standard(
    harness: Harness, reserves: Reserves, cleanup: ExitStack, *, is_import: bool
) -> Standard:
    """Complete a harness. Further samples are drawn while some output has proved nothing."""
    _completed(harness, harness.samples, is_import)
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
    narrows = harness.default_tolerance > TOLERANCES["float32"]
    edges = reserves.edges(partial(_is_finite, harness), narrows=narrows)
    if is_import and edges:
        with harness.open(harness.on_cpu(harness.original)) as player:
            edges = [edge for edge in edges if _is_taken(player, edge)]
    few = reserves.variants(_FOR_FEW_ELEMENTS) if narrows and _has_few_elements(harness) else []
    harness = replace(
        harness,
        edges=_completed(harness, edges, is_import),
        held_out=_completed(harness, few, is_import),
    )
    if not rounding.is_present:
        return Standard(harness, harness, None, borrowed, unproven, reserves, is_import)
    harness = replace(harness, zero_points={**rounding.zero_points, **harness.zero_points})
    tight = without_rounding(harness)
    noise = RoundingNoise(harness, tight, cleanup)
    return Standard(harness, tight, noise, borrowed, unproven, reserves, is_import)


def _completed(harness: Harness, samples: Sequence[Sample], is_import: bool) -> Sequence[Sample]:
    for sample in samples if is_import else ():
        borrow_answers(harness, sample)
    return samples


def _is_finite(harness: Harness, sample: Sample) -> bool:
    outputs = harness.answers[sample].steps[0].values()
    return all(np.isfinite(a).all() for a in outputs if isinstance(a, np.ndarray) and is_float(a))


def _is_taken(player: Player, sample: Sample) -> bool:
    """The source's own runtime may take what ONNX Runtime's kernels do not."""
    try:
        return bool(list(player.play(sample.steps())))
    except RunnerError:
        return False


def _has_few_elements(harness: Harness) -> bool:
    counts = Counter[str]()
    for sample in harness.samples[:FEW_ELEMENTS]:
        for step in harness.answers[sample].steps:
            counts.update(
                {k: v.size for k, v in step.items() if isinstance(v, np.ndarray) and is_float(v)}
            )
        if min(counts.values(), default=FEW_ELEMENTS) >= FEW_ELEMENTS:
            return False
    return True


def _fill_gaps(
    harness: Harness, gaps: set[str], reserves: Iterable[Sequence[Sample]], is_import: bool
) -> tuple[Harness, set[str]]:
    for more in reserves if gaps else ():
        wider = replace(harness, samples=[*harness.samples, *_completed(harness, more, is_import)])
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
