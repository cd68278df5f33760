"""Ordinary inputs that are unlike a sample: silence, padding, no rows, and other sizes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.masks import PENALTY
from onnxfit.graph.scopes import all_graphs
from onnxfit.graph.tensors import Array
from onnxfit.runtimes.session import Feed
from onnxfit.samples.generated.feeds import main_length, past_length
from onnxfit.samples.generated.geometry import Stride, longest_sequence
from onnxfit.samples.generated.recipes import Recipes
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import Text, as_type, fill
from onnxfit.samples.inputs import Extent, InputSpec
from onnxfit.samples.sample import Sample

Sizes = Mapping[Extent, int]

_CONTENT = (Kind.SIGNAL, Kind.IMAGE, Kind.WAVEFORM)
_RECOMPUTED = (Kind.MASK, Kind.LENGTHS, Kind.POSITIONS, Kind.LAST_POSITIONS, Kind.TOTAL_LENGTH)
_SHORT = {Extent.LENGTH: 8, Extent.AUDIO: 4096, Extent.HEIGHT: 64, Extent.WIDTH: 64}
_LONGEST = {Extent.LENGTH: 1024, Extent.AUDIO: 1 << 17, Extent.HEIGHT: 512, Extent.WIDTH: 512}
_BUDGET = 1 << 29
"""The MACs of a larger input, reckoned as one for each weight and position."""
_POSITION = {Extent.LENGTH: 1, Extent.AUDIO: 64, Extent.HEIGHT: 8, Extent.WIDTH: 8}
"""How much of an axis makes one position, in a usual model."""


class Edges:
    """Each edge is a list of samples of one step. The first that the source takes counts."""

    def __init__(self, model: ir.Model, inputs: Sequence[InputSpec], base: Sample) -> None:
        self._model, self._base, self._first = model, base, base.steps()[0]
        self._inputs = [
            spec
            for spec in inputs
            if not spec.is_sequence and np.ndim(self._first.get(spec.name, 0)) == len(spec.axes)
            if spec.name in self._first
        ]

    def of_size(self) -> Iterator[list[Sample]]:
        """A rewrite can go wrong at these, whatever the precision."""
        if self._size(Extent.BATCH):
            yield self._cheaply("an empty batch", dict, rows=0)
        if larger := self._larger():
            label = " by ".join(map(str, larger.values()))
            yield [self._sample(f"a size of {label}", {**larger, Extent.BATCH: 1}, dict)]

    def of_value(self) -> Iterator[list[Sample]]:
        content = [
            s
            for s in self._inputs
            if s.role.kind in _CONTENT and not (s.is_memory or s.dynamic(Extent.PAST))
        ]
        if content:
            yield self._cheaply("zeros", partial(_zeroed, content))
        if scaled := [
            s for s in content if s.role.scale is not None and s.name in self._base.given
        ]:
            yield self._cheaply(
                "the scale that the constants imply", partial(_redrawn, scaled), rows=16
            )
        masks = [spec for spec in self._inputs if spec.role.kind is Kind.MASK and spec.axes]
        rows = 2 if all(spec.dynamic(Extent.BATCH) for spec in masks) else 1
        left = self._cheaply("left padding", partial(_padded, masks, [1 / 3]))
        if masks and rows == 2:
            label = "left padding beside a row of padding"
            yield [*self._cheaply(label, partial(_padded, masks, [1 / 3, 1]), rows), *left]
        elif masks:
            yield left
            yield self._cheaply("a row of padding", partial(_padded, masks, [1]))

    def longer(self, times: int) -> list[Sample]:
        """Return a longer signal, if that is cheap. One shorter than a frame gives no rows."""
        sizes = {e: times * size for e in (Extent.LENGTH, Extent.AUDIO) if (size := self._size(e))}
        is_signal = all(spec.role.kind is not Kind.TOKENS for spec in self._inputs)
        elements = times * sum(np.size(array) for array in self._first.values())
        if not (sizes and is_signal and elements <= _LONGEST[Extent.AUDIO]):
            return []
        return [self._sample(f"{self._base.label}, {times} times as long", sizes, dict)]

    def _cheaply(self, label: str, change: Callable[[Feed], Feed], rows: int = 1) -> list[Sample]:
        """Try a short input first. Some models take only certain sizes."""
        options: list[dict[Extent, int]] = [self._shorter, {}] if self._shorter else [{}]
        return [self._sample(label, {**sizes, Extent.BATCH: rows}, change) for sizes in options]

    def _sample(self, label: str, sizes: Sizes, change: Callable[[Feed], Feed]) -> Sample:
        def steps() -> list[Feed]:
            feed = self._first | _resized(self._inputs, self._first, sizes)
            return [feed | change(feed)]

        return Sample(label, steps)

    def _size(self, extent: Extent) -> int:
        found = (
            np.shape(self._first[s.name])[at] for s in self._inputs for at in s.dynamic(extent)
        )
        return max(found, default=0)

    @cached_property
    def _strides(self) -> Mapping[Extent, Stride]:
        return Recipes(self._model, self._inputs).strides

    @cached_property
    def _shorter(self) -> dict[Extent, int]:
        sizes = {e: self._strides.get(e, Stride()).round(size) for e, size in _SHORT.items()}
        return {extent: size for extent, size in sizes.items() if size < self._size(extent)}

    def _larger(self) -> dict[Extent, int]:
        """Where a run would be dear, the rules on sums and positions have to do."""
        now = {extent: size for extent in _LONGEST if (size := self._size(extent))}
        if not now:
            return {}
        graphs = all_graphs(self._model.graph)
        weights = sum(
            v.const_value.size for g in graphs for v in g.initializers.values() if v.const_value
        )
        positions = math.prod(size / _POSITION[extent] for extent, size in now.items())
        growth = (_BUDGET / max(weights * positions, 1)) ** (1 / len(now))
        shapes = {spec.name: np.shape(self._first[spec.name]) for spec in self._inputs}
        room = (longest_sequence(self._model) or math.inf) - past_length(self._inputs, shapes)
        most = {**_LONGEST, Extent.LENGTH: int(min(_LONGEST[Extent.LENGTH], room))}
        sizes = {
            extent: self._strides.get(extent, Stride()).round(int(min(size * growth, most[extent])))
            for extent, size in now.items()
        }
        return sizes if math.prod(sizes.values()) >= 4 * math.prod(now.values()) else {}


def variants(inputs: Sequence[InputSpec], samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return inputs like the samples, on which every rounding falls anew."""
    bases = [samples[index % len(samples)] for index in range(count)]
    return [
        Sample(f"{base.label}, shifted {index + 1}", partial(_shifted, inputs, base, index))
        for index, base in enumerate(bases)
    ]


def _shifted(inputs: Sequence[InputSpec], base: Sample, seed: int) -> list[Feed]:
    rng = np.random.default_rng(seed)

    def shift(spec: InputSpec, array: Array) -> Array:
        if spec.role.kind is Kind.TOKENS and array.ndim and array.shape[-1] > 3:
            # Special tokens and padding lie at the ends.
            middle = slice(1, max(3, array.shape[-1] * 2 // 3))
            array = array.copy()
            array[..., middle] = rng.permutation(array[..., middle], -1)
        elif spec.role.kind in (Kind.IMAGE, Kind.WAVEFORM) or spec.dynamic(Extent.LENGTH):
            axis = (spec.dynamic(Extent.LENGTH) or [int(np.argmax(array.shape))])[-1]
            array = np.roll(array, 1 + array.shape[axis] * (seed + 1) // 17, axis)
        if spec.dtype.is_floating_point() and spec.role.kind is not Kind.TOKENS:
            # Zeros and whole numbers may be padding, counts or codes.
            array = np.where(array == np.round(array), array, array * (1 - 2.0**-9 * (seed + 1)))
        return as_type(array, spec)

    moving = [s for s in inputs if s.role.kind in (*_CONTENT, Kind.TOKENS) and not s.is_state]
    return [
        step
        | {
            s.name: shift(s, step[s.name])
            for s in moving
            if np.ndim(step.get(s.name, 0)) == len(s.axes) > 0 and np.size(step[s.name])
        }
        for step in base.steps()
    ]


def _zeroed(inputs: Sequence[InputSpec], feed: Feed) -> Feed:
    return {spec.name: np.zeros_like(feed[spec.name]) for spec in inputs}


def _redrawn(inputs: Sequence[InputSpec], feed: Feed) -> Feed:
    rng = np.random.default_rng(0)
    return {spec.name: fill(spec, feed[spec.name].shape, rng, Text(1)) for spec in inputs}


def _padded(masks: Sequence[InputSpec], shares: Sequence[float], feed: Feed) -> Feed:
    """Hide the first of each row's tokens, and show the others."""
    padded = {}
    for spec in masks:
        mask, role = feed[spec.name], spec.role
        # A program's own penalty is as a rule the lowest that there is.
        hidden = np.finfo(mask.dtype).min if role.low <= PENALTY else role.low
        rows = np.resize(shares, len(mask)).reshape(-1, *[1] * (mask.ndim - 1))
        is_hidden = (
            np.arange(mask.shape[-1]) < (rows if mask.ndim > 1 else shares[0]) * mask.shape[-1]
        )
        padded[spec.name] = as_type(
            np.where(is_hidden, hidden, mask if mask.ndim > 2 else role.high) * np.ones(mask.shape),
            spec,
        )
    return padded


def _resized(inputs: Sequence[InputSpec], feed: Feed, sizes: Sizes) -> Feed:
    """Repeat or cut a feed along its dynamic axes."""
    changed = {spec.name: _repeat(spec, feed[spec.name], sizes) for spec in inputs}
    shapes = {name: array.shape for name, array in changed.items()}
    if sizes.keys().isdisjoint((Extent.LENGTH, Extent.AUDIO)):
        return changed
    text = Text(main_length(inputs, shapes), past_length(inputs, shapes))
    for spec in inputs:
        shape = shapes[spec.name]
        if spec.dynamic(Extent.TOTAL):
            shape = (*shape[:-1], text.past + text.length)
        if spec.role.kind in _RECOMPUTED and not spec.is_state:
            changed[spec.name] = fill(spec, shape, np.random.default_rng(0), text)
    return changed


def _repeat(spec: InputSpec, array: Array, sizes: Sizes) -> Array:
    for extent, size in sizes.items():
        for axis in (axis for axis in spec.dynamic(extent) if array.shape[axis]):
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def some_rows(
    inputs: Sequence[InputSpec], base: Sample, share: float, focus: float
) -> list[Sample]:
    """Return about a share of a batch, from around a place between 0 and 1, if that is less."""

    def cut(spec: InputSpec, array: Array) -> Array:
        for axis in spec.dynamic(Extent.BATCH) if np.ndim(array) == len(spec.axes) else ():
            rows = array.shape[axis]
            count = min(max(int(rows * share), 1), rows)
            first = min(max(round(rows * focus - count / 2), 0), rows - count)
            array = array.take(range(first, first + count), axis)
        return array

    def cut_step(step: Feed) -> Feed:
        return {
            s.name: cut(s, step[s.name]) for s in inputs if s.name in step and not s.is_sequence
        }

    whole = base.steps()[0]
    if all(np.size(rows) == np.size(whole[name]) for name, rows in cut_step(whole).items()):
        return []
    label = f"{base.label}, in part"
    return [Sample(label, lambda: [step | cut_step(step) for step in base.steps()], base.given)]
