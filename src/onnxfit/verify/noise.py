"""What a quantised source's own rounding does to its outputs.

A network amplifies one step of rounding until two right runtimes are far apart. So the file itself
can be held only as near as the source stays when it rounds on other grids, twice as coarse. The
tight check is of the same two models with that rounding taken out.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxfit.graph.clone import clone
from onnxfit.samples import Sample
from onnxfit.verify.compare import Check, Measure, is_float
from onnxfit.verify.coverage import idle_outputs
from onnxfit.verify.decisions.ties import MOST_DIFFERING
from onnxfit.verify.findings import output_measure
from onnxfit.verify.harness import Harness, Player
from onnxfit.verify.reference import Expected
from onnxfit.verify.unround import GRID, unround

_GRIDS = np.linspace(0.55, 0.45, 16, dtype=np.float32)
"""Points of a grid for each of the source's steps."""


def without_rounding(harness: Harness) -> Harness:
    """Return a harness in which the source's import, unrounded, gives the answers."""
    tight = replace(harness, answers=harness.answers.blank(), unrounds=True)
    answer_unrounded(tight, tight.all_samples)
    return replace(tight, idle=idle_outputs(tight))


def answer_unrounded(tight: Harness, samples: Sequence[Sample]) -> None:
    with tight.open(tight.on_cpu(tight.original, "the source")) as player:
        for sample in samples:
            tight.answers[sample] = Expected(list(player.play(sample.steps())))


class RoundingNoise:
    """The largest distance over a fixed list of trials. It makes only as many as it needs."""

    def __init__(self, harness: Harness, tight: Harness, cleanup: ExitStack) -> None:
        self._harness, self._tight, self._cleanup = harness, tight, cleanup
        self._distances: dict[str, float] = {}
        self._trials = 0
        self.is_patient = True
        """Cleared once a model has failed the tight check, which no more trials could fix."""

    def check(self, name: str, got: Any, wanted: Any, measured: Measure) -> Check:
        harness = self._harness
        least, error = harness.tolerance(name), measured.error
        if measured.exact:
            least = max(least, MOST_DIFFERING, 1 / max(np.size(wanted), 1))
        title = "share of elements that differ" if measured.exact else "error"
        if name in harness.tolerances or (_has_nan(got) and not _has_nan(wanted)):
            return Check(title, error, harness.tolerance(name))
        if name in harness.zero_points and _is_within_a_step(got, wanted):
            return Check(title, error, max(error, least))  # The output's own last rounding.
        most = max(len(_GRIDS), len(harness.all_samples)) if self.is_patient else 1
        while error > least + self._distances.get(name, 0.0) and self._trials < most:
            self._try_another_grid()
        return Check(title, error, least + self._distances.get(name, 0.0))

    def _try_another_grid(self) -> None:
        samples = self._harness.all_samples
        sample, grid = samples[self._trials % len(samples)], _GRIDS[self._trials % len(_GRIDS)]
        self._trials += 1
        runs = self._coarse.play(step | {GRID: np.array(grid)} for step in sample.steps())
        for got, wanted in zip(runs, self._tight.answers[sample].steps, strict=True):
            for name in wanted:
                distance = output_measure(self._harness, name, got[name], wanted[name]).error
                if math.isfinite(distance) or np.shape(got[name]) != np.shape(wanted[name]):
                    self._distances[name] = max(self._distances.get(name, 0.0), distance)

    @cached_property
    def _coarse(self) -> Player:
        harness = self._harness
        unround(model := clone(harness.original), keep=harness.state, regrid=True)
        return self._cleanup.enter_context(harness.open(harness.on_cpu(model, "the source")))


def _is_within_a_step(got: Any, wanted: Any) -> bool:
    if not isinstance(got, np.ndarray) or is_float(got) or got.shape != np.shape(wanted):
        return False
    return bool(np.all(np.abs(got.astype(np.int64) - wanted) <= 1))


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value) and not np.isfinite(value).all()
