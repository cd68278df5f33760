"""What quantised weights lose against the source, and what is held as tightly as without them.

A tolerance that suits 4 bits would hide an overflow. So the checks form a chain: the float32 model
is held to the source, and the file to that model with the same rounded weights.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnxfit.files.limits import PROTOBUF_BYTES
from onnxfit.files.skeleton import Skeleton
from onnxfit.graph.clone import clone
from onnxfit.graph.scopes import all_nodes
from onnxfit.samples.state import cache_outputs
from onnxfit.verify.compare import Check
from onnxfit.verify.coverage import idle_outputs
from onnxfit.verify.examine import Examination, Examiner, Stored
from onnxfit.verify.findings import Verdict
from onnxfit.verify.harness import Harness, Opened, Subject
from onnxfit.verify.judge import judge
from onnxfit.verify.noise import answer_unrounded

LOSS_TOLERANCES = {8: 0.12, 4: 0.3}
"""By the fewest bits of a weight."""
OTHER_TOOLS = {8: 0.2, 4: 0.5}
"""The same, for a file that may have been rounded to the nearest step, with no search."""


def judge_loss(harness: Harness, subject: Subject) -> Verdict:
    """An infinite tolerance asks only for answers that can be compared."""
    verdict = judge(harness, replace(subject, is_thorough=False))
    findings, first = verdict.findings, harness.samples[0]
    caches = set(cache_outputs(harness.baseline)) - harness.tolerances.keys()
    for name, finding in findings.items():
        if name in caches and findings.keys() - caches:
            finding.tolerance = math.inf  # It is judged by the outputs that are computed from it.
        tolerance, tokens = finding.tolerance, finding.next_token
        if (tokens.count and name not in harness.tolerances) or math.isinf(tolerance):
            broken = [s for s, check in finding.by_sample.items() if math.isinf(check.value)]
            finding.by_sample.clear()
            if name not in harness.decisions.decided:
                for sample in broken or [first] * math.isinf(finding.measure.error):
                    finding.add([Check("error", math.inf, 1.0)], sample)
        if tokens.count:
            # Logits may all move together, or far where they are low, and say the same.
            finding.add([Check("divergence", tokens.divergence, 2 * tolerance**2)], first)
        elif finding.judged_by == "its values":
            finding.add([Check("row-centred error", finding.measure.centred, tolerance)], first)
    return verdict


def as_deployed(harness: Harness, model: ir.Model) -> Subject:
    """ONNX Runtime's optimiser takes the activations beside such weights to 8 bits."""
    return Subject("ONNX Runtime", model, partial(_optimised, harness))


def _optimised(harness: Harness, model: ir.Model | Skeleton) -> Opened:
    return harness.runtime.load(model, optimise=True, title="the result")


@dataclass(frozen=True)
class LossExaminer(Examiner):
    """For a file with quantised weights. ``standard`` has what it is held to tightly, if any."""

    source: Harness
    """With the source's answers, and the tolerance for the loss."""

    @classmethod
    def chained(cls, plain: Examiner, source: Harness, rounded: ir.Model) -> LossExaminer:
        """``rounded`` is the float32 model whose weights the file has."""
        own = plain.harness
        tight = replace(own, original=clone(rounded), baseline=rounded, answers=own.answers.blank())
        answer_unrounded(tight, tight.all_samples)
        tight = replace(tight, tolerances={}, idle={*own.idle, *idle_outputs(tight)})
        standard = replace(plain.standard, harness=tight, tight=tight)
        return cls(standard, plain.profile, plain.device, plain.scratch, source)

    @classmethod
    def alone(cls, plain: Examiner) -> LossExaminer:
        return cls(plain.standard, plain.profile, plain.device, plain.scratch, plain.harness)

    def begin(self, stored: Stored) -> Examination:
        return self.examine(stored)

    def _on_this_cpu(self, stored: Stored) -> list[Verdict]:
        harness, model = self.harness, stored.model
        subject = harness.on_cpu(model, "ONNX Runtime, node for node")
        if self._rounds(model):
            subject = self._simulation(model)
        if harness is self.source:
            exact = self._directly(subject)
        else:
            title = f"{subject.title}, against the rounded weights in float32"
            exact = judge(harness, _unhurried(replace(subject, title=title, is_thorough=True)))
        if not self._loads_here(model):
            return [exact, self._directly(subject)]
        deployed = as_deployed(harness, model)
        if stored.size > PROTOBUF_BYTES:  # Optimising would copy every weight.
            deployed = harness.on_cpu(model, deployed.title)
        else:
            deployed = replace(deployed, load_file=partial(_optimised, harness, stored.skeleton))
        return [exact, self._directly(deployed)]

    def _directly(self, subject: Subject) -> Verdict:
        if subject.is_device and self.profile.narrow_sums and self.harness is not self.source:
            return judge(self.harness, subject)  # What its 16-bit sums add is no part of the loss.
        return replace(judge_loss(self.source, subject), is_loose=True)


def _unhurried(subject: Subject) -> Subject:
    """Run MatMulNBits on its activations as they are."""

    def transform(copy: ir.Model) -> None:
        for node in all_nodes(copy.graph):
            node.attributes.pop("accuracy_level", None)
        if subject.transform:
            subject.transform(copy)

    return replace(subject, transform=transform)
