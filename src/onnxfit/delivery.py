"""Steps 7 and 8: write a plan's model as a draft, verify that file, and search if it is off."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxfit.files.destination import MARK
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.floats import NARROW, narrow_compute_type
from onnxfit.graph.ir_version import lowest_ir_version
from onnxfit.graph.names import name_of
from onnxfit.options import Options
from onnxfit.precision.apply import apply_plan
from onnxfit.precision.observe import Observations
from onnxfit.precision.plan import Plan, Planner
from onnxfit.precision.search import MARGIN, Search
from onnxfit.report import words
from onnxfit.report.records import output_records
from onnxfit.report.result import Problem
from onnxfit.runtimes.devices import Device
from onnxfit.verify.examine import Examination, Examiner, Stored
from onnxfit.verify.findings import Verdict
from onnxfit.verify.trace import Tracer
from onnxfit.version import __version__

_FAR_OFF = 20
"""Past this many tolerances, it is worth a run to see that a search could help at all."""
_PLAINLY_WRONG = 0.25
"""No tolerance is suggested for an error this large."""
_WIDER_RANGE = "--precision bf16 has float32's range"


@dataclass
class Delivery:
    """Turns plans for one float32 model into files in a draft folder."""

    baseline: ir.Model
    ports: Mapping[str, ir.DataType]
    path: Path
    options: Options
    device: Device | None
    examiner: Examiner | None
    """None under ``--no-verify``."""
    files: list[Path] = field(default_factory=list)
    """Those of the latest draft."""
    _float32_fails: bool | None = None

    def deliver(
        self, plan: Plan, planner: Planner | None, seen: Observations
    ) -> tuple[Plan, Examination | None, list[Problem]]:
        """Return the plan that was written, how its file did, and why it must not be kept."""
        found = self._write_and_examine(plan)
        if found is None or self.examiner is None:
            return plan, None, []
        narrows = plan.narrow or plan.stored or plan.dtype in self.ports.values()
        if planner is not None and not narrows and (value := planner.first_overflow()):
            cause = (
                "the tolerance is met only by narrowing nothing."
                f" The first value that diverges is {value.name!r}, which overflows."
            )
            return plan, found, [Problem(name_of(value), cause, _WIDER_RANGE)]
        is_hopeless = found.worst.excess > _FAR_OFF and self.float32_fails()
        if planner is not None and not planner.profile.rounds_float32 and not is_hopeless:
            plan, found = self._improve(self.examiner, planner, plan, found)
        return plan, found, [] if found.worst.excess <= 1 else [self._explain(found.worst, seen)]

    def float32_fails(self) -> bool:
        """Say whether the model is out of tolerance before anything is narrowed."""
        assert self.examiner is not None
        if self._float32_fails is None:
            verdict = self.examiner.judge_float32(self.baseline)
            self._float32_fails = verdict.excess > 1
        return self._float32_fails

    def trace(self, found: Examination | None, seen: Observations) -> Mapping[str, float]:
        """Return the error of every value, if there is a page to plot it on."""
        if found is None or not self.options.report or not found.worst.findings:
            return {}
        verdict = found.verdicts[-1] if found.verdicts[-1].subject.is_device else found.verdicts[0]
        return self._tracer(verdict, seen).errors(verdict.subject)

    def _write_and_examine(self, plan: Plan) -> Examination | None:
        self.options.progress("writing")
        for file in self.files:
            file.unlink()
        model = apply_plan(self.baseline, plan, self.ports)
        model.ir_version = lowest_ir_version(model)
        model.metadata_props[MARK] = __version__
        is_ir = self.device is not None and self.path.suffix.lower() == ".xml"
        onnx_path = self.path.with_suffix(".onnx") if is_ir else self.path
        self.files = write_onnx(model, onnx_path, self.options.external_data)
        if self.device is not None and is_ir:
            self.device.write_ir(onnx_path, self.path)
            self.files = [self.path, self.path.with_suffix(".bin")]
        if self.examiner is None:
            return None
        self.options.progress("verifying")
        return self.examiner.examine(Stored.read(onnx_path, self.path))

    def _improve(
        self, examiner: Examiner, planner: Planner, plan: Plan, found: Examination
    ) -> tuple[Plan, Examination]:
        """Search in the ways that were near the limit. The written file has to meet them all."""
        ways: dict[str, Verdict] = {}

        def evaluate(candidate: Plan) -> Verdict:
            model, verdicts = apply_plan(self.baseline, candidate, self.ports), []
            for way in ways.values():
                verdicts.append(examiner.judge_again(way, model))
                if verdicts[-1].excess > 1:
                    break
            return max(verdicts, key=lambda verdict: verdict.excess)

        search, limit = Search(planner, evaluate, self.options.progress), MARGIN
        while found.worst.excess > limit and found.worst.subject.title not in ways:
            worst_first = sorted(found.verdicts, key=lambda verdict: -verdict.excess)
            ways |= {v.subject.title: v for v in worst_first if v.excess > MARGIN}
            better, limit = search.improve(plan, found.worst), 1.0
            if better is not None and better is not plan:
                plan, found = better, self._write_and_examine(better) or found
        return plan, found

    def _tracer(self, verdict: Verdict, seen: Observations) -> Tracer:
        return Tracer(verdict.harness, verdict.worst_sample, seen.sizes)

    def _explain(self, verdict: Verdict, seen: Observations) -> Problem:
        name, finding = verdict.worst
        record = next(record for record in output_records([verdict]) if record.name == name)
        cause = f"{name!r} is out of tolerance: {words.output_line(record)}."
        tracer = self._tracer(verdict, seen)
        divergence = tracer.first_divergence(tracer.errors(verdict.subject), finding.tolerance)
        if divergence is not None:
            cause += f" The first value that diverges is {divergence}."
        cures = []
        if finding.measure.error < _PLAINLY_WRONG and finding.excess * finding.tolerance < 1:
            cures.append(
                f"--tolerance {2 * finding.excess * finding.tolerance:.1g} accepts this error"
            )
        narrow = narrow_compute_type(verdict.subject.model)
        if narrow and narrow_compute_type(self.baseline):
            cures.append("--precision fp16 plans the model's types again")
        elif narrow == ir.DataType.FLOAT16 and math.isinf(finding.measure.error):
            cures.append(_WIDER_RANGE)
        if any(dtype in NARROW for dtype in self.ports.values()):
            cures.append("--io float32 keeps the ports wide")
        if finding.worst_sample is not None and finding.worst_sample.generated:
            cures.append("--data checks on real inputs instead of generated ones")
        return Problem(name, cause, "; ".join(cures) or "--no-verify converts without checking")
