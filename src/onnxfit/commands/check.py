"""Finding everything that makes a model fail, or go wrong, on a target."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit.commands import job
from onnxfit.commands.device import find_device, named
from onnxfit.errors import GraphError, RunnerError, UsageError, VerificationError
from onnxfit.files.destination import MARK
from onnxfit.files.formats import detect_format
from onnxfit.files.onnx_writer import WeightStore, write_onnx
from onnxfit.graph.clone import clone
from onnxfit.graph.floats import FLOATS, NARROW, narrow_compute_type, widen
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes, all_values, fed_inputs
from onnxfit.importers import read_source
from onnxfit.importers.source import Source, Workspace
from onnxfit.options import Options, listing
from onnxfit.passes.interface import change_io, fix_shapes, io_choices, io_options, take_fixed_sizes
from onnxfit.passes.legalize import misfits
from onnxfit.precision.analysis.observe import Observations, observe
from onnxfit.precision.overflow import find_overflows
from onnxfit.precision.plan import Plan
from onnxfit.precision.weights.find import stored_bits
from onnxfit.report import records, words
from onnxfit.report.command import command_line, describe_source
from onnxfit.report.result import Problem, Result
from onnxfit.runtimes.devices import Device, Refusal
from onnxfit.targets import Profile, load_profile
from onnxfit.verify.examine import Examination, Examiner, Stored
from onnxfit.verify.loss import OTHER_TOOLS, LossExaminer
from onnxfit.verify.trace import Tracer

_MOST_WRONG_OUTPUTS = 3
_MOST_ROUNDING = 0.5
"""How far rounding can move a float16 that it does not flush to zero."""
_EXPORT = "export or convert the model again from its source; nothing here repairs this"
_REPLAN = "onnxfit convert --precision {} keeps this in float32, best from the float32 source"


def check(given: object, against: object | None, workspace: Workspace) -> Result:
    """Check a model. With no source to hold it against, its own float32 form is the reference."""
    options = workspace.options
    profile = load_profile(options.target, options.target_python)
    if isinstance(given, str | os.PathLike) and detect_format(Path(given)) != "onnx":
        raise UsageError(f"check takes an ONNX model; give {given} to convert, or to --against")
    result = Result(
        ok=False,
        evidence="none",
        source=describe_source(given),
        target=profile.name,
        precision="keep",
        command=command_line("check", given, options, against=against),
        versions=job.OWN_VERSIONS,
    )
    notes: list[str] = []
    device = find_device(profile, workspace, notes)
    options.progress("reading the model")
    try:
        own = _read(given, workspace)
    except GraphError as error:
        return replace(result, problems=[Problem(*f, _EXPORT) for f in error.faults.items()])
    model = own.model
    fix_shapes(model, options.shape)
    problems = [*_faults(own, profile, workspace), *_half_io(model, options)]
    for misfit in misfits(model, profile):
        if misfit.harmless:
            notes.append(f"{misfit.cause}.")
        else:
            problems.append(Problem(misfit.node, misfit.cause, misfit.fix))
    result = replace(
        result,
        precision=job.precision_name(narrow_compute_type(model) or ir.DataType.FLOAT),
        versions=job.versions(own, workspace, device),
        opset=model.opset_imports.get(""),
        source_bytes=job.stored_bytes(None, list(own.paths)),
    )
    if own.reference is not None:
        source = _source(own, against, workspace)
        try:
            result = _compare(result, own, given, source, profile, device, workspace)
        except VerificationError as error:
            if not problems:
                raise
            notes.append(f"It was not run: {' '.join(str(error).split())}")
        notes += source.notes
    problems = [*result.problems, *problems]
    return replace(
        result,
        ok=not problems,
        problems=problems,
        notes=list(dict.fromkeys([*notes, *result.notes])),
    )


def _read(given: object, workspace: Workspace) -> Source:
    """A model that cannot be run even in part still has its graph examined."""
    try:
        return read_source(given, workspace)
    except (GraphError, VerificationError) as error:
        unverified = replace(workspace, options=replace(workspace.options, verify=False))
        cause = error.faults.get("") if isinstance(error, GraphError) else None
        return replace(read_source(given, unverified), refusal=cause or str(error).splitlines()[0])


def _source(own: Source, against: object | None, workspace: Workspace) -> Source:
    if against is None:
        return replace(own, model=clone(own.model))
    return read_source(against, workspace)


def _compare(
    result: Result,
    own: Source,
    given: object,
    source: Source,
    profile: Profile,
    device: Device | None,
    workspace: Workspace,
) -> Result:
    types = narrow_compute_type(own.model), narrow_compute_type(source.model)
    wanted = io_options(own.model, source.model)
    changes = change_io(source.model, wanted, source.quantization, source.state)
    widen(source.model)
    if mismatch := _pair_io(own.model, source.model):
        return replace(result, problems=[mismatch])
    take_fixed_sizes(source.model, own.model)
    with job.explaining_limits(own.model):
        tolerance = job.default_tolerance(*types, job.device_type(profile))
        loss = _loss_tolerance(own.model, source.model)
        source = replace(source, unrunnable={*source.unrunnable, *own.unrunnable})
        standard = job.open_standard(source, changes, workspace, max(tolerance, loss))
        examiner = Examiner(standard, profile, device, workspace.scratch)
        if loss:
            examiner = LossExaminer.alone(examiner)
        result = _run(result, own, given, examiner, workspace)
    altered = list(_altered_constants(own.model, source.model))
    if result.inputs.origin == "user":  # The user's samples have shown whether it matters.
        return replace(result, notes=[*result.notes, *(f"{each.cause}." for each in altered)])
    return replace(result, problems=[*result.problems, *altered])


def _loss_tolerance(model: ir.Model, source: ir.Model) -> float:
    """Return 0 unless the weights were quantised on the way from the source."""
    bits = stored_bits(model)
    if bits is None or bits >= (stored_bits(source) or 16):
        return 0.0
    rounds_activations = any(map(_quantizes, all_nodes(model.graph)))
    return OTHER_TOOLS[4 if bits < 8 or rounds_activations else 8]


def _quantizes(node: ir.Node) -> bool:
    return node.op_type == "QuantizeLinear" or node.op_type.startswith("DynamicQuantize")


def _altered_constants(model: ir.Model, source: ir.Model) -> Iterator[Problem]:
    """Converters clamp epsilons and mask values, which shows only on quiet or padded inputs."""
    before = _float_scalars(source)
    for name, value in _float_scalars(model).items():
        if name in before and not math.isclose(value, before[name], rel_tol=_MOST_ROUNDING):
            cause = f"the constant {name!r} is {value:.3g}, and {before[name]:.3g} in the source"
            fix = "onnxfit convert keeps its meaning; --data shows if it matters on your inputs"
            yield Problem(name, cause, fix)


def _float_scalars(model: ir.Model) -> dict[str, float]:
    return {
        name_of(value): float(tensor.numpy().item())
        for value in all_values(model.graph)
        if (tensor := value.const_value) is not None and tensor.size == 1 and value.dtype in FLOATS
    }


def _faults(own: Source, profile: Profile, workspace: Workspace) -> Iterator[Problem]:
    """Yield what is wrong with the file on any runtime."""
    for repair in own.repairs:
        yield Problem(repair.node, repair.cause, f"onnxfit convert repairs it ({repair.done})")
    skeleton = WeightStore(workspace.scratch).skeleton(own.model)
    try:
        onnx.shape_inference.infer_shapes(skeleton.proto, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        for line in filter(None, str(error).splitlines()):
            yield Problem("", line, _EXPORT)
        return
    if own.refusal and own.reference is None:
        yield Problem("", own.refusal, _EXPORT)
        return
    runs_on_cpu = profile.is_verifier or profile.is_any_runtime
    is_explained = own.repairs or own.unrunnable or misfits(own.model, load_profile("cpu"))
    if own.refusal and runs_on_cpu and not is_explained:
        yield Problem("", own.refusal, "onnxfit convert --target cpu writes a copy that loads")


def _half_io(model: ir.Model, options: Options) -> Iterator[Problem]:
    io_values = {
        name_of(value): value for value in (*fed_inputs(model.graph), *model.graph.outputs)
    }
    intended = io_choices(model, options, {})
    for name, value in io_values.items():
        if value.dtype is not None and value.dtype in NARROW and intended.get(name) != "narrow":
            yield Problem(
                name,
                f"it is {value.dtype.numpy().name}, so its caller needs a half type",
                "onnxfit convert --io float32 wraps the model; check --io narrow accepts it",
            )


def _pair_io(model: ir.Model, source: ir.Model) -> Problem | None:
    """Give a model's inputs and outputs the source's names, by position if they were renamed."""
    for ours, theirs in (
        (fed_inputs(model.graph), fed_inputs(source.graph)),
        (list(model.graph.outputs), list(source.graph.outputs)),
    ):
        names, wanted = list(map(name_of, ours)), list(map(name_of, theirs))
        if len(names) != len(wanted):
            cause = f"it has {listing(names)}, and the source has {listing(wanted)}"
            return Problem("", cause, "give --against the model that it was made from")
        for value, name in zip(ours, wanted if set(names) != set(wanted) else (), strict=False):
            value.name = name
    return None


def _run(
    result: Result, own: Source, given: object, examiner: Examiner, workspace: Workspace
) -> Result:
    model, harness, options = own.model, examiner.harness, workspace.options
    options.progress("measuring ranges")
    as_float32 = clone(model)
    widen(as_float32)
    fix = _cure(model, any(not sample.generated for sample in harness.samples))
    problems, seen, errors, found = [], Observations(), dict[str, float](), Examination()
    try:
        seen = observe(replace(harness, baseline=as_float32))
        problems += [
            Problem(*found, fix) for found in find_overflows(model, seen, examiner.profile)
        ]
        options.progress("running the model")
        found = examiner.examine(_stored(own, given, workspace))
    except RunnerError as error:
        cure = f"onnxfit convert --target {examiner.profile.name} fits it to the runtime"
        node = named(error, examiner.device)[0] if isinstance(error, Refusal) else ""
        problems.append(Problem(node, str(error), cure))
    if found.verdicts and found.worst.findings and (found.worst.excess > 1 or options.report):
        errors, divergences = _divergences(found, seen, fix)
        problems = [*divergences[:1], *problems, *divergences[1:]]
    if found.verdicts and found.evidence == "none" and not problems:
        problems.append(Problem("", "nothing was compared", "--data gives samples that move it"))
    return replace(
        result,
        **(records.examination_fields(found, seen) if found.verdicts else {}),
        nodes=records.node_records(model, Plan(), None, seen, errors),
        problems=problems,
        notes=found.notes,
    )


def _stored(own: Source, given: object, workspace: Workspace) -> Stored:
    """Return the file itself, or a copy if it had to be repaired or edited to run."""
    options = workspace.options
    is_edited = own.repairs or own.refusal or options.shape or options.inputs or options.outputs
    if isinstance(given, str | os.PathLike) and not is_edited:
        path = Path(given)
    else:
        path, *_ = write_onnx(own.model, workspace.scratch / "checked.onnx")
    return Stored.read(path, path)


def _cure(model: ir.Model, has_samples: bool) -> str:
    narrow = narrow_compute_type(model)
    if narrow is None:
        return "convert the model again from its source, and see that this is the source"
    if MARK not in model.metadata_props:
        return _REPLAN.format(job.precision_name(narrow))
    # Plain convert wrote this very file.
    samples = "these samples as --data" if has_samples else "--keep-fp32 for the first such node"
    return f"convert the source again with {samples}"


def _divergences(
    found: Examination, seen: Observations, fix: str
) -> tuple[dict[str, float], list[Problem]]:
    """Return every value's error, and the first that diverges followed by the wrong outputs."""
    verdict = found.verdicts[0] if found.verdicts[0].excess > 1 else found.worst
    tracer = Tracer(verdict.harness, verdict.worst_sample, seen.sizes)
    errors = tracer.errors(verdict.subject)
    wrong = [record for record in records.output_records([verdict]) if not record.ok]
    wrong.sort(key=lambda record: record.is_state)
    problems = [
        Problem(record.name, f"the output is wrong: {words.output_line(record)}", fix)
        for record in wrong[:_MOST_WRONG_OUTPUTS]
    ]
    problems += [Problem(r.name, "the output is wrong too", fix) for r in wrong[len(problems) :]]
    if problems and (first := tracer.first_divergence(errors, verdict.worst[1].tolerance)):
        problems.insert(0, Problem(first.node, f"the first value that diverges is {first}", fix))
    return errors, problems
