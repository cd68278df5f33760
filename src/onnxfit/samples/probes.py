"""Inputs at scales that the graph does not rule out, which only ranges are measured on."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.options import Options
from onnxfit.runtimes.session import Feed
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import as_type
from onnxfit.samples.inputs import InputSpec, read_inputs
from onnxfit.samples.sample import Sample

_FULL_SCALES = {Kind.IMAGE: ("pixels", 255), Kind.WAVEFORM: ("audio", 32768)}
_FAR_POSITION = 8192


def probe_samples(
    model: ir.Model, samples: Sequence[Sample], options: Options, state: Mapping[str, str]
) -> list[Sample]:
    """Return up to three samples of one step, each labelled with what it covers."""
    if not samples:
        return []
    specs = [spec for spec in read_inputs(model, options, state) if not spec.is_sequence]
    base = samples[0]
    made = [spec for spec in specs if not spec.has_default and spec.name not in base.given]
    changes: dict[str, Callable[[Feed], Feed]] = {}
    for kind, (what, scale) in _FULL_SCALES.items():
        small = [
            spec
            for spec in made
            if spec.role.kind is kind and spec.role.high < scale / 2 and not spec.is_state
            if spec.dtype.is_floating_point()
        ]
        if small:
            changes[f"{what} up to {scale}"] = partial(_amplified, small, scale)
    if counters := [spec for spec in made if spec.role.kind is Kind.POSITIONS]:
        last = int(min(_FAR_POSITION, *(spec.role.high for spec in counters)))
        changes[f"positions up to {last}"] = partial(_shifted, counters, last)
    return [Sample(label, partial(_one_step, base, change)) for label, change in changes.items()]


def _one_step(base: Sample, change: Callable[[Feed], Feed]) -> list[Feed]:
    feed = base.steps()[0]
    return [{**feed, **change(feed)}]


def _amplified(specs: Sequence[InputSpec], scale: int, feed: Feed) -> Feed:
    arrays = [(spec, feed[spec.name].astype(np.float32)) for spec in specs]
    return {p.name: as_type(a * (scale / np.abs(a).max(initial=1e-6)), p) for p, a in arrays}


def _shifted(specs: Sequence[InputSpec], last: int, feed: Feed) -> Feed:
    arrays = [(spec, feed[spec.name].astype(np.int64)) for spec in specs]
    return {spec.name: as_type(array + last - array.max(initial=0), spec) for spec, array in arrays}
