"""A conversion, from top to bottom. Data flows down the steps once; only the search loops."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit.commands import job
from onnxfit.commands.compression import CompressingDrafts, TooLarge, compresses, ready_for_weights
from onnxfit.commands.device import find_device, without_refused
from onnxfit.commands.drafts import Drafts, Outcome
from onnxfit.commands.preparation import Preparation, Prepared
from onnxfit.errors import UsageError
from onnxfit.files.destination import certain_side_files, choose_output
from onnxfit.files.publication import Publication
from onnxfit.graph.floats import narrow_compute_type
from onnxfit.importers import read_source
from onnxfit.importers.source import Source, Workspace
from onnxfit.options import EVIDENCE_ORDER, Options, PathLike
from onnxfit.passes.prepare import choose_type
from onnxfit.passes.simplify.passes import FOLD_AFFINE
from onnxfit.precision.centring import centred
from onnxfit.precision.weights.support import Support
from onnxfit.report.command import command_line, describe_source
from onnxfit.report.result import Problem, Result
from onnxfit.runtimes.devices import Refusal
from onnxfit.targets import load_profile
from onnxfit.verify.examine import Examination, Examiner

_MOST_REPAIRS = 8


def convert(
    given: object, output: PathLike | None, workspace: Workspace, publication: Publication
) -> Result:
    """Convert a source, and keep its files for publication unless the result has problems."""
    options = workspace.options
    profile = load_profile(options.target, options.target_python)

    # 1. Find a place for the result, and start the target's runtime.
    source_path = Path(given) if isinstance(given, str | os.PathLike) else None
    path = choose_output(source_path, output, job.label(options, profile))
    destination = path or workspace.scratch / "result" / "model.onnx"
    beside = certain_side_files(destination, options.external_data)
    draft = publication.draft(destination, beside, is_named=output is not None)
    notes: list[str] = []
    if options.weights:  # It raises if the target cannot read them.
        Support(profile, options.weights, None, workspace.scratch).opset(options.opset)
    device = find_device(profile, workspace, notes, writes_ir=draft.suffix.lower() == ".xml")

    # 2. Read the source into one graph, and repair it. Weights stay in their file.
    options.progress("reading the source")
    source = read_source(given, workspace)
    source_type = narrow_compute_type(source.model)

    # 3. Run the passes: move to the working opset, simplify, and fit the target.
    options.progress("simplifying")
    preparation = Preparation(source, options, profile, choose_type(source.model, options, profile))
    if is_compressed := compresses(source, options):
        preparation = ready_for_weights(preparation, workspace.scratch)
    elif options.weights:
        notes.append("The source is quantised already, so its weights are left as they are.")
    dtype, narrow = preparation.dtype, preparation.narrow
    if options.keep_fp32 and not (narrow or options.weights):
        raise UsageError("--keep-fp32 goes with --precision fp16 or bf16, or with --weights")
    prepared = preparation.run()

    with job.explaining_limits(prepared.model):
        # 4. Choose the samples, and get the source's answers.
        examiner = None
        if options.verify:
            tolerance = job.default_tolerance(source_type, narrow)
            standard = job.open_standard(source, prepared.interface.changes, workspace, tolerance)
            examiner = Examiner(standard, profile, device, workspace.scratch)
        else:
            job.check_unused_globs(prepared.model, options)

        # 5. Plan each weight's format and each node's type, write a draft, verify it, and search.
        compressing = partial(CompressingDrafts, workspace=workspace, source=source)
        drafts = (compressing if is_compressed else Drafts)(draft, options, profile, narrow, device)
        while True:
            try:
                outcome = drafts.settle(prepared, examiner)
                break
            except Refusal as refusal:  # Find the node, and fit the target again without it.
                if examiner is None:
                    raise
                drafts.profile = without_refused(drafts.profile, refusal, device)
                preparation = replace(preparation, profile=drafts.profile)
                prepared = preparation.without(())
                examiner = examiner.planning_from(prepared.model)

        # 6. Do step 5 again: without a pass that moved the answers, or with centred layers.
        if examiner is not None and outcome.is_out_of_tolerance:
            prepared, outcome = _without_culprits(preparation, prepared, outcome, drafts, examiner)
        elif examiner is not None and not (outcome.problems or is_compressed):
            outcome = _with_centred_layers(prepared, outcome, drafts, examiner)

        # 7. Say what was found, and let the files take their names.
        problems = outcome.problems or _too_little_evidence(outcome.found, options, notes)
        files = [] if problems else drafts.files
        size = sum(file.stat().st_size for file in files)
        if options.max_size and size > options.max_size:
            raise TooLarge(options.max_size, size)
        weights = drafts.records if isinstance(drafts, CompressingDrafts) else ()
        if is_compressed and all(record.format == "float" for record in weights):
            notes.append(f"No weight is stored in {options.weights}.")
        result = Result(
            ok=not problems,
            source=describe_source(given),
            target=profile.name,
            precision=job.precision_name(dtype),
            command=command_line("convert", given, options, output=output),
            versions=job.versions(source, workspace, device),
            opset=prepared.model.opset_imports.get(""),
            source_bytes=job.stored_bytes(source_path, list(source.paths)),
            result_bytes=size or None,
            weights=weights,
            problems=problems,
            notes=[*_source_notes(source), *prepared.notes, *notes, *outcome.notes],
            **outcome.measurements(with_errors=options.report is not None),
        )
    if files and path is None:
        return replace(result, model=onnx.load(files[0]))
    return replace(result, files=publication.keep(path, files)) if files and path else result


def _without_culprits(
    preparation: Preparation,
    prepared: Prepared,
    outcome: Outcome,
    drafts: Drafts,
    examiner: Examiner,
) -> tuple[Prepared, Outcome]:
    """Float32 itself can be chaotic, so that even an exact rewrite's last bit shows."""

    def is_right(model: ir.Model) -> bool:
        return examiner.judge_float32(model).excess <= 1

    if not is_right(prepared.model):
        culprits = preparation.culprits(is_right)
        for sample in () if culprits else examiner.harness.samples:
            examiner.harness.answers.check_layers(sample)  # It raises, naming the source's node.
        names, why = [step.name for step in culprits], "it moved the float32 graph's outputs"
        if culprits and not culprits[-1].is_optional:
            named = Problem(
                "", f"the pass {names[-1]} is needed, and {why}.", "try another --opset"
            )
            return prepared, replace(outcome, problems=[*outcome.problems, named])
    else:  # A device with nothing wider has only one other plan: to round where the source does.
        names = [FOLD_AFFINE] if preparation.profile.rounds_float32 else []
        why = "the weights round better as the source has them"
    if not names:
        return prepared, outcome
    other = preparation.without(names)
    other.notes.extend(f"The pass {name} was left out, since {why}." for name in names)
    second = drafts.settle(other, examiner.planning_from(other.model))
    return (prepared, outcome) if second.problems else (other, second)


def _with_centred_layers(
    prepared: Prepared, outcome: Outcome, drafts: Drafts, examiner: Examiner
) -> Outcome:
    if not (outcome.survey and (model := centred(examiner.harness, outcome.survey, outcome.plan))):
        return outcome
    (folder := drafts.path.with_name(".centred")).mkdir()
    other = replace(drafts, path=folder / drafts.path.name, files=[])
    second = other.settle(replace(prepared, model=model), examiner.planning_from(model))
    if second.problems or (second.plan.narrow_share or 0) <= (outcome.plan.narrow_share or 0):
        return outcome
    drafts.files = other.files
    prepared.notes.append("Convolutions have their inputs centred, so that they round better.")
    return second


def _source_notes(source: Source) -> list[str]:
    repairs = (f"Repaired: {each.cause} ({each.done})." for each in source.repairs[:_MOST_REPAIRS])
    return [*source.notes, *dict.fromkeys(repairs)]


def _too_little_evidence(
    found: Examination | None, options: Options, notes: Sequence[str]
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
