"""A conversion, from top to bottom. Data flows down the steps once; only the search loops."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit import job
from onnxfit.delivery import Delivery
from onnxfit.errors import UsageError
from onnxfit.files.destination import certain_side_files, choose_output
from onnxfit.files.publication import Publication
from onnxfit.graph.floats import NARROW, narrow_compute_type
from onnxfit.importers import read_source
from onnxfit.importers.source import Workspace
from onnxfit.options import EVIDENCE_ORDER, Options, PathLike
from onnxfit.precision.observe import Observations, observe
from onnxfit.precision.plan import Plan, Planner
from onnxfit.precision.ranges import Range
from onnxfit.precision.survey import scan_weights, survey
from onnxfit.prepare import Rewrites, choose_type, prepare
from onnxfit.report import records
from onnxfit.report.command import command_line, describe_source
from onnxfit.report.result import Problem, Result
from onnxfit.runtimes.background import in_background
from onnxfit.targets import Profile, load_profile
from onnxfit.verify.examine import Examination, Examiner
from onnxfit.verify.harness import Harness
from onnxfit.verify.samples import probe_samples


def convert(
    given: object, output: PathLike | None, workspace: Workspace, publication: Publication
) -> Result:
    """Convert a source, and keep its files for publication unless the result has problems."""
    profile = load_profile(workspace.options.target)
    result, cure = _convert(given, output, workspace, publication, profile, "all")
    if cure is not None:
        second, _ = _convert(given, output, workspace, publication, profile, cure)
        return second if second.ok else result
    return result


def _convert(
    given: object,
    output: PathLike | None,
    workspace: Workspace,
    publication: Publication,
    profile: Profile,
    rewrites: Rewrites,
) -> tuple[Result, Rewrites | None]:
    """Return the result and, if it is out of tolerance, the fewer rewrites that might not be."""
    options = workspace.options
    source_path = Path(given) if isinstance(given, str | os.PathLike) else None
    path = choose_output(source_path, output, _label(options, profile))
    writes_ir = path is not None and path.suffix.lower() == ".xml"
    if writes_ir and profile.runner not in ("openvino", "myriad"):
        raise UsageError("a .xml output is OpenVINO IR; add --target openvino or --target myriad")
    destination = path or workspace.scratch / "result" / "model.onnx"
    beside = certain_side_files(destination, options.external_data)
    draft = publication.draft(destination, beside, is_named=output is not None)
    notes: list[str] = []
    device = job.find_device(profile, workspace, notes, needed=writes_ir)

    # 1. Read the source into one graph, and mend it. Weights stay in their file.
    options.progress("reading the source")
    source = read_source(given, workspace)
    model, source_type = source.model, narrow_compute_type(source.model)

    # 2 to 4. Move to the working opset, simplify, and legalise for the target.
    dtype = choose_type(model, options, profile)
    ports = prepare(source, options, profile, dtype, rewrites)
    narrow = dtype if dtype in NARROW else None

    with job.explaining_limits(model):
        # 5. Observe the source's answers, and the range of every value.
        harness, standard, seen = None, None, Observations()
        weights = in_background(lambda: scan_weights(model) if narrow else {})
        if options.verify:
            tolerance = job.default_tolerance(source_type, narrow)
            standard = job.open_standard(source, workspace, tolerance)
            harness = standard.harness
            if narrow or options.report:
                options.progress("measuring ranges")
                seen = observe(
                    harness, probe_samples(model, harness.samples, options, harness.state)
                )
        else:
            job.check_unused_globs(model, options)

        # 6. Plan a type for each node.
        planner = _planner(model, narrow, profile, ports, weights(), seen, options)
        plan = planner.plan() if planner else Plan()

        # 7 and 8. Write a draft and verify that file, searching for a wider plan if it is off.
        examiner = Examiner(standard, profile, device, workspace.scratch) if standard else None
        delivery = Delivery(model, ports, draft, options, device, examiner)
        plan, found, problems = delivery.deliver(plan, planner, seen)
        problems = problems or _too_little_evidence(found, options, notes)

        files = [] if problems else delivery.files
        result = Result(
            ok=not problems,
            evidence=found.evidence if found else "none",
            source=describe_source(given),
            target=profile.name,
            precision=job.precision_name(dtype),
            command=command_line("convert", given, options, output=output),
            versions=job.versions(source, workspace, device),
            opset=model.opset_imports.get(""),
            source_bytes=job.stored_bytes(source_path, list(source.paths)),
            result_bytes=sum(file.stat().st_size for file in files) or None,
            narrow_share=plan.narrow_share,
            device_share=found.device_share if found else None,
            nodes=records.node_records(model, plan, seen, delivery.trace(found, seen)),
            problems=problems,
            notes=[*source.notes, *notes, *(found.notes if found else [])],
        )
        result = _with_evidence(result, harness, found, seen)
        if not all(record.ok for record in result.outputs):
            # Float32 itself can be chaotic, so that even an exact rewrite's last bit shows. And a
            # device with nothing wider has only one other plan: to round where the source does.
            is_chaotic = delivery.float32_fails()
            return result, "none" if is_chaotic else "unfolded" if profile.rounds_float32 else None
        if files and path is None:
            result = replace(result, model=onnx.load(files[0]))
        elif files and path is not None:
            result = replace(result, files=publication.keep(path, files))
        return result, None


def _label(options: Options, profile: Profile) -> str | None:
    if options.precision not in (None, "keep"):
        return options.precision
    if profile.rounds_float32:
        return "fp16"
    return None if profile.name == "generic" else Path(options.target).stem


def _planner(
    model: ir.Model,
    narrow: ir.DataType | None,
    profile: Profile,
    ports: dict[str, ir.DataType],
    weights: dict[ir.Value, Range],
    seen: Observations,
    options: Options,
) -> Planner | None:
    if narrow is None:
        if options.keep_fp32:
            raise UsageError("--keep-fp32 goes with --precision fp16 or bf16")
        return None
    options.progress("planning")
    return Planner(survey(model, weights, seen), narrow, profile, ports, options.keep_fp32)


def _too_little_evidence(
    found: Examination | None, options: Options, notes: list[str]
) -> list[Problem]:
    required = options.require or "partial"
    if found is not None and found.evidence == "none":
        cause = " ".join(["nothing was compared.", *found.notes])
        return [Problem("", cause, "--data gives samples; --no-verify converts without checking")]
    if found is None or EVIDENCE_ORDER.index(found.evidence) >= EVIDENCE_ORDER.index(required):
        return []
    cause = f"the evidence is '{found.evidence}', and --require asks for '{required}'."
    if found.evidence == "partial":
        return [Problem("", " ".join([cause, *found.notes]), "give samples with --data")]
    fix = "name a --target whose runtime is installed, or lower --require"
    return [Problem("", " ".join([cause, *notes, *found.notes]), fix)]


def _with_evidence(
    result: Result, harness: Harness | None, found: Examination | None, seen: Observations
) -> Result:
    if harness is None or found is None:
        return result
    outputs, inputs = (
        records.output_records(found.verdicts),
        records.input_record(harness.samples, seen),
    )
    return replace(result, outputs=outputs, inputs=inputs)
