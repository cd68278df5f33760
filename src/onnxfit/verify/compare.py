"""How far one tensor is from another, in ways that one norm over the whole would hide."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxfit.graph.tensors import Array

CENTRED_SLACK, CHANNEL_SLACK = 5.0, 10.0
"""How many times the tolerance the two sharper measures may be."""

_FAINTEST = 1e-4
"""The least probability that float16 holds with all its digits."""
_SHORTEST_ROW, _SMALLEST_CHANNEL, _STRETCHES = 4, 4, 32


class Check(NamedTuple):
    """One thing that a verdict rests on."""

    name: str
    value: float
    allowed: float
    node: str = ""
    """The decision that it is of, if it is not of an output."""
    places: float = math.inf
    """As in ``Measure``."""
    focus: float | None = None
    """Likewise."""
    is_pooled: bool = False
    """Whether it is of all the samples together."""

    @property
    def excess(self) -> float:
        """The value as a multiple of what is allowed."""
        return 0.0 if self.allowed == math.inf else ratio(self.value, self.allowed)


def worst_excess(checks: Iterable[Check]) -> float:
    return max((check.excess for check in checks), default=0.0)


@dataclass(frozen=True)
class Measure:
    """Relative L2 errors. For integers, ``error`` is the share of elements that differ."""

    error: float = 0.0
    centred: float = 0.0
    """With each row's mean removed, as Softmax would see it."""
    channel: float = 0.0
    """Of the worst channel, so that large ones do not drown small ones."""
    top1: float | None = None
    """The share of rows whose largest element is in the same place."""
    exact: bool = False
    """Whether any difference is a fault."""
    places: float = math.inf
    """Of the tensor's 32 stretches, how many the error is in effect spread over."""
    focus: float | None = None
    """How far into the tensor the worst of them lies, from 0 to 1."""

    def checks(self, tolerance: float, where: str = "") -> list[Check]:
        if self.exact:
            return [Check(f"share of elements that differ{where}", self.error, 0.0)]
        check = partial(Check, focus=self.focus)
        return [
            check(f"error{where}", self.error, tolerance, places=self.places),
            check(f"row-centred error{where}", self.centred, tolerance * CENTRED_SLACK),
            check(f"worst channel's error{where}", self.channel, tolerance * CHANNEL_SLACK),
        ]

    def plain(self) -> Measure:
        """Leave out the measures against a spread, which an input like a blank one lacks."""
        return replace(self, centred=0.0, channel=0.0)

    def excess(self, tolerance: float) -> float:
        return worst_excess(self.checks(tolerance))

    def worst(self, other: Measure) -> Measure:
        agreements = [top1 for top1 in (self.top1, other.top1) if top1 is not None]
        return Measure(
            max(self.error, other.error),
            max(self.centred, other.centred),
            max(self.channel, other.channel),
            min(agreements, default=None),
            self.exact or other.exact,
        )


UNRELATED = Measure(math.inf)


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def measure(actual: Any, expected: Any) -> Measure:
    """Compare tensors, or sequences, maps or optionals of them."""
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return UNRELATED
        return measure(*(np.array([each[key] for key in expected]) for each in (actual, expected)))
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return UNRELATED
        result = Measure()
        for pair in zip(actual, expected, strict=True):
            result = result.worst(measure(*pair))
        return result
    if expected is None or actual is None:
        return Measure() if actual is expected else UNRELATED
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return UNRELATED
    if not is_float(expected):
        return Measure(float(np.mean(actual != expected)) if expected.size else 0.0, exact=True)
    return _measure_floats(actual, expected)


def relative_error(actual: Array, expected: Array) -> float:
    """Return the relative L2 error; infinite if shapes or non-finite elements differ."""
    pair = _finite_parts(actual, expected) if actual.shape == expected.shape else None
    return math.inf if pair is None else ratio(_norm(pair[0] - pair[1]), _norm(pair[1]))


def changed_ids(actual: Any, expected: Any) -> Check:
    """Compare the whole numbers in a tensor of floats. An id that is nearly right is wrong."""
    share = 0.0
    if isinstance(expected, np.ndarray) and np.shape(actual) == expected.shape:
        wanted = expected.astype(np.float64)
        is_whole = np.isfinite(wanted) & (wanted == np.round(wanted))
        if is_whole.any() and not is_whole.all():  # Ids fill a column; a lone one is chance.
            last = is_whole.all(tuple(range(is_whole.ndim - 1)))
            is_whole = np.broadcast_to(last, is_whole.shape) & (np.abs(wanted) > 1)
        share = ratio(int(np.sum(is_whole & (actual != expected))), int(is_whole.sum()))
    return Check("share of ids that differ", share, 0.0)


def _measure_floats(actual: Array, expected: Array) -> Measure:
    if (pair := _finite_parts(actual, expected)) is None:
        return UNRELATED
    actual, expected = pair
    difference, norm = actual - expected, _norm(expected)
    error = ratio(distance := _norm(difference), norm)
    has_rows = expected.ndim > 0 and expected.shape[-1] >= _SHORTEST_ROW and expected.size > 0
    top1 = float(np.mean(actual.argmax(-1) == expected.argmax(-1))) if has_rows else None
    if not 0 < error < math.inf:
        return Measure(error, top1=top1)
    centred = 0.0
    if has_rows:
        # A row that is all but constant cannot be held to more digits than float32 has.
        centred = _centred_norm(difference) / max(_centred_norm(expected), 1e-3 * norm)
    channel = _worst_channel(difference, expected, norm)
    shares = _shares_of_stretches(difference, distance)
    places, focus = float(np.sum(shares**2) ** -1), (int(shares.argmax()) + 0.5) / _STRETCHES
    return Measure(error, centred, channel, top1, places=places, focus=focus)


def _shares_of_stretches(difference: Array, norm: float) -> Array:
    flat = np.ravel(difference)
    length, longer = divmod(flat.size, _STRETCHES)
    cut, scaled = longer * (length + 1), flat / flat.dtype.type(norm)
    parts = (
        scaled[:cut].reshape(longer, length + 1),
        scaled[cut:].reshape(_STRETCHES - longer, length),
    )
    squares = np.concatenate([np.einsum("ij,ij->i", part, part) for part in parts]).astype(float)
    return np.asarray(squares / squares.sum())


def _finite_parts(actual: Array, expected: Array) -> tuple[Array, Array] | None:
    """Return both as floats with zeros for what is not finite, or None if they differ there."""
    dtype = np.float64 if expected.dtype == np.float64 else np.float32
    actual, expected = actual.astype(dtype, copy=False), expected.astype(dtype, copy=False)
    if _norm(actual) + _norm(expected) < 1e18:  # All finite, and squares stay so.
        return actual, expected
    finite = np.isfinite(expected)
    alike = np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
    if not (alike and np.isfinite(actual[finite]).all()):
        return None
    ours, theirs = (np.where(finite, each, 0).astype(np.float64) for each in (actual, expected))
    return ours, theirs


def _worst_channel(difference: Array, expected: Array, norm: float) -> float:
    typical = norm / math.sqrt(expected.size)
    # Near zero a channel is held to an absolute error: that of a score, beside coordinates.
    floor = max(0.1 * min(typical, 1.0), 1e-3 * typical)
    worst = 0.0
    for axis in {1, expected.ndim - 1} if expected.ndim > 1 else ():
        count = expected.size // expected.shape[axis]
        if count >= _SMALLEST_CHANNEL:
            errors, sizes = (
                _channel_squares(each, axis) / count for each in (difference, expected)
            )
            worst = max(worst, math.sqrt(np.max(errors / np.maximum(sizes, floor**2))))
    return worst


def _channel_squares(array: Array, axis: int) -> Array:
    blocks = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    squares: Array = np.einsum("ijk,ijk->j", blocks, blocks)
    return squares.astype(np.float64)


def _centred_norm(array: Array) -> float:
    return _norm(array - array.mean(-1, keepdims=True))


def _norm(array: Array) -> float:
    flat = np.ravel(array)
    with np.errstate(all="ignore"):
        squares = float(np.dot(flat, flat))
        if squares < 1e-25 and flat.dtype != np.float64:  # The squares may have underflowed.
            return _norm(flat.astype(np.float64))
    return math.sqrt(squares)


def ratio(error: float, norm: float) -> float:
    """Divide, where nothing over nothing is no error."""
    return error / norm if norm else math.inf if error else 0.0


def close_call_error(actual: Array, expected: Array) -> float:
    """Confident probabilities hide an error in their logits. The runners-up still show it."""
    is_open = (expected > _FAINTEST) & (expected < 0.9) & (actual > 0)
    shifts = np.log(actual[is_open] / expected[is_open].astype(np.float64))
    return _norm(shifts) / math.sqrt(2 * max(shifts.size, 1))
