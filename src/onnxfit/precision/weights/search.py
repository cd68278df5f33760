"""Climbing the ladder of formats, by what trials of the float32 model lose."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnxfit.graph.clone import clone
from onnxfit.graph.scopes import all_values
from onnxfit.precision.aim import BROKEN
from onnxfit.precision.search import seeds_for
from onnxfit.precision.weights.blame import Blamer
from onnxfit.precision.weights.candidates import Candidate
from onnxfit.precision.weights.find import Weight
from onnxfit.precision.weights.ladder import Choice, Ladder
from onnxfit.precision.weights.packing import pack
from onnxfit.runtimes.session import Feed
from onnxfit.verify.harness import Harness
from onnxfit.verify.loss import as_deployed, judge_loss
from onnxfit.verify.margin import strains


class FormatSearch:
    def __init__(
        self,
        ladder: Ladder,
        candidates: Mapping[Weight, Sequence[Candidate]],
        harness: Harness | None,
        feeds: Sequence[Feed],
        progress: Callable[[str], None],
    ) -> None:
        """With no harness nothing runs, and every layer's error counts the same."""
        self._ladder, self._harness, self._feeds, self._progress = ladder, harness, feeds, progress
        coarsest = {weight: own[0].tensor for weight, own in candidates.items()}
        self._blamer = Blamer(harness, coarsest) if harness else None
        self._blamed: set[object] = set()

    def within(self, budget: int) -> Choice:
        self._ladder.add(self._overall(), self._ladder.within(0), 1.0)
        return self._ladder.within(budget)

    def smallest(self) -> Choice:
        return self._ladder.smallest(self._try)

    def _overall(self) -> Mapping[Weight, float]:
        self._progress("measuring each weight's effect")
        return self._blamer.overall(self._feeds) if self._blamer else {}

    def _try(self, choice: Choice) -> float:
        """Return a choice's strain, and learn from a check that it is the first to fail."""
        if (harness := self._harness) is None or self._blamer is None:
            return 0.0
        self._progress(f"trying weights of {self._ladder.size(choice) / 1e6:.1f} MB")
        pack(model := with_weights(harness.baseline, choice))
        verdict = judge_loss(harness, as_deployed(harness, model))
        worst = max(found := list(strains(verdict)), key=lambda each: each.amount, default=None)
        if worst is None:
            return 0.0
        is_text = worst.check.name == "divergence"  # That is a mean of squares, over every sample.
        strain = worst.amount**0.5 if is_text else worst.amount
        if strain > 1 and (cause := (worst.sample, worst.check.name)) not in self._blamed:
            self._blamed.add(cause)
            seeds = seeds_for(verdict, [each for each in found if each.sample is worst.sample])
            blames = self._overall() if is_text else self._blamer.on(worst.sample, seeds)
            self._ladder.add(blames, choice, min(strain, BROKEN) ** 2)
        return float(strain)


def with_weights(model: ir.Model, choice: Choice) -> ir.Model:
    """Return a clone that computes in float32 with the rounded weights."""
    tensors = {weight.value.name: chosen.tensor for weight, chosen in choice.items() if chosen}
    copy = clone(model)
    for value in all_values(copy.graph):
        value.const_value = tensors.get(value.name, value.const_value)
    return copy
