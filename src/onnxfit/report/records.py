"""Turning what the pipeline found into the plain records of a result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOATS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes, all_values
from onnxfit.precision.analysis.observe import Observations
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.plan import Plan
from onnxfit.precision.weights.candidates import Candidate
from onnxfit.precision.weights.find import FEWEST_ELEMENTS, Weight
from onnxfit.precision.weights.ladder import Choice
from onnxfit.report.result import Inputs, NodeRecord, OutputRecord, WeightRecord
from onnxfit.samples.state import cache_outputs
from onnxfit.verify.compare import Check
from onnxfit.verify.examine import Examination
from onnxfit.verify.findings import Verdict


def output_records(verdicts: Sequence[Verdict]) -> list[OutputRecord]:
    harness = verdicts[0].harness if verdicts else None
    state = {*harness.state, *cache_outputs(harness.baseline)} if harness else set()
    return [
        OutputRecord(
            name,
            verdict.subject.title,
            finding.measure.error,
            finding.measure.centred,
            finding.measure.channel,
            finding.measure.top1,
            finding.tolerance,
            finding.excess <= 1,
            finding.judged_by,
            verdicts[0].findings.get(name, finding).moved,
            *(finding.check or Check("error", 0.0, finding.tolerance))[:3],
            finding.differing,
            name in state,
            finding.worst_sample.label if finding.worst_sample else "",
            (tokens := finding.next_token).count,
            tokens.agreement if tokens.count else None,
            tokens.divergence if tokens.count else None,
        )
        # What a user would measure comes first.
        for verdict in sorted(verdicts, key=lambda each: (each.harness.unrounds, not each.is_loose))
        for name, finding in verdict.findings.items()
    ]


def examination_fields(found: Examination, seen: Observations) -> dict[str, Any]:
    """Return the fields of a ``Result`` that say how a file was run, and how it did."""
    harness = found.verdicts[0].harness
    origin = "generated" if all(sample.generated for sample in harness.samples) else "user"
    kinds = (harness.samples, harness.edges, harness.held_out)
    labels, *others = ([sample.label for sample in samples] for samples in kinds)
    return {
        "evidence": found.evidence,
        "device_share": found.device_share,
        "outputs": output_records(found.verdicts),
        "inputs": Inputs(origin, labels, seen.probes, seen.idle_branches, *others),
    }


def node_records(
    model: ir.Model,
    plan: Plan,
    survey: Survey | None,
    seen: Observations,
    errors: Mapping[str, float],
) -> list[NodeRecord]:
    """Describe each float node of a model, in the types that a plan gives it."""
    records = []
    for node in all_nodes(model.graph):
        name, result = name_of(node), node.outputs[0]
        floats = [v for v in (*node.outputs, *node.inputs) if v is not None and v.dtype in FLOATS]
        if not floats or not (
            name in plan.narrow or name in plan.reasons or floats[0] in node.outputs
        ):
            continue
        dtype = plan.dtype if name in plan.narrow else floats[0].dtype
        rule, reason = plan.reasons.get(name, ("", ""))
        found = survey.ranges.get(result) if survey else seen.ranges.get(name_of(result))
        peak, rms = (found.peak, found.rms) if found and found.observed else (None, None)
        bound = survey.bound(result).peak if survey else math.inf
        records.append(
            NodeRecord(
                name,
                node.op_type,
                dtype.numpy().name if dtype else "",
                reason,
                peak,
                rms,
                errors.get(name_of(result)),
                str(rule),
                bound if math.isfinite(bound) else None,
            )
        )
    return records


def weight_records(
    model: ir.Model,
    candidates: Mapping[Weight, Sequence[Candidate]],
    choice: Choice,
    has_budget: bool,
) -> list[WeightRecord]:
    """Describe each large float matrix of a model, with the reason for its format."""
    records = {
        value: WeightRecord(name_of(value), "float", size, "no-format", _no_format(value))
        for value in all_values(model.graph)
        if (tensor := constant_tensor(value)) is not None and tensor.dtype in FLOATS
        if len(tensor.shape) > 1 and (size := tensor.size) >= FEWEST_ELEMENTS
    }
    for weight, chosen in choice.items():
        rule, reason = "fewest-bits", "these are the fewest bits that are allowed and can be read"
        if chosen is not candidates[weight][0]:
            rule, reason = "weight-accuracy", "fewer bits here cost too much accuracy"
            if has_budget:
                rule, reason = "spare-size", "the bytes left in --max-size buy most accuracy here"
        records[weight.value] = WeightRecord(
            name_of(weight.value),
            chosen.tensor.format.name if chosen else "float",
            weight.tensor.size,
            rule,
            reason,
            math.sqrt(chosen.relative_error) if chosen else None,
        )
    return list(records.values())


def _no_format(value: ir.Value) -> str:
    readers = sorted({node.op_type for node in value.consumers()})
    return f"it is kept exact, or no format suits its shape and readers ({', '.join(readers)})"
