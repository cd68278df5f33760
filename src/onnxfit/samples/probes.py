"""Inputs at scales that the graph does not rule out, which only ranges are measured on."""

from __future__ import annotations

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
    ports = [port for port in read_inputs(model, options, state) if not port.is_sequence]
    base = samples[0]
    made = [port for port in ports if not port.has_default and port.name not in base.given]
    changes: dict[str, Callable[[Feed], Feed]] = {}
    for kind, (what, scale) in _FULL_SCALES.items():
        small = [
            port
            for port in made
            if port.role.kind is kind and port.role.high < scale / 2 and not port.is_state
            if port.dtype.is_floating_point()
        ]
        if small:
            changes[f"{what} up to {scale}"] = partial(_amplified, small, scale)
    if counters := [port for port in made if port.role.kind is Kind.POSITIONS]:
        last = int(min(_FAR_POSITION, *(port.role.high for port in counters)))
        changes[f"positions up to {last}"] = partial(_shifted, counters, last)
    return [Sample(label, partial(_one_step, base, change)) for label, change in changes.items()]


def _one_step(base: Sample, change: Callable[[Feed], Feed]) -> list[Feed]:
    feed = base.steps()[0]
    return [{**feed, **change(feed)}]


def _amplified(ports: Sequence[InputSpec], scale: int, feed: Feed) -> Feed:
    arrays = [(port, feed[port.name].astype(np.float32)) for port in ports]
    return {p.name: as_type(a * (scale / np.abs(a).max(initial=1e-6)), p) for p, a in arrays}


def _shifted(ports: Sequence[InputSpec], last: int, feed: Feed) -> Feed:
    arrays = [(port, feed[port.name].astype(np.int64)) for port in ports]
    return {port.name: as_type(array + last - array.max(initial=0), port) for port, array in arrays}
