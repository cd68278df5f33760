"""Inputs at the scales and lengths that users may bring, which only ranges are measured on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.scopes import all_graphs
from onnxfit.graph.tensors import Array
from onnxfit.options import Options
from onnxfit.runtimes.session import Feed
from onnxfit.samples.generated.feeds import main_length, past_length
from onnxfit.samples.generated.geometry import longest_sequence
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import Text, as_type, fill
from onnxfit.samples.inputs import Extent, InputSpec, read_inputs
from onnxfit.samples.sample import Sample

_FULL_SCALES = {Kind.IMAGE: ("pixels", 255), Kind.WAVEFORM: ("audio", 32768)}
_LENGTHS = (48, 256)
_MULTIPLICATIONS = 1 << 32  # About a tenth of a second.
_FAR_POSITION = 8192
_RECOMPUTED = (Kind.MASK, Kind.LENGTHS, Kind.POSITIONS, Kind.LAST_POSITIONS, Kind.TOTAL_LENGTH)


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
    if any(port.dynamic(Extent.LENGTH) for port in ports):
        changes |= _lengthening(model, ports, base)
    elif counters := [port for port in made if port.role.kind is Kind.POSITIONS]:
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


def _lengthening(
    model: ir.Model, ports: Sequence[InputSpec], base: Sample
) -> dict[str, Callable[[Feed], Feed]]:
    """Choose a length by its cost: about one multiplication for each weight and token."""
    shapes = {name: np.shape(a) for name, a in base.steps()[0].items() if isinstance(a, np.ndarray)}
    weights = sum(
        value.const_value.size
        for graph in all_graphs(model.graph)
        for value in graph.initializers.values()
        if value.const_value is not None
    )
    length = int(np.clip(_MULTIPLICATIONS // max(weights, 1), *_LENGTHS)) // 16 * 16
    past = past_length(ports, shapes)
    length = min(length, (longest_sequence(model) or length + past) - past)
    sizes = [
        shapes[p.name][at] for p in ports if p.name in shapes for at in p.dynamic(Extent.LENGTH)
    ]
    if not sizes or not 0 < 2 * max(sizes) <= length or not min(sizes):
        return {}
    return {f"length {length}": partial(_lengthened, ports, length)}


def _lengthened(ports: Sequence[InputSpec], length: int, feed: Feed) -> Feed:
    """Repeat the first row of a feed along its lengths."""
    fed = [port for port in ports if feed.get(port.name) is not None]
    longer = {port.name: _repeat(port, feed[port.name], length) for port in fed}
    shapes = {name: array.shape for name, array in longer.items()}
    text = Text(main_length(fed, shapes), past_length(fed, shapes))
    for port in fed:
        shape = shapes[port.name]
        if port.dynamic(Extent.TOTAL):
            shape = (*shape[:-1], text.past + text.length)
        if port.role.kind in _RECOMPUTED and not port.is_state:
            longer[port.name] = fill(port, shape, np.random.default_rng(0), text)
    return longer


def _repeat(port: InputSpec, array: Array, length: int) -> Array:
    if array.ndim == len(port.axes):
        for axis in port.dynamic(Extent.BATCH):
            array = array.take([0], axis)
        for axis in port.dynamic(Extent.LENGTH):
            array = array.take(np.arange(length), axis, mode="wrap")
    return array
