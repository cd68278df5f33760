"""What converting and checking share: a source's answers, and a target's runtime."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import psutil

from onnxfit.errors import LimitError, MissingRuntimeError
from onnxfit.graph.memory import describe_peak_memory, largest_value
from onnxfit.graph.names import name_of
from onnxfit.importers.onnx_reference import OnnxReference
from onnxfit.importers.source import Source, Workspace
from onnxfit.legalize.ports import ChangedReference, change_ports
from onnxfit.options import Options, by_name
from onnxfit.runtimes.devices import Device, open_device
from onnxfit.targets import Profile
from onnxfit.targets.profile import CPU
from onnxfit.verify.answers import Answers
from onnxfit.verify.harness import Harness
from onnxfit.verify.reference import TOLERANCES
from onnxfit.verify.runnable import has_randomness
from onnxfit.verify.samples import Reserves, gather_samples, pair_state
from onnxfit.verify.standard import Standard, set_standard
from onnxfit.version import __version__

OWN_VERSIONS = {"onnxfit": __version__, "onnx": onnx.__version__, "numpy": np.__version__}
PRECISIONS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": ir.DataType.FLOAT}


def default_tolerance(*narrow_types: ir.DataType | None) -> float:
    """Return the tolerance of the coarsest of these types. None stands for float32."""
    return max(TOLERANCES[(dtype or ir.DataType.FLOAT).numpy().name] for dtype in narrow_types)


def adapt_ports(source: Source, options: Options) -> None:
    """Give a source's ports the layout and the floats that the options ask for."""
    source.changes = change_ports(source.model, options, source.quantization, source.state)
    if source.changes and source.reference:
        source.reference = ChangedReference(source.reference, source.changes)
    if source.changes and source.original:
        change_ports(source.original, options, source.quantization, source.state)


def open_standard(source: Source, workspace: Workspace, tolerance: float) -> Standard:
    """Choose the samples, and get the source's answers to them."""
    assert source.reference is not None
    assert source.original is not None
    options, model = workspace.options, source.model
    options.progress("running the source")
    name, size = largest_value(model)
    if size > max(psutil.virtual_memory().total, options.max_memory or 0):
        raise LimitError(
            f"running the source is past the memory limit: {name!r} alone takes"
            f" {size / 1e9:,.1f} GB, which is more than this machine has (--no-verify runs nothing)"
        )
    state = {**source.state, **pair_state(model, options.state)}
    answers = Answers(source.reference, state, set(source.state.values()), workspace.scratch)
    samples = gather_samples(model, options, state, answers.ask, source.changes)
    outputs = {name_of(port): port for port in model.graph.outputs}
    integers = [name for name, port in outputs.items() if port.dtype and port.dtype.is_integer()]
    harness = Harness(
        workspace.runtime,
        source.original,
        model,
        samples,
        answers,
        state,
        by_name("--tolerance", options.tolerance, outputs),
        max(tolerance, source.least_tolerance),
        {name: source.quantization[name][1] for name in integers if name in source.quantization},
        source.unrunnable,
        has_randomness(model),
    )
    reserves = Reserves(model, options, state, answers.ask, samples)
    standard = set_standard(harness, reserves, workspace.cleanup, is_import=source.format != "onnx")
    if isinstance(source.reference, OnnxReference):
        source.reference.release()
    return standard


def check_unused_globs(model: ir.Model, options: Options) -> None:
    """With nothing to run, a glob that matches nothing is still a mistake."""
    pair_state(model, options.state)
    by_name("--tolerance", options.tolerance, [name_of(port) for port in model.graph.outputs])


def find_device(
    profile: Profile, workspace: Workspace, notes: list[str], *, needed: bool = False
) -> Device | None:
    """Start the target's own runtime. Unless it is ``needed``, its absence only adds a note."""
    options = workspace.options
    is_this_cpu = profile.provider == CPU and options.target_python is None
    if not needed and (profile.runner is None or is_this_cpu or not options.verify):
        return None
    try:
        return open_device(profile, options, workspace.cleanup)
    except MissingRuntimeError as error:
        if needed or options.target_python is not None:
            raise
        notes.append(f"Checked against the profile and the simulation only: {error}.")
        return None


def versions(source: Source, workspace: Workspace, device: Device | None) -> dict[str, str]:
    found = dict(OWN_VERSIONS)
    if source.reference is not None:
        found |= {"onnxruntime": workspace.runtime.version(), **source.reference.versions()}
    return found | (device.versions() if device else {})


def stored_bytes(source: object, paths: list[Path]) -> int | None:
    """Return the size of a source on disk."""
    if not paths and isinstance(source, Path):
        paths = [path for path in (source, *source.rglob("*")) if path.is_file()]
    return sum(path.stat().st_size for path in paths) or None


@contextmanager
def explaining_limits(model: ir.Model) -> Iterator[None]:
    """Add to a time or memory error what the model needs, and how to make it need less."""
    try:
        yield
    except LimitError as error:
        raise LimitError(
            f"{error}. The model's peak activation memory is {describe_peak_memory(model)};"
            " a smaller --shape or --sample-shape needs less."
        ) from None


def precision_name(dtype: ir.DataType | None) -> str:
    return next((name for name, each in PRECISIONS.items() if each == dtype), "keep")


def device_type(profile: Profile) -> ir.DataType | None:
    """Return the type that a target rounds everything to, if it has nothing else."""
    return ir.DataType.FLOAT16 if profile.rounds_float32 else None
