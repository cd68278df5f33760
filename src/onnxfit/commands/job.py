"""What converting and checking share: a source's answers, and a target's runtime."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import psutil

from onnxfit.commands.sampling import choose_samples, release
from onnxfit.errors import LimitError
from onnxfit.graph.clone import clone
from onnxfit.graph.floats import PRECISIONS
from onnxfit.graph.memory import describe_peak_memory, largest_value
from onnxfit.graph.names import name_of
from onnxfit.importers.onnx.reference import for_cpu
from onnxfit.importers.source import Source, Workspace
from onnxfit.options import Options, by_name
from onnxfit.passes.draws import fix_draws
from onnxfit.passes.interface import apply_io_changes
from onnxfit.passes.ort_cpu.integer.saturation import saturates_on, unsign_weights
from onnxfit.runtimes.devices import Device
from onnxfit.samples import Reserves, pair_state
from onnxfit.samples.decoder import find_decoder
from onnxfit.samples.inputs import read_inputs
from onnxfit.samples.io_change import IoChange
from onnxfit.targets import Profile
from onnxfit.verify.harness import Harness
from onnxfit.verify.reference import TOLERANCES
from onnxfit.verify.runnable import has_randomness
from onnxfit.verify.standard import Standard, set_standard
from onnxfit.version import __version__

OWN_VERSIONS = {"onnxfit": __version__, "onnx": onnx.__version__, "numpy": np.__version__}


def default_tolerance(*narrow_types: ir.DataType | None) -> float:
    """Return the tolerance of the coarsest of these types. None stands for float32."""
    return max(TOLERANCES[(dtype or ir.DataType.FLOAT).numpy().name] for dtype in narrow_types)


def open_standard(
    source: Source, changes: Mapping[str, IoChange], workspace: Workspace, tolerance: float
) -> Standard:
    """Choose the samples, and get the source's answers through the ``changes`` of its interface."""
    assert source.as_read is not None
    options, model, original = workspace.options, source.model, source.as_read
    if changes:
        apply_io_changes(original := clone(original), changes)
    options.progress("running the source")
    name, size = largest_value(model)
    if size > max(psutil.virtual_memory().total, options.max_memory or 0):
        raise LimitError(
            f"running the source is past the memory limit: {name!r} alone takes"
            f" {size / 1e9:,.1f} GB, which is more than this machine has (--no-verify runs nothing)"
        )
    workspace.cleanup.callback(release, source)  # The runtime may go on to other models.
    samples, answers, state, _ = choose_samples(source, changes, workspace)
    outputs = {name_of(output): output for output in model.graph.outputs}
    integers = [
        name for name, output in outputs.items() if output.dtype and output.dtype.is_integer()
    ]
    decoder = find_decoder(model, read_inputs(model, options, state), state, answers.run_once)
    harness = Harness(
        workspace.runtime,
        for_cpu(original),
        model,
        samples,
        answers,
        state,
        by_name("--tolerance", options.tolerance, outputs),
        max(tolerance, source.least_tolerance),
        {name: source.quantization[name][1] for name in integers if name in source.quantization},
        source.unrunnable,
        fix_draws if has_randomness(model) else None,
        decoder.logits if decoder else None,
        unsign_weights if saturates_on(workspace.runtime, original) else None,
    )
    reserves = Reserves(model, options, state, answers.ask, samples)
    standard = set_standard(harness, reserves, workspace.cleanup, is_import=source.format != "onnx")
    release(source)
    return standard


def check_unused_globs(model: ir.Model, options: Options) -> None:
    """With nothing to run, a glob that matches nothing is still a mistake."""
    pair_state(model, options.state)
    by_name("--tolerance", options.tolerance, [name_of(output) for output in model.graph.outputs])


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


def label(options: Options, profile: Profile) -> str | None:
    """Return what a default name says of the result."""
    return "_".join(filter(None, [_type_label(options, profile), options.weights])) or None


def _type_label(options: Options, profile: Profile) -> str | None:
    if options.precision not in (None, "keep"):
        return options.precision
    if profile.rounds_float32:
        return "fp16"
    stem = profile.name if options.target == profile.name else Path(options.target).stem
    return None if profile.name == "generic" else stem
