"""Widening what costs the most error, until a plan is within its tolerance."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph.kinds import MOVERS
from onnxfit.graph.names import name_of
from onnxfit.precision.blame import blame_roundings
from onnxfit.precision.plan import Plan, Planner
from onnxfit.verify.findings import Verdict
from onnxfit.verify.trace import Tracer

MARGIN = 0.5
"""The share of the tolerance that the samples may use, as users' inputs differ from them."""

_AIM = 0.8 * MARGIN
_LEAST_SHARES = (0, 0, 0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 1)
"""Of what is still narrow, by round. The estimates may mislead, and this ends the search anyway."""
_NODE_COST = 0.002
"""What widening any node costs in casts, as a share of the model's multiplying."""
_MOST_WORK_IN_A_ROUND = 0.25
_WORTH_A_RUN = 0.04
_MANY_WEIGHTS = 50e6
"""Runs of a larger model are dear, so it gets one step back where others get two."""
_WORTHWHILE_SHARE = 0.25
"""A margin is not worth the last of the gain: a plan within the tolerance may stop here."""
_THIN_MARGIN, _MOST_TRIES, _MOST_REFUSALS = 0.85, 16, 6


@dataclass(frozen=True)
class _Attempt:
    exact: list[ir.Value]
    """The values and weights that are not to be rounded."""
    plan: Plan
    verdict: Verdict

    @property
    def share(self) -> float:
        return self.plan.narrow_share or 0.0


@dataclass
class Search:
    planner: Planner
    evaluate: Callable[[Plan], Verdict]
    progress: Callable[[str], None]
    _tracer: Tracer | None = None
    _settled: list[ir.Value] = field(default_factory=list)

    def improve(self, plan: Plan, verdict: Verdict) -> Plan | None:
        """Start from a plan and its verdict. Return None if no narrowing meets the tolerance."""
        attempts = [last := _Attempt(self._settled, plan, verdict)]
        cleared = set[ir.Value]()
        for number, least_share in enumerate(_LEAST_SHARES, 1):
            self.progress(f"searching, round {number}: {last.verdict.excess:.2g} of the tolerance")
            suspects = self._suspects(last, least_share, () if least_share else cleared)
            if (attempt := self._try([*last.exact, *suspects])) is None:
                break
            attempts.append(attempt)
            if attempt.verdict.excess <= MARGIN:
                attempts += self._step_back(last, attempt)
                break
            in_vain = math.isclose(attempt.verdict.excess, last.verdict.excess, rel_tol=0.02)
            if in_vain and not least_share and math.isfinite(last.verdict.excess):
                cleared.update(suspects)
            else:
                last = attempt
        if (best := _best(attempts)) is None:
            return None
        if attempts[0].share >= _WORTHWHILE_SHARE:
            best = self._win_back(best)
        self._settled = best.exact
        return best.plan

    def _try(self, exact: list[ir.Value]) -> _Attempt | None:
        holders = (node for value in exact for node in _holders(value))
        plan = self.planner.plan(
            dict.fromkeys(holders, "rounding here costs too much accuracy"), exact
        )
        return _Attempt(exact, plan, self.evaluate(plan)) if plan.narrow or plan.stored else None

    def _step_back(self, failed: _Attempt, passed: _Attempt) -> Iterator[_Attempt]:
        """Halve the last step while it cost much more than was needed."""
        ranges = self.planner.survey.ranges
        weights = sum(
            found.size for value, found in ranges.items() if value.const_value is not None
        )
        for _ in range(1 if weights > _MANY_WEIGHTS else 2):
            middle = (len(failed.exact) + len(passed.exact)) // 2
            if failed.share - passed.share < _WORTH_A_RUN or middle == len(failed.exact):
                return
            if (attempt := self._try(passed.exact[:middle])) is not None:
                yield attempt
                is_enough = attempt.verdict.excess <= MARGIN
                failed, passed = (failed, attempt) if is_enough else (attempt, passed)

    def _win_back(self, best: _Attempt) -> _Attempt:
        """If little is left narrow the estimates misled, so try the largest products one by one."""
        work = self.planner.survey.work
        held = {node for value in best.exact for node in _holders(value) if node in work}
        largest = sorted((node for node in work if node in held), key=lambda node: -work[node])
        refusals = 0
        for node in largest[:_MOST_TRIES]:
            # Where not one of the first few can come back, the error is not in a few of them.
            if best.share >= _WORTHWHILE_SHARE or refusals == _MOST_REFUSALS:
                break
            self.progress(f"searching: {best.share:.0%} narrow, trying {node.name} again")
            attempt = self._try([value for value in best.exact if node not in _holders(value)])
            if attempt and attempt.verdict.excess <= _THIN_MARGIN and attempt.share > best.share:
                best, refusals = attempt, 0
            else:
                refusals += 1
        return best

    def _suspects(
        self, last: _Attempt, least_share: float, cleared: Collection[ir.Value]
    ) -> list[ir.Value]:
        survey, verdict = self.planner.survey, last.verdict
        sample = verdict.worst_sample
        tracer = self._tracer
        if tracer is None or tracer.sample != sample or tracer.harness is not verdict.harness:
            sizes = {name_of(value): found.size for value, found in survey.ranges.items()}
            tracer = self._tracer = Tracer(verdict.harness, sample, sizes)
        blame = blame_roundings(
            survey,
            last.plan,
            tracer.truth,
            tracer.errors(verdict.subject),
            {k: min(f.excess, 1e3) ** 2 for k, f in verdict.findings.items() if f.excess > _AIM},
            real_sums=self.planner.profile.narrow_sums and verdict.subject.is_device,
        )
        blame = {value: share for value, share in blame.items() if value not in cleared}
        needed = 1 - (_AIM / verdict.excess) ** 2 if math.isfinite(verdict.excess) else 0.5
        return _culprits(self.planner, last.plan, blame, needed, least_share)


def _best(attempts: Sequence[_Attempt]) -> _Attempt | None:
    passing = [attempt for attempt in attempts if attempt.verdict.excess <= 1]
    worthwhile = [attempt for attempt in passing if attempt.share >= _WORTHWHILE_SHARE] or passing
    if safe := [attempt for attempt in worthwhile if attempt.verdict.excess <= MARGIN]:
        return min(safe, key=lambda attempt: len(attempt.exact))
    return min(worthwhile, key=lambda attempt: attempt.verdict.excess, default=None)


def _culprits(
    planner: Planner, plan: Plan, blame: Mapping[ir.Value, float], needed: float, least_share: float
) -> list[ir.Value]:
    """Take the roundings with the most blame for their cost, until they account for enough."""
    survey = planner.survey
    all_work = sum(survey.work.values()) or 1.0
    all_weights = sum(survey.ranges[v].size for v in blame if v.const_value is not None) or 1.0

    def cost(value: ir.Value) -> float:
        nodes = [node for node in _holders(value) if node.name in plan.narrow]
        storage = survey.ranges[value].size / all_weights if value.const_value is not None else 0
        return _NODE_COST + storage + sum(survey.work.get(node, 0.0) for node in nodes) / all_work

    ranked = sorted(blame, key=lambda value: -(blame[value] + 1e-12) / cost(value))
    # The last of the blame is spread too thin to trust, so a round takes most of it at most.
    needed = min(needed, 0.95) * sum(blame.values())
    chosen: list[ir.Value] = []
    widened, spent = set[ir.Node](), 0.0
    for value in ranked:
        is_enough = needed <= 0 or spent > _MOST_WORK_IN_A_ROUND
        if is_enough and len(chosen) >= max(1, least_share * len(ranked)):
            break
        chosen.append(value)
        fresh = [
            node for node in _holders(value) if node.name in plan.narrow and node not in widened
        ]
        widened.update(fresh)
        spent += sum(survey.work.get(node, 0.0) for node in fresh) / all_work
        needed -= blame[value]
    return chosen


def _holders(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that have to be wide for a value never to be rounded."""
    nodes = dict.fromkeys(filter(None, [value.producer()]))
    pending = [value]
    while pending:
        for user in pending.pop().consumers():
            if user not in nodes:
                nodes[user] = None
                pending += user.outputs if user.op_type in MOVERS else ()
    return list(nodes)
