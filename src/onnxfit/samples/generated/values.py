"""Filling one input of a known shape."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array
from onnxfit.samples.generated.roles import Kind, channel_axis
from onnxfit.samples.generated.signals import photograph, waveform
from onnxfit.samples.inputs import InputSpec

Shape = tuple[int, ...]

_WORDS = ("the", "model", "gives", "one", "answer", "for", "each", "row", "of", "text")
_FIRST_WORD = 1000
_COMMON_TOKENS = 8000  # Vocabularies put common tokens first, and end in untrained ones.


@dataclass(frozen=True)
class Text:
    """Where in a sequence the inputs of one step stand."""

    length: int
    past: int = 0
    is_variant: bool = False
    """Set in every other sample, which pads even a lone row and centres its pixels."""

    def content(self, rows: int, size: int) -> Array:
        """Return how much of each row is not padding. Masks and lengths agree through this."""
        shortened = np.arange(rows) if rows > 1 else np.full(rows, int(self.is_variant))
        return np.asarray(size - (shortened % 3) * (size // 4))


def fill(spec: InputSpec, shape: Shape, rng: np.random.Generator, text: Text) -> Array:
    """Return values for an input, in its type."""
    if spec.role.kind is Kind.TEXT:
        return np.array(rng.choice(_WORDS, shape).tolist(), object).reshape(shape)
    return as_type(_numbers(spec, shape, rng, text) if math.prod(shape) else np.zeros(shape), spec)


def as_type(numbers: Array | float, spec: InputSpec) -> Array:
    array = np.asarray(numbers)
    if spec.dtype == ir.DataType.STRING:
        return array.astype(str).astype(object)
    if array.dtype.kind == "f" and (spec.dtype.is_integer() or spec.dtype == ir.DataType.BOOL):
        array = np.asarray(np.rint(array)).astype(np.int64)
    return np.asarray(array.astype(spec.dtype.numpy()), order="C")


def _numbers(spec: InputSpec, shape: Shape, rng: np.random.Generator, text: Text) -> Array:
    role = spec.role
    match role.kind:
        case Kind.SIGNAL:
            mean, deviation = role.scale or (0, role.high)
            return np.asarray(mean + deviation * rng.standard_normal(shape, np.float32))
        case Kind.IMAGE:
            low = -role.high if role.may_be_centred and text.is_variant else role.low
            return low + (role.high - low) * _pictures(spec, shape, rng)
        case Kind.WAVEFORM:
            return role.high * _sounds(shape, rng)
        case Kind.TOKENS:
            return role.low + _tokens(shape, int(role.high - role.low) + 1, rng)
        case Kind.SEGMENTS:
            later = _columns(shape) * 2 > (shape[-1] if shape else 1)
            return np.asarray(np.minimum(role.low + later, role.high))
        case Kind.POSITIONS:
            steps = np.arange(shape[0]).reshape(shape) if _is_column(spec) else _columns(shape)
            return np.asarray(np.minimum(role.low + text.past + steps, role.high))
        case Kind.MASK:
            return np.where(_visible(shape, text), role.high, role.low)
        case Kind.LENGTHS:
            size = text.length if math.isinf(role.high) else int(role.high)
            return text.content(math.prod(shape), size).reshape(shape)
        case Kind.LAST_POSITIONS:
            return np.full(shape, text.past + text.length - 1)
        case Kind.TOTAL_LENGTH:
            return np.full(shape, text.past + text.length)
        case Kind.SETTING | Kind.FLAG | Kind.CACHE_SWITCH:
            return np.resize(role.values, shape)
        case _:
            return np.asarray(rng.uniform(role.low, role.high, shape))


def _columns(shape: Shape) -> Array:
    return np.broadcast_to(np.arange(shape[-1]), shape) if shape else np.array(0)


def _is_column(spec: InputSpec) -> bool:
    sizes = [axis.declared for axis in spec.axes]
    return len(sizes) == 2 and sizes[1] == 1 and (sizes[0] or 0) > 4


def _tokens(shape: Shape, rows: int, rng: np.random.Generator) -> Array:
    if rows > _COMMON_TOKENS:
        # Punctuation and special tokens lie in the first rows, and draw the largest activations.
        marks = np.exp(rng.uniform(0, np.log(_FIRST_WORD), shape)).astype(np.int64)
        words = rng.integers(_FIRST_WORD, _COMMON_TOKENS, shape)
        return np.where(rng.random(shape) < 1 / 3, marks, words)
    # Without repeats while the table lasts, since a scatter to one place twice has no one answer.
    return np.resize(rng.permutation(rows), shape)


def _visible(shape: Shape, text: Text) -> Array:
    if not shape:
        return np.array(True)
    rows = shape[0] if len(shape) > 1 else 1
    fresh = max(shape[-1] - text.past, 0)
    content = (shape[-1] - fresh + text.content(rows, fresh)).reshape(-1, *[1] * (len(shape) - 1))
    visible = _columns(shape) < content
    if len(shape) > 2 and shape[-2] == fresh:  # Queries by keys: no token sees a later one.
        visible = visible & np.tri(fresh, shape[-1], shape[-1] - fresh, dtype=bool)
    return np.asarray(visible)


def _pictures(spec: InputSpec, shape: Shape, rng: np.random.Generator) -> Array:
    colours = channel_axis([axis.size for axis in spec.axes]) or 0
    planes = np.moveaxis(np.empty(shape, np.float32), colours, -3)
    for index in np.ndindex(planes.shape[:-3]):
        planes[index] = photograph(rng, *planes.shape[-3:])
    return np.moveaxis(planes, -3, colours)


def _sounds(shape: Shape, rng: np.random.Generator) -> Array:
    time = int(np.argmax(shape))
    rows = np.moveaxis(np.empty(shape, np.float32), time, -1)
    for index in np.ndindex(rows.shape[:-1]):
        rows[index] = waveform(rng, shape[time])
    return np.moveaxis(rows, -1, time)
