"""Widening what costs the most error for the least gain, until a plan has its margin."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxfit.errors import LimitError, RunnerError, UnsupportedError
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.names import name_of
from onnxfit.precision.aim import AIM, BROKEN, share_to_keep
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.plan import Plan, Planner
from onnxfit.precision.ranking import Ranking
from onnxfit.precision.sensitivity.backward import Seed
from onnxfit.precision.sensitivity.blame import WORK_BUDGET, Blame, Item, blame_roundings
from onnxfit.samples import Sample
from onnxfit.samples.edges import some_rows
from onnxfit.verify.findings import Verdict
from onnxfit.verify.margin import Strain, strains, worst_strain

_log = logging.getLogger(__name__)

_MOST_RUNS = 8
_WORTH_A_RUN = 0.02
"""Of the MACs or the bytes, the least that a further trial has to be able to win back."""
_WORTHWHILE_SHARE, _THIN_MARGIN = 0.25, 0.85
"""A margin is not worth the last of the gain: at this share, this much of the tolerance will do."""


@dataclass(frozen=True)
class _Trial:
    widened: frozenset[Item]
    plan: Plan
    verdicts: Sequence[Verdict]

    @property
    def strain(self) -> float:
        return worst_strain(self.verdicts)

    @property
    def excess(self) -> float:
        return max(verdict.excess for verdict in self.verdicts)


def _try(
    widened: frozenset[Item], plan: Plan, evaluate: Callable[[Plan], Sequence[Verdict]]
) -> _Trial:
    trial, share = _Trial(widened, plan, evaluate(plan)), plan.narrow_share or 0
    _log.info("search: %.0f%% of MACs, %.2g of the margin", 100 * share, trial.strain)
    return trial


class Search:
    """Bisects one ranking. Each trial's measured error says where on it to try next."""

    def __init__(self, planner: Planner, first: Plan, progress: Callable[[str], None]) -> None:
        self._planner, self._progress = planner, progress
        self._ranking, self._widened = Ranking(planner, first), frozenset[Item]()
        self._blamed: set[tuple[Sample, bool]] = set()
        self._least_share = (
            _WORTHWHILE_SHARE if (first.narrow_share or 0) > _WORTHWHILE_SHARE else 0.0
        )

    def improve(
        self, plan: Plan, verdicts: Sequence[Verdict], evaluate: Callable[[Plan], Sequence[Verdict]]
    ) -> Plan | None:
        """Go on from the latest plan. Return None if no narrowing meets the tolerance."""
        trials = [failed := _Trial(self._widened, plan, verdicts)]
        passed, boldness = None, 1
        while len(trials) <= _MOST_RUNS:
            self._progress(f"searching: {failed.excess:.2g} of the tolerance")
            self._learn_from(failed)
            widened = self._ranking.widen(
                self._next_blame(failed, passed, boldness), self._least_share
            )
            if any(widened == each.widened for each in trials):
                if passed or not self._least_share or failed.excess <= _THIN_MARGIN:
                    break
                self._least_share = 0.0
                continue
            if not ((plan := self._planner.plan(widened)).narrow or plan.stored):
                break
            trials.append(trial := _try(widened, plan, evaluate))
            if trial.strain <= 1:
                passed = trial
            else:
                boldness += trial.strain >= AIM * failed.strain
                failed = trial
            if passed and not self._could_gain(failed, passed):
                break
        if passed and passed.strain:
            room = self._ranking.blame(passed.widened) / passed.strain**2
            widened = self._ranking.pruned(passed.widened, room)
            if all(widened != each.widened for each in trials):
                trial = _try(widened, self._planner.plan(widened), evaluate)
                passed = trial if trial.strain <= 1 else passed
        best = passed or min(
            (t for t in trials if t.excess <= 1), key=lambda t: t.strain, default=None
        )
        self._widened = best.widened if best else self._widened
        return best.plan if best else None

    def _next_blame(self, failed: _Trial, passed: _Trial | None, boldness: int) -> float:
        above = self._ranking.blame(failed.widened)
        if passed is None:
            return float(above * (AIM**2 / min(failed.strain, BROKEN) ** 2) ** boldness)
        below = self._ranking.blame(passed.widened)
        return below + (above - below) * share_to_keep(failed.strain, passed.strain)

    def _could_gain(self, failed: _Trial, passed: _Trial) -> bool:
        ranking = self._ranking
        between = ranking.widen(self._next_blame(failed, passed, 1), self._least_share)
        return ranking.cost(passed.widened) - ranking.cost(between) > _WORTH_A_RUN

    def _learn_from(self, trial: _Trial) -> None:
        """Add the blame for the sample that strains a trial most, unless that is known."""
        found = ((strain, verdict) for verdict in trial.verdicts for strain in strains(verdict))
        worst, verdict = max(found, key=lambda pair: pair[0].amount)
        subject = verdict.subject
        narrow_sums = self._planner.profile.narrow_sums and (
            subject.is_device or subject.sums_narrow
        )
        if (worst.sample, narrow_sums) in self._blamed:
            return
        self._blamed.add((worst.sample, narrow_sums))
        seeds = seeds_for(
            verdict, [each for each in strains(verdict) if each.sample is worst.sample]
        )
        planner, blames = self._planner, list[Blame]()
        for sample in _affordable(planner.survey, worst):
            try:
                blames = blame_roundings(
                    verdict.harness,
                    sample,
                    seeds,
                    planner.survey,
                    planner.dtype,
                    narrow_sums=narrow_sums,
                )
                _log.info("search: blamed on %s", sample.label)
                break
            except (RunnerError, LimitError, UnsupportedError) as error:
                _log.info("search: %s shows no blame, since %s", sample.label, error)
        self._ranking.add(blames, trial.widened, min(worst.amount, BROKEN) ** 2)


def _affordable(survey: Survey, worst: Strain) -> Iterator[Sample]:
    """Gradients keep every activation, so of a dear batch try the rows that are most off first."""
    share = WORK_BUDGET / (survey.all_work + 1)
    if share < 1 and worst.check.focus is not None:
        yield from some_rows(survey.inputs, worst.sample, share, worst.check.focus)
    yield worst.sample


def seeds_for(verdict: Verdict, found: Sequence[Strain]) -> Mapping[str, Seed]:
    """Start from the outputs that lack their margin, and from what enters their decisions."""
    harness, seeds = verdict.harness, {}
    types = {output.name: output.dtype for output in harness.baseline.graph.outputs}
    for strain in (each for each in found if each.amount > AIM):
        weight = min(strain.amount, BROKEN)
        if types.get(strain.output) == FLOAT and not strain.check.node:
            seeds[strain.output] = Seed(weight, "centred" in strain.check.name)
            if math.isfinite(strain.amount):
                continue
        for decision in (d for d in harness.decisions.found if strain.output in d.outputs):
            if strain.check.node in ("", decision.node.name):
                computed = (v for v in decision.operands if constant_tensor(v) is None)
                seeds |= {name_of(value): Seed(weight) for value in computed}
    return seeds
