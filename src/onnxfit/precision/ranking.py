"""For each price of error, the plan that gives up the least for it.

Dearer error only ever widens more, so these plans are nested, and a search can bisect among them.
"""

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.minimum_cut import cheapest_choice
from onnxfit.precision.plan import Plan, Planner
from onnxfit.precision.sensitivity.blame import Blame, Item

_TRAFFIC = 0.1
"""What all the memory traffic is worth, beside all the MACs or all the bytes."""
_FUSED_LAYER = 0.02
"""What it costs to break one layer's attention apart."""
_DOUBT = 1e-3
"""The share of the blame that is spread evenly, since a gradient can miss a cause."""
_LARGE_PRODUCT = 0.05
_PRICES = (1e-4, 1e12)
_BISECTIONS = 12


class Ranking:
    def __init__(self, planner: Planner, plan: Plan) -> None:
        """Only what this plan narrows is ever narrow."""
        survey = planner.survey
        nodes = [node for node in planner.slots if node.name in plan.narrow]
        sizes = {
            node: sum(survey.ranges[v].size for v in node.outputs if v in survey.ranges)
            for node in nodes
        }
        weights = {
            v: found.size for v, found in survey.ranges.items() if constant_tensor(v) is not None
        }
        traffic, stored = sum(sizes.values()) or 1.0, sum(weights.values()) or 1.0
        self._shares = {node: survey.share(node) for node in nodes}
        self._savings: dict[Item, float] = {
            **{
                n: self._shares[n] + _TRAFFIC * (sizes[n] / traffic + 0.1 / len(nodes))
                for n in nodes
            },
            **{v: size / stored for v, size in weights.items() if v.name in plan.stored},
        }
        self._known: dict[tuple[float, float], frozenset[Item]] = {}
        self._groups = [(group, 1e9) for group in planner.groups]
        self._groups += [(group, _FUSED_LAYER) for group in planner.soft_groups]
        self._blames = [Blame((item,), _DOUBT / len(self._savings)) for item in self._savings]

    def add(self, blames: Sequence[Blame], widened: Collection[Item], total: float) -> None:
        """Take more blame, scaled so that it comes to ``total`` with these items widened."""
        own = [Blame(tuple(i for i in items if i in self._savings), x) for items, x in blames if x]
        if (found := _unavoided(own, widened)) > 0:
            self._blames += [Blame(items, x * total / found) for items, x in own if items]
            self._known.clear()

    def blame(self, widened: Collection[Item]) -> float:
        return _unavoided(self._blames, widened)

    def cost(self, widened: Collection[Item]) -> float:
        return sum(self._savings[item] for item in widened)

    def widen(self, most_blame: float, least_share: float) -> frozenset[Item]:
        """Return the cheapest items that leave this much blame, short of this share of the MACs."""
        if (key := (most_blame, least_share)) not in self._known:
            self._known[key] = self._bisect(most_blame, least_share)
        return self._known[key]

    def _bisect(self, most_blame: float, least_share: float) -> frozenset[Item]:
        cheap, dear = map(math.log, _PRICES)
        wide, undecided = set[Item](), dict(self._savings)
        is_limited, scale = False, 1 / self.blame(())
        blames = self._blames
        for _ in range(_BISECTIONS):
            middle = (cheap + dear) / 2
            price = math.exp(middle) * scale
            ties: list[tuple[Sequence[Item | bool], float]] = [
                ([*(item for item in items if item in undecided), False], price * amount)
                for items, amount in blames
            ]
            for group, apart in self._groups:
                members = (n for n in group if n in self._savings)
                ties.append(([n if n in undecided else n not in wide for n in members], apart))
            narrow = cheapest_choice(undecided, ties)
            widened = wide | (undecided.keys() - narrow)
            is_too_far = self._share(widened) < least_share
            if is_too_far or self.blame(widened) <= most_blame:
                dear, is_limited = middle, is_too_far
                undecided = {item: x for item, x in undecided.items() if item not in narrow}
            else:
                cheap, wide = middle, widened
                undecided = {item: x for item, x in undecided.items() if item in narrow}
            # What is settled needs no more thought.
            blames = [b for b in blames if all(i in undecided or i in wide for i in b.items)]
        return frozenset(wide if is_limited else wide | undecided.keys())

    def pruned(self, widened: frozenset[Item], most_blame: float) -> frozenset[Item]:
        """One price moves many items at once. Narrow the large products that still fit, singly."""
        large = [n for n, share in self._shares.items() if n in widened and share > _LARGE_PRODUCT]

        def without(node: ir.Node) -> frozenset[Item]:
            return widened.difference([node, *filter(None, node.inputs)])

        now = self.blame(widened)
        for node in sorted(large, key=lambda n: (self.blame(without(n)) - now) / self._shares[n]):
            if self.blame(without(node)) <= most_blame:
                widened = without(node)
        return widened

    def _share(self, widened: Collection[Item]) -> float:
        return sum(share for node, share in self._shares.items() if node not in widened)


def _unavoided(blames: Sequence[Blame], widened: Collection[Item]) -> float:
    return sum(amount for items, amount in blames if any(item not in widened for item in items))
