"""The shapes and values to try, from the likeliest to the last resort."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from onnxfit.verify.samples.feeds import Recipe
from onnxfit.verify.samples.geometry import Geometry, read_geometry
from onnxfit.verify.samples.ports import Extent, Port
from onnxfit.verify.samples.roles import Kind

_MOST_BRANCHES = 4
_SPATIAL = (Extent.LENGTH, Extent.AUDIO, Extent.HEIGHT, Extent.WIDTH)
_STRIDED = (Kind.IMAGE, Kind.WAVEFORM, Kind.SIGNAL, Kind.BOUNDED)
_USUAL_SIZES = ((64, 16000, 224), (128, 1024, 256), (512, 48000, 512))  # Length, audio, picture.
_SOME_PAST = 5


def branches(ports: Sequence[Port], given: Collection[str]) -> list[dict[str, float]]:
    """Return at least one setting of the flags not given, such that each takes all its values."""
    # With state, a merged decoder takes both of its branches within one sample.
    kinds = {Kind.FLAG} if any(p.is_state for p in ports) else {Kind.FLAG, Kind.CACHE_SWITCH}
    flags = {
        port.name: port.role.values
        for port in ports
        if port.role.kind in kinds and not port.is_state and port.name not in given
    }
    turns = range(max(map(len, flags.values()), default=1))
    together = [tuple(values[turn % len(values)] for values in flags.values()) for turn in turns]
    # One If may lie inside another, so add mixed settings while there is room.
    mixed = itertools.islice(itertools.product(*flags.values()), _MOST_BRANCHES)
    chosen = list(dict.fromkeys([*together, *mixed]))[:_MOST_BRANCHES]
    return [dict(zip(flags, values, strict=True)) for values in chosen]


class Recipes:
    """Recipes for one model. Many of those that it yields come to the same inputs."""

    def __init__(self, model: ir.Model, ports: Sequence[Port]) -> None:
        self.model, self.ports = model, ports

    @cached_property
    def geometry(self) -> Geometry:
        # Strides far behind tokens belong to a synthesiser, and say nothing of the tokens' number.
        signals = (
            value
            for value, port in zip(self.model.graph.inputs, self.ports, strict=True)
            if port.dynamic(*_SPATIAL) and port.role.kind in _STRIDED
        )
        return read_geometry(self.model, signals)

    def candidates(self, flags: Mapping[str, float]) -> Iterator[Recipe]:
        """Yield recipes for a first sample."""
        line, height, width = self.geometry.line, self.geometry.height, self.geometry.width
        # A text recogniser thins out the height more than the width, down to exactly one row.
        rows = height.step if height.step > max(width.step, 8) else height.round(96)
        past = self._past(flags)
        sizes = {
            Extent.BATCH: 1,
            Extent.LENGTH: line.round(12 * min(line.step, 8)),
            Extent.AUDIO: line.round(4096),
            Extent.HEIGHT: rows,
            Extent.WIDTH: width.round(96),
            Extent.PAST: past,
        }
        likely = Recipe(sizes, flags=flags)
        if self.geometry.exact:
            yield likely.resized(dict.fromkeys(_SPATIAL, self.geometry.exact))
        if audio := self._window(flags):
            yield likely.resized({Extent.AUDIO: audio})
        yield likely
        if line.round(1) > 1:
            yield likely.resized({Extent.LENGTH: line.round(1), Extent.AUDIO: line.round(1)})
        if any(port.dynamic(Extent.PAST) for port in self.ports):
            # Some decoders take one token at a time, and some cannot start from an empty past.
            yield likely.resized({Extent.LENGTH: 1})
            yield likely.resized({Extent.PAST: 0 if past else 1})
            yield likely.resized({Extent.LENGTH: 1, Extent.PAST: 0 if past else 1})
        for length, audio, side in _USUAL_SIZES:
            yield likely.resized(dict(zip(_SPATIAL, (length, audio, side, side), strict=True)))
        for size in (4, 1):  # All alike, for dimensions that have to agree and do not say so.
            yield likely.resized(dict.fromkeys((Extent.BATCH, *_SPATIAL), size))
        for value in (1, 0):
            yield replace(likely, plain=value)

    def variations(self, accepted: Recipe, flags: Mapping[str, float]) -> Iterator[Recipe]:
        """Yield recipes like one that ran, the most different first."""
        if flags != accepted.flags:
            accepted = replace(accepted, flags=flags).resized({Extent.PAST: self._past(flags)})
        line, width = self.geometry.line, self.geometry.width
        longer = {
            extent: stride.round(accepted.sizes[extent] * 3 // 2 + 1)
            for extent, stride in {
                Extent.LENGTH: line,
                Extent.AUDIO: line,
                Extent.WIDTH: width,
            }.items()
            if accepted.sizes[extent] != self.geometry.exact
        }
        if audio := self._window(flags):
            longer[Extent.AUDIO] = audio
        batch = {Extent.BATCH: accepted.sizes[Extent.BATCH] + 1}
        for change in ({**longer, **batch}, batch, longer, {}):
            yield accepted.resized(change)

    def _window(self, flags: Mapping[str, float]) -> int | None:
        """A streaming model takes one window of audio, which is half as long at half the rate."""
        line = self.geometry.line
        if line.step == 1 or not any(port.is_memory for port in self.ports):
            return None
        return line.round(1) // 2 if 8000 in flags.values() else line.round(1)

    def _past(self, flags: Mapping[str, float]) -> int:
        """A cache that is fed back starts empty; one that is not has to be filled to be tested."""
        switches = [port.name for port in self.ports if port.role.kind is Kind.CACHE_SWITCH]
        is_read = all(flags.get(name) for name in switches)
        return _SOME_PAST if is_read and not any(port.is_state for port in self.ports) else 0
