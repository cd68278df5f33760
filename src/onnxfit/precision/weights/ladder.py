"""Choices of formats, from the smallest up. Each rung spends its bytes where they buy most."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onnxfit.precision.aim import AIM, share_to_keep
from onnxfit.precision.weights.candidates import Candidate
from onnxfit.precision.weights.find import Weight

_log = logging.getLogger(__name__)

Choice = Mapping[Weight, Candidate | None]
"""None leaves a weight in floats."""

_MOST_RUNS = 8
_WORTH_A_RUN = 0.015
"""Of the size, the least that a further trial has to be able to win back."""
_DOUBT = 0.02
"""The share of the usual effect that every layer is given, since a gradient can miss one."""


class Trial(NamedTuple):
    choice: Choice
    strain: float
    """The worst check, as a multiple of its margin."""


class Ladder:
    """A weight's blame is that of its coarsest format. A finer one has less, as its error is."""

    def __init__(self, candidates: Mapping[Weight, Sequence[Candidate]], float_bytes: int) -> None:
        self._candidates, self._float_bytes = candidates, float_bytes
        self._blames = dict.fromkeys(candidates, 0.0)

    def add(self, blames: Mapping[Weight, float], at: Choice, total: float) -> None:
        """Take more blame, scaled so that it comes to ``total`` with this choice."""
        errors = {weight: own[0].relative_error for weight, own in self._candidates.items()}
        effects = [blame / errors[w] for w, blame in blames.items() if blame and errors[w]]
        usual = float(np.median(effects)) if effects else 1.0
        own = {w: blames.get(w, usual * x) + _DOUBT * usual * x for w, x in errors.items()}
        if found := sum(own[w] * self._left(w, chosen) for w, chosen in at.items()):
            self._blames = {w: x + own[w] * total / found for w, x in self._blames.items()}

    def size(self, choice: Choice) -> int:
        return sum(self._size(weight, chosen) for weight, chosen in choice.items())

    def within(self, budget: int) -> Choice:
        """Return the best choice in so many bytes, or else the smallest."""
        choice = self._bottom()
        spare = budget - self.size(choice)
        for weight, before, after in self._steps():
            more = self._size(weight, after) - self._size(weight, before)
            if more <= spare and choice[weight] is before:
                choice[weight], spare = after, spare - more
        return choice

    def smallest(self, strain_of: Callable[[Choice], float]) -> Choice:
        """Bisect for the smallest choice whose strain is at most 1. The top is all floats.

        ``strain_of`` may add blame.
        """
        passed, failed = Trial(dict.fromkeys(self._candidates), 0.0), None
        choice: Choice = self._bottom()
        boldness = 1
        for _ in range(_MOST_RUNS):
            trial = Trial(choice, strain_of(choice))
            _log.info("weights: %d bytes, %.2g of the margin", self.size(choice), trial.strain)
            if trial.strain <= 1:
                passed = trial
            else:
                boldness += failed is not None and trial.strain >= AIM * failed.strain
                failed = trial
            if failed is None:
                break
            choice = self._lowest_with(self._aim(failed, passed, boldness))
            if self.size(choice) > (1 - _WORTH_A_RUN) * self.size(passed.choice):
                choice = self.within((self.size(failed.choice) + self.size(passed.choice)) // 2)
            gain = 1 - self.size(choice) / self.size(passed.choice)
            if gain < _WORTH_A_RUN or choice == failed.choice:
                break
        return passed.choice

    def _aim(self, failed: Trial, passed: Trial, boldness: int) -> float:
        above, below = self._blame(failed.choice), self._blame(passed.choice)
        share = share_to_keep(failed.strain, passed.strain)
        return below + (above - below) * share ** (1 if passed.strain else boldness)

    def _lowest_with(self, most_blame: float) -> Choice:
        choice = self._bottom()
        blame = self._blame(choice)
        for weight, before, after in self._steps():
            if blame <= most_blame:
                break
            choice[weight], blame = after, blame - self._gain(weight, before, after)
        return choice

    def _steps(self) -> list[tuple[Weight, Candidate | None, Candidate | None]]:
        """Return every move to a weight's next format, those first that buy most for a byte."""
        steps = []
        for weight, own in self._candidates.items():
            worth = math.inf
            for before, after in pairwise([*own, None]):
                more = max(self._size(weight, after) - self._size(weight, before), 1)
                worth = min(worth, self._gain(weight, before, after) / more)  # They stay in order.
                steps.append((worth, (weight, before, after)))
        return [step for _, step in sorted(steps, key=lambda pair: -pair[0])]

    def _bottom(self) -> dict[Weight, Candidate | None]:
        return {weight: own[0] for weight, own in self._candidates.items()}

    def _blame(self, choice: Choice) -> float:
        return sum(self._blames[w] * self._left(w, chosen) for w, chosen in choice.items())

    def _gain(self, weight: Weight, before: Candidate | None, after: Candidate | None) -> float:
        return self._blames[weight] * (self._left(weight, before) - self._left(weight, after))

    def _left(self, weight: Weight, chosen: Candidate | None) -> float:
        coarsest = self._candidates[weight][0].relative_error
        return min(chosen.relative_error / coarsest, 1.0) if chosen and coarsest else 0.0

    def _size(self, weight: Weight, chosen: Candidate | None) -> int:
        return chosen.size if chosen else weight.tensor.size * self._float_bytes
