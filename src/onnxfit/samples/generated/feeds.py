"""Whole feeds: the inputs that were not given, and the steps after the first."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfit.errors import InputError
from onnxfit.graph.tensors import Array
from onnxfit.runtimes.session import Feed
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import Shape, Text, as_type, fill
from onnxfit.samples.hints import Hint
from onnxfit.samples.inputs import Extent, InputSpec

STEPS = 4
MOST_ELEMENTS = 1 << 28
"""The largest input that is generated."""

_SEQUENCE_ITEMS = 3
_CONTENT = (Kind.SIGNAL, Kind.IMAGE, Kind.WAVEFORM, Kind.TOKENS, Kind.BOUNDED)
_COUNTERS = (Kind.POSITIONS, Kind.LAST_POSITIONS, Kind.TOTAL_LENGTH)


@dataclass(frozen=True)
class Recipe:
    """All that decides the generated inputs of a sample."""

    sizes: Mapping[Extent, int]
    seed: int = 0
    flags: Mapping[str, float] = field(default_factory=dict)
    plain: int | None = None
    """One value for all integers, for a graph whose demands could not be read."""
    is_padded: bool = True
    """Whether masks hide the ends of some rows."""

    def resized(self, sizes: Mapping[Extent, int]) -> Recipe:
        return replace(self, sizes={**self.sizes, **sizes})


def make_steps(specs: Sequence[InputSpec], recipe: Recipe, given: Feed) -> list[Feed]:
    """Complete the given inputs, and go on for some steps if the model has state."""
    count = STEPS if any(spec.is_state for spec in specs) else 1
    return list(itertools.islice(endless_steps(specs, recipe, given), count))


def first_step(specs: Sequence[InputSpec], recipe: Recipe, given: Feed) -> Feed:
    return next(endless_steps(specs, recipe, given))


def endless_steps(specs: Sequence[InputSpec], recipe: Recipe, given: Feed) -> Iterator[Feed]:
    """Yield the given inputs completed, and then each later step without its state."""
    rng = np.random.default_rng(recipe.seed)
    shapes = choose_shapes(specs, recipe, given)
    text = Text(main_length(specs, shapes), past_length(specs, shapes), recipe.seed % 2 == 1)
    step: Feed = {}
    for spec in specs:
        if spec.name in given:
            step[spec.name] = given[spec.name]
        elif spec.is_sequence:
            items = range(0 if spec.is_state else _SEQUENCE_ITEMS)
            step[spec.name] = [_make(spec, shapes, recipe, rng, text) for _ in items]
        elif not spec.has_default:
            step[spec.name] = _make(spec, shapes, recipe, rng, text)
    stepping = [spec for spec in specs if spec.name in step and not spec.is_state]
    tokens = new_tokens(specs)
    while True:
        yield step
        if tokens is None:
            step = {p.name: _stream(p, step, p.name in given, rng, text) for p in stepping}
        else:
            text = Text(_step_length(tokens, text), text.past + text.length)
            step = {p.name: _decode(p, tokens, step, rng, text) for p in stepping}


def _step_length(tokens: InputSpec, text: Text) -> int:
    """A decoder goes on with one token, but a convolution needs a whole chunk again."""
    is_chunk = any(use.op_type == "Conv" for use in tokens.uses)
    return text.length if is_chunk else tokens.axes[_time_axis(tokens)].declared or 1


def choose_shapes(specs: Sequence[InputSpec], recipe: Recipe, given: Feed) -> dict[str, Shape]:
    """Return each input's shape, agreeing with the given ones by dimension name or meaning."""
    shapes = {name: np.shape(array) for name, array in given.items() if not isinstance(array, list)}
    seen: dict[Extent | str | None, int] = {}
    for spec in specs:
        for axis, size in zip(spec.axes, shapes.get(spec.name, ()), strict=False):
            if axis.declared is None and axis.size in (None, size):
                if not Hint.ENCODER.fits(spec.name) or axis.extent is Extent.BATCH:
                    seen.setdefault(axis.extent, size)  # A decoder's text has its own length.
                seen.setdefault(axis.name if axis.extent is not Extent.TOTAL else None, size)
    sizes: dict[Extent | str | None, int] = {Extent.TOTAL: 0}
    sizes.update(recipe.sizes.items())
    sizes.update(seen)
    for spec in specs:
        shapes.setdefault(
            spec.name,
            tuple(
                a.size if a.size is not None else sizes.get(a.name or a.extent, sizes[a.extent])
                for a in spec.axes
            ),
        )
    total = past_length(specs, shapes) + main_length(specs, shapes)
    for spec in specs:
        if spec.name not in given and spec.dynamic(Extent.TOTAL):
            shapes[spec.name] = (*shapes[spec.name][:-1], total)
    return shapes


def past_length(specs: Sequence[InputSpec], shapes: Mapping[str, Shape]) -> int:
    """Return how many tokens a cache holds."""
    for spec in specs:
        for axis, size in zip(spec.axes, shapes.get(spec.name, ()), strict=False):
            if axis.extent is Extent.PAST:
                return size
    return 0


def new_tokens(specs: Sequence[InputSpec]) -> InputSpec | None:
    """Return the input that brings a decoder its new tokens, or None if the model is no decoder."""
    cached = any(axis.extent is Extent.PAST for spec in specs for axis in spec.axes)
    if not cached and not any(spec.role.kind is Kind.POSITIONS for spec in specs):
        return None
    candidates = [
        spec
        for spec in specs
        if spec.role.kind in (Kind.TOKENS, Kind.SIGNAL) and spec.axes and not spec.is_state
        if not spec.has_default and not spec.dynamic(Extent.PAST)
    ]

    def likeness(spec: InputSpec) -> tuple[bool, ...]:
        name = spec.name
        return (
            not Hint.ENCODER.fits(name),
            spec.role.kind is Kind.TOKENS,
            Hint.DECODER.fits(name),
            Hint.EMBEDDINGS.fits(name),
        )

    return max(candidates, key=likeness, default=None)


def _time_axis(spec: InputSpec) -> int:
    """Return the axis along which an input's sequence runs."""
    free = [at for at, axis in enumerate(spec.axes) if axis.declared is None]
    timed = [at for at in free if spec.axes[at].extent in (Extent.LENGTH, Extent.AUDIO)]
    return timed[0] if timed else min(1, len(spec.axes) - 1)


def main_length(specs: Sequence[InputSpec], shapes: Mapping[str, Shape]) -> int:
    """Return the length of the model's main sequence."""
    signals = [p for p in specs if p.role.kind in _CONTENT and p.axes and not p.has_default]
    main = new_tokens(specs) or max(
        signals,
        key=lambda p: (
            not p.is_state,
            bool(p.dynamic(Extent.LENGTH, Extent.AUDIO)),
            len(p.axes) > 1,
        ),
        default=None,
    )
    if main is None or len(shapes[main.name]) != len(main.axes):
        return 1
    axis = _time_axis(main)
    return 1 if main.axes[axis].extent is Extent.BATCH and axis == 0 else shapes[main.name][axis]


def _make(
    spec: InputSpec,
    shapes: Mapping[str, Shape],
    recipe: Recipe,
    rng: np.random.Generator,
    text: Text,
) -> Array:
    shape = shapes[spec.name]
    if math.prod(shape) > MOST_ELEMENTS:
        raise InputError(
            f"the input {spec.name!r} would have the shape {list(shape)}, which is more than the "
            f"{MOST_ELEMENTS:,} elements that are generated; pass --data or --no-verify"
        )
    if spec.name in recipe.flags:
        return as_type(np.full(shape, recipe.flags[spec.name]), spec)
    if spec.is_state:
        return as_type(np.zeros(shape, np.int8), spec)
    if recipe.plain is not None and spec.dtype.is_integer():
        return as_type(np.full(shape, recipe.plain), spec)
    if spec.role.kind is Kind.MASK and not _covers_past(spec):
        text = replace(text, past=0)
    if spec.role.kind is Kind.MASK and len(shape) > 1 and not recipe.is_padded:
        row = fill(spec, (1, *shape[1:]), rng, replace(text, is_variant=False))
        return row.repeat(shape[0], 0)
    return fill(spec, shape, rng, text)


def _covers_past(spec: InputSpec) -> bool:
    return bool(spec.axes) and spec.axes[-1].extent is Extent.TOTAL


def _stream(
    spec: InputSpec, before: Feed, given: bool, rng: np.random.Generator, text: Text
) -> Array:
    """Return the next input of a model whose state has a fixed size."""
    array: Array = before[spec.name]
    if spec.role.kind not in _CONTENT or spec.is_sequence:
        return array
    if spec.role.kind is Kind.BOUNDED and array.size <= 4:  # A setting, not a signal.
        return array
    if not given:
        return fill(spec, array.shape, rng, text)
    # The user's own signal from another starting point: generated ones may be at another scale.
    if not array.size or not array.ndim:
        return array
    axis = int(np.argmax(array.shape))
    return np.roll(array, array.shape[axis] // STEPS + 1, axis)


def _decode(
    spec: InputSpec, tokens: InputSpec, before: Feed, rng: np.random.Generator, text: Text
) -> Array:
    """Return the next input of a decoder. What came from an encoder stays."""
    array: Array = before[spec.name]
    kind = spec.role.kind
    if kind is Kind.CACHE_SWITCH:
        return np.ones_like(array)
    if kind is Kind.MASK and _covers_past(spec):
        return _grow_mask(spec, array, text)
    if spec is not tokens and kind not in (*_COUNTERS, Kind.SEGMENTS):
        return array
    if kind in (Kind.LAST_POSITIONS, Kind.TOTAL_LENGTH):
        return fill(spec, array.shape, rng, text)
    shape = list(array.shape)
    if shape and spec.ranked:
        axis = spec.axes[at := _time_axis(spec)]
        if axis.declared is None and axis.extent is not Extent.BATCH:
            shape[at] = text.length
    if kind is Kind.POSITIONS and array.ndim and array.size:
        following = array.max(-1, keepdims=True) + 1 + np.arange(shape[-1])
        return as_type(np.minimum(following, spec.role.high), spec)
    return fill(spec, tuple(shape), rng, text)


def _grow_mask(spec: InputSpec, mask: Array, text: Text) -> Array:
    if spec.axes[-1].declared is not None:
        return mask
    if mask.ndim > 2:  # Queries by keys: the new token sees what the last one saw.
        mask = np.repeat(mask[..., -1:, :], spec.axes[-2].declared or text.length, -2)
    new = as_type(np.full((*mask.shape[:-1], text.length), spec.role.high), spec)
    return np.concatenate([mask, new], -1)
