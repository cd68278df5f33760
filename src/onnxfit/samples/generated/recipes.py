"""The shapes and values to try, from the likeliest to the last resort."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from onnxfit.samples.generated.feeds import Recipe
from onnxfit.samples.generated.geometry import Geometry, Stride, read_geometry
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.inputs import Extent, InputSpec

_MOST_BRANCHES = 4
_SPATIAL = (Extent.LENGTH, Extent.AUDIO, Extent.HEIGHT, Extent.WIDTH)
_STRIDED = (Kind.IMAGE, Kind.WAVEFORM, Kind.SIGNAL, Kind.BOUNDED)
_USUAL_SIZES = ((64, 16000, 224, 224), (128, 1024, 256, 256), (512, 48000, 512, 512))
_SOME_PAST = 5


def branches(specs: Sequence[InputSpec], given: Collection[str]) -> list[dict[str, float]]:
    """Return at least one setting of the flags not given, such that each takes all its values."""
    # With state, a merged decoder takes both of its branches within one sample.
    kinds = {Kind.FLAG} if any(p.is_state for p in specs) else {Kind.FLAG, Kind.CACHE_SWITCH}
    flags = {
        spec.name: spec.role.values
        for spec in specs
        if spec.role.kind in kinds and not spec.is_state and spec.name not in given
    }
    turns = range(max(map(len, flags.values()), default=1))
    together = [tuple(values[turn % len(values)] for values in flags.values()) for turn in turns]
    # One If may lie inside another, so add mixed settings while there is room.
    mixed = itertools.islice(itertools.product(*flags.values()), _MOST_BRANCHES)
    chosen = list(dict.fromkeys([*together, *mixed]))[:_MOST_BRANCHES]
    return [dict(zip(flags, values, strict=True)) for values in chosen]


class Recipes:
    """Recipes for one model. Many of those that it yields come to the same inputs."""

    def __init__(self, model: ir.Model, specs: Sequence[InputSpec]) -> None:
        self.model, self.specs = model, specs
        # The strides in a model with tokens belong to its images or to a synthesiser.
        self.strided = {
            spec.name: extents
            for spec in specs
            if spec.role.kind in _STRIDED
            if (extents := [extent for extent in _SPATIAL if spec.dynamic(extent)])
        }

    @cached_property
    def geometry(self) -> Geometry:
        inputs = self.model.graph.inputs
        return read_geometry(self.model, (value for value in inputs if value.name in self.strided))

    @cached_property
    def strides(self) -> dict[Extent, Stride]:
        """The stride that each kind of axis meets, for those that meet any."""
        line, height, width = self.geometry.line, self.geometry.height, self.geometry.width
        every = dict(zip(_SPATIAL, (line, line, height, width), strict=True))
        return {extent: every[extent] for extents in self.strided.values() for extent in extents}

    def candidates(self, flags: Mapping[str, float]) -> Iterator[Recipe]:
        """Yield recipes for a first sample."""
        length, audio, height, width = (self.strides.get(each, Stride()) for each in _SPATIAL)
        # A text recogniser thins out the height more than the width, down to exactly one row.
        rows = height.step if height.step > max(width.step, 8) else height.round(96)
        past = self._past(flags)
        sizes = {
            Extent.BATCH: 1,
            Extent.LENGTH: length.round(12 * min(length.step, 8)),
            Extent.AUDIO: audio.round(4096),
            Extent.HEIGHT: rows,
            Extent.WIDTH: width.round(96),
            Extent.PAST: past,
        }
        likely = Recipe(sizes, flags=flags)
        if self.geometry.exact:
            yield likely.resized(dict.fromkeys(self.strides, self.geometry.exact))
        if window := self._window(flags):
            yield likely.resized({Extent.AUDIO: window})
        yield likely
        shortest = {Extent.LENGTH: length.round(1), Extent.AUDIO: audio.round(1)}
        yield likely.resized({extent: size for extent, size in shortest.items() if size > 1})
        if any(spec.dynamic(Extent.PAST) for spec in self.specs):
            # Some decoders take one token at a time, and some cannot start from an empty past.
            yield likely.resized({Extent.LENGTH: 1})
            yield likely.resized({Extent.PAST: 0 if past else 1})
            yield likely.resized({Extent.LENGTH: 1, Extent.PAST: 0 if past else 1})
        for usual in _USUAL_SIZES:
            yield likely.resized(dict(zip(_SPATIAL, usual, strict=True)))
        for size in (4, 1):  # All alike, for dimensions that have to agree and do not say so.
            yield likely.resized(dict.fromkeys((Extent.BATCH, *_SPATIAL), size))
        for value in (1, 0):
            yield replace(likely, plain=value)

    def variations(self, accepted: Recipe, flags: Mapping[str, float]) -> Iterator[Recipe]:
        """Yield recipes like one that ran, the most different first."""
        if flags != accepted.flags:
            accepted = replace(accepted, flags=flags).resized({Extent.PAST: self._past(flags)})
        longer = {
            extent: self.strides.get(extent, Stride()).round(accepted.sizes[extent] * 3 // 2 + 1)
            for extent in (Extent.LENGTH, Extent.AUDIO, Extent.WIDTH)
            if accepted.sizes[extent] != self.geometry.exact
        }
        if window := self._window(flags):
            longer[Extent.AUDIO] = window
        batch = {Extent.BATCH: accepted.sizes[Extent.BATCH] + 1}
        for change in ({**longer, **batch}, batch, longer, {}):
            yield accepted.resized(change)

    def _window(self, flags: Mapping[str, float]) -> int | None:
        """A streaming model takes one window of audio, which is half as long at half the rate."""
        line = self.strides.get(Extent.AUDIO, Stride())
        if line.step == 1 or not any(spec.is_memory for spec in self.specs):
            return None
        return line.round(1) // 2 if 8000 in flags.values() else line.round(1)

    def _past(self, flags: Mapping[str, float]) -> int:
        """A cache that is fed back starts empty; one that is not has to be filled to be tested."""
        switches = [spec.name for spec in self.specs if spec.role.kind is Kind.CACHE_SWITCH]
        is_read = all(flags.get(name) for name in switches)
        return _SOME_PAST if is_read and not any(spec.is_state for spec in self.specs) else 0
