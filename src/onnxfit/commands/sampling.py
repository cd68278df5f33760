"""Choosing a source's samples with all that surrounds it, and getting its answers to them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnxfit.errors import InputError, OnnxfitError, VerificationError
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.importers import read_source
from onnxfit.importers.onnx.reference import OnnxReference
from onnxfit.importers.source import Source, Workspace
from onnxfit.options import Options, SharedGlob
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Context, Sample, gather_samples, pair_state
from onnxfit.samples.decoder import find_decoder
from onnxfit.samples.given.conform import Given
from onnxfit.samples.given.processors import Processors
from onnxfit.samples.handover import handed_on, may_feed, takes_over
from onnxfit.samples.inputs import read_inputs
from onnxfit.samples.io_change import IoChange
from onnxfit.samples.state import usable_cache
from onnxfit.verify.answers import Answers
from onnxfit.verify.harness import Harness
from onnxfit.verify.reference import ChangedReference, Expected

_BEFORE = (("decoder_with_past", "decoder"), ("decoder(_model)?(_merged)?", r"encoder\1"))
"""From a model's file name to that of the model that feeds it."""


@dataclass(frozen=True)
class Shared:
    """What the models of one command have in common. It outlasts each one's job."""

    workspace: Workspace
    handed: dict[Path, list[Given]] = field(default_factory=dict)
    """What each model hands on to the next, as an encoder does to three forms of its decoder."""


@dataclass(frozen=True)
class Job(Workspace):
    """A workspace that knows where its model lies."""

    context: Context
    shared: Shared


def open_job(workspace: Workspace, models: Sequence[Path]) -> Job:
    """``models`` are the files that it reads, the source first."""
    processors = Processors(workspace.options.limits, workspace.cleanup)
    return Job(**vars(workspace), context=Context(models, processors), shared=Shared(workspace))


class Chosen(NamedTuple):
    samples: list[Sample]
    answers: Answers
    state: Mapping[str, str]
    context: Context
    """For drawing more samples of the same kind."""


def choose_samples(source: Source, changes: Mapping[str, IoChange], workspace: Workspace) -> Chosen:
    """What the user should know about the choice goes into the source's notes."""
    assert source.reference is not None
    model, options = source.model, workspace.options
    reference = ChangedReference(source.reference, changes) if changes else source.reference
    surroundings = Context()
    if isinstance(workspace, Job):
        surroundings = replace(workspace.context, upstream=partial(_upstream, source, workspace))

    def choose(state: Mapping[str, str]) -> Chosen:
        answers = Answers(reference, state, set(source.state.values()), workspace.scratch)
        # State that the source keeps to itself cannot be carried from one run to the next.
        context = replace(surroundings, run=None if source.state else answers.run_once)
        samples = gather_samples(model, options, state, answers.ask, changes, context)
        if not context.shares_data:
            source.notes.extend(context.ledger.settle())
        elif options.data and all(sample.generated for sample in samples):
            source.notes.append("Nothing in --data is for this model.")
        return Chosen(samples, answers, state, context)

    named = pair_state(model, options.state)
    cache = {} if named else usable_cache(model)
    try:
        return choose({**source.state, **named, **cache})
    except InputError, VerificationError:
        if not cache:
            raise
    # Names are only a guess: some models want their cache cut or shifted between steps.
    chosen = choose(source.state)
    source.notes.append("The source refused its own cache, so each sample ran for one step.")
    return chosen


def own_text(
    harness: Harness, workspace: Workspace, rows: int, length: int, seed: int
) -> Iterator[Feed]:
    """Yield feeds with an empty cache that hold ``rows`` texts which the source has written.

    There are none if the source is no decoder. The same seed gives the same feeds.
    """
    model, state = harness.baseline, harness.state
    specs = read_inputs(model, workspace.options, state)
    files = workspace.context.models if isinstance(workspace, Job) else ()
    if decoder := find_decoder(model, specs, state, harness.answers.run_once, files):
        yield from decoder.text(rows, length, seed)


def _upstream(source: Source, job: Job) -> list[Given]:
    """A model that is converted alone runs its neighbour only for the user's samples."""
    if not (job.context.shares_data or job.options.data):
        return []
    if source.format != "onnx" or (before := _model_before(job.context.models)) is None:
        return []
    try:
        if before not in job.shared.handed:
            if not may_feed(read_onnx(before).model, source.model):
                return []
            job.options.progress(f"running {before.name}")
            job.shared.handed[before] = _run_before(before, job)
    except OnnxfitError as error:
        source.notes.append(f"{before.name} did not feed it: {str(error).splitlines()[0]}.")
        return []
    return takes_over(source.model, job.shared.handed[before])


def _model_before(models: Sequence[Path]) -> Path | None:
    for path in models:
        for pattern, replacement in _BEFORE:
            name, is_such = re.subn(pattern, replacement, path.name)
            if is_such and path.with_name(name).is_file():
                return path.with_name(name)
    return None


def _run_before(path: Path, job: Job) -> list[Given]:
    asked = job.options
    options = Options(
        data=asked.data,
        image=asked.image,
        sample_shape={SharedGlob(glob): sizes for glob, sizes in asked.sample_shape.items()},
        progress=asked.progress,
    )
    lasting = job.shared.workspace
    context = replace(job.context, models=[path], shares_data=True)
    workspace = replace(
        job, options=options, scratch=lasting.scratch, cleanup=lasting.cleanup, context=context
    )
    source = read_source(path, workspace)
    try:
        samples, answers, _, _ = choose_samples(source, {}, workspace)
    finally:
        release(source)

    def load(sample: Sample) -> Feed:
        return answers[sample].steps[0]

    givens = []
    for sample in samples:
        arrays = handed_on(sample.steps()[0], answers[sample].steps[0])
        answers[sample] = Expected([arrays])
        label = f"{sample.label}, through {path.name}"
        givens.append(
            Given(label, frozenset(arrays), partial(load, sample), None, sample.generated)
        )
    return givens


def release(source: Source) -> None:
    """Free the source's sessions. They load again if they are needed."""
    if isinstance(source.reference, OnnxReference):
        source.reference.release()
