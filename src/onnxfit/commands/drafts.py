"""Planning a model's types, writing it as a draft, and verifying that file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfit.commands.preparation import Prepared
from onnxfit.errors import VerificationError
from onnxfit.files.destination import marked
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.floats import NARROW, narrow_compute_type
from onnxfit.graph.names import name_of
from onnxfit.options import Options
from onnxfit.precision.analysis.observe import Observations, observe
from onnxfit.precision.analysis.survey import Survey, study, survey
from onnxfit.precision.apply import apply_plan
from onnxfit.precision.plan import Plan, Planner
from onnxfit.precision.search import Search
from onnxfit.report import words
from onnxfit.report.records import examination_fields, node_records, output_records
from onnxfit.report.result import Problem
from onnxfit.runtimes.background import in_background
from onnxfit.runtimes.devices import Device
from onnxfit.samples import probe_samples
from onnxfit.samples.inputs import InputSpec, read_inputs
from onnxfit.samples.state import cache_pairs
from onnxfit.targets import Profile
from onnxfit.verify.examine import Examination, Examiner, Stored
from onnxfit.verify.findings import Verdict
from onnxfit.verify.margin import strains, worst_strain
from onnxfit.verify.trace import Tracer

_MOST_SEARCHES = 3
"""A result can fail in a way of running, or on a sample, that the search did not steer by."""
_FAR_OFF = 20
"""Past this many tolerances, it is worth a run to see that a search could help at all."""
_PLAINLY_WRONG = 0.25
"""No tolerance is suggested for an error this large."""
_WIDER_RANGE = "--precision bf16 has float32's range"


@dataclass(frozen=True)
class Outcome:
    """The plan that was written last, how its file did, and why it must not be kept."""

    baseline: ir.Model
    plan: Plan
    seen: Observations
    survey: Survey | None
    found: Examination | None
    problems: Sequence[Problem] = ()

    @property
    def is_out_of_tolerance(self) -> bool:
        return self.found is not None and self.found.worst.excess > 1

    @property
    def notes(self) -> Sequence[str]:
        return self.found.notes if self.found else ()

    def measurements(self, *, with_errors: bool) -> dict[str, Any]:
        """Return the fields of a ``Result`` that come from planning and running."""
        found, errors = self.found, {}
        if found is not None and with_errors and found.worst.findings:
            last = found.verdicts[-1]
            verdict = last if last.subject.is_device else found.verdicts[0]
            errors = _tracer(verdict, self.seen).errors(verdict.subject)
        nodes = node_records(self.baseline, self.plan, self.survey, self.seen, errors)
        planned = {
            "evidence": "none",
            "narrow_share": self.plan.narrow_share,
            "proved_share": self.plan.proved_share,
            "nodes": nodes,
        }
        return planned if found is None else planned | examination_fields(found, self.seen)


@dataclass
class Drafts:
    """Turns plans into files in a draft folder."""

    path: Path
    options: Options
    profile: Profile
    narrow: ir.DataType | None
    device: Device | None
    files: list[Path] = field(default_factory=list)
    """Those of the latest draft."""

    def settle(self, prepared: Prepared, examiner: Examiner | None) -> Outcome:
        """``examiner`` is None under ``--no-verify``."""
        model, options, types = prepared.model, self.options, prepared.interface.types
        self._baseline, self._types = model, types
        self._narrower = examiner.harness.runtime.narrow if examiner else None
        state = {
            *cache_pairs(model).values(),
            *(examiner.harness.state.values() if examiner else ()),
        }
        statics = in_background(lambda: study(model, state) if self.narrow else None)
        seen, known, planner = Observations(), None, None
        if examiner is not None and (self.narrow or options.report):
            options.progress("measuring ranges")
            harness = examiner.harness
            seen = observe(harness, probe_samples(model, harness.samples, options, harness.state))
        if self.narrow is not None and (studied := statics()) is not None:
            options.progress("planning")
            known = survey(model, studied, seen, _inputs(model, options, examiner))
            planner = Planner(known, self.narrow, self.profile, types, options.keep_fp32)
        plan = planner.plan() if planner else Plan()
        path = self._write(plan)
        if examiner is None:
            return Outcome(model, plan, seen, known, None)
        may_search = planner is not None and not self.profile.rounds_float32
        found = (examiner.begin if may_search else examiner.examine)(self._read(path))
        narrows = plan.narrow or plan.stored or plan.dtype in types.values()
        if planner is not None and not narrows and (value := planner.first_overflow()):
            cause = (
                "the tolerance is met only by narrowing nothing."
                f" The first value that diverges is {value.name!r}, which overflows."
            )
            return Outcome(
                model,
                plan,
                seen,
                known,
                found.finished(),
                [Problem(name_of(value), cause, _WIDER_RANGE)],
            )
        is_hopeless = found.worst.excess > _FAR_OFF and examiner.judge_float32(model).excess > 1
        if planner is not None and may_search and not is_hopeless:
            plan, found = self._improve(examiner, planner, plan, found)
        found = found.finished()
        problems = [] if found.worst.excess <= 1 else [self._explain(found.worst, seen)]
        return Outcome(model, plan, seen, known, found, problems)

    def _write(self, plan: Plan) -> Path:
        """Return the draft's ONNX file."""
        self.options.progress("writing")
        for file in self.files:
            file.unlink()
        model = marked(apply_plan(self._baseline, plan, self._types))
        is_ir = self.device is not None and self.path.suffix.lower() == ".xml"
        onnx_path = self.path.with_suffix(".onnx") if is_ir else self.path
        self.files = write_onnx(model, onnx_path, self.options.external_data, self._narrower)
        if self.device is not None and is_ir:
            self.device.write_ir(onnx_path, self.path)
            self.files = [self.path, self.path.with_suffix(".bin")]
        return onnx_path

    def _read(self, onnx_path: Path) -> Stored:
        self.options.progress("verifying")
        return Stored.read(onnx_path, self.path)

    def _improve(
        self, examiner: Examiner, planner: Planner, plan: Plan, found: Examination
    ) -> tuple[Plan, Examination]:
        """Search in the ways that lack their margin. The written file has to meet them all."""
        if worst_strain(found.verdicts) <= 1:
            return plan, found
        search, is_held_out = Search(planner, plan, self.options.progress), True
        ways: dict[str, Verdict] = {}

        def evaluate(candidate: Plan) -> list[Verdict]:
            model = apply_plan(self._baseline, candidate, self._types)
            verdicts: list[Verdict] = []
            for way in ways.values():
                unseen = way.harness.held_out if is_held_out else ()
                verdicts.append(examiner.judge_again(way, model, unseen))
                if worst_strain(verdicts) > 1:
                    break
            return verdicts

        for _ in range(_MOST_SEARCHES):
            strained = [v for v in found.verdicts if worst_strain([v]) > 1]
            ways = {v.subject.title: v for v in sorted(strained, key=lambda v: -worst_strain([v]))}
            # Held-out samples are steered by only once a result has failed them.
            is_held_out = not any(
                s.amount > 1 and s.sample in v.harness.held_out
                for v in strained
                for s in strains(v)
            )
            better = search.improve(plan, strained, evaluate)
            if better is not None and better is not plan:
                standard = in_background(examiner.standard.with_held_out)
                plan, stored = better, self._read(self._write(better))
                examiner = replace(examiner, standard=standard())
                found = examiner.examine(stored)
            elif found.verdicts[0].subject.sums_narrow:  # The device may do better than that.
                found = found.finished()
            else:
                break
            if worst_strain(found.verdicts) <= 1:
                break
        return plan, found

    def _explain(self, verdict: Verdict, seen: Observations) -> Problem:
        name, finding = verdict.worst
        record = next(record for record in output_records([verdict]) if record.name == name)
        cause = f"{name!r} is out of tolerance: {words.output_line(record)}."
        tracer = _tracer(verdict, seen)
        divergence = tracer.first_divergence(tracer.errors(verdict.subject), finding.tolerance)
        if divergence is not None:
            cause += f" The first value that diverges is {divergence}."
        cures = []
        if finding.measure.error < _PLAINLY_WRONG and finding.excess * finding.tolerance < 1:
            cures.append(
                f"--tolerance {2 * finding.excess * finding.tolerance:.1g} accepts this error"
            )
        narrow = narrow_compute_type(verdict.subject.model)
        if narrow and narrow_compute_type(self._baseline):
            cures.append("--precision fp16 plans the model's types again")
        elif narrow == ir.DataType.FLOAT16 and math.isinf(finding.measure.error):
            cures.append(_WIDER_RANGE)
        if any(dtype in NARROW for dtype in self._types.values()):
            cures.append("--io float32 keeps the inputs and outputs wide")
        if finding.worst_sample is not None and finding.worst_sample.generated:
            cures.append("--data checks on real inputs instead of generated ones")
        return Problem(name, cause, "; ".join(cures) or "--no-verify converts without checking")


def _tracer(verdict: Verdict, seen: Observations) -> Tracer:
    return Tracer(verdict.harness, verdict.worst_sample, seen.sizes)


def _inputs(model: ir.Model, options: Options, examiner: Examiner | None) -> list[InputSpec]:
    if examiner is not None and examiner.standard.reserves is not None:
        return examiner.standard.reserves.inputs
    try:
        return read_inputs(model, options, {})
    except VerificationError:  # An input is a map, which --no-verify lets pass.
        return []
