"""What is known of a value for every input and size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from onnxfit.graph.tensors import Array


@dataclass(frozen=True)
class Ball:
    """Along one axis, ``|x| <= radius * |u| + offset`` for some ``u`` no longer than 1.

    A norm's result lies in one. It bounds the next product far more tightly than intervals do.
    """

    radius: Array
    offset: Array
    axis: int = -1
    """Counted from the end."""


@dataclass(frozen=True)
class Bound:
    """The ends of an interval for each element. They broadcast against the value."""

    low: Array
    high: Array
    ball: Ball | None = None
    sums_to_one: bool = False
    """Whether it is not negative, and its rows add up to 1 at most."""

    @classmethod
    def between(cls, low: float | Array, high: float | Array) -> Bound:
        low, high = np.asarray(low, float), np.asarray(high, float)
        if low.shape != high.shape:
            low, high = np.broadcast_arrays(low, high)
        return cls(low, high)

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    @cached_property
    def peak(self) -> float:
        return float(self.magnitude.max(initial=0))

    @property
    def least(self) -> float:
        """How near to zero an element can be."""
        return float(np.maximum(np.maximum(self.low, -self.high), 0).min(initial=math.inf))

    @property
    def is_magnitude(self) -> bool:
        return bool((self.low >= 0).all())

    def through(self, rising: Callable[[Array], Array]) -> Bound:
        return Bound.between(rising(self.low), rising(self.high))

    def moved(self, move: Callable[[Array], Array]) -> Bound:
        return Bound(move(self.low), move(self.high))

    def merged(self, axes: Iterable[int] | None = None) -> Bound:
        """Forget where along some axes, counted from the end, an element is. None means all."""
        if axes is None:
            return Bound.between(self.low.min(initial=math.inf), self.high.max(initial=-math.inf))
        own = tuple({axis for axis in axes if -self.low.ndim <= axis})
        return Bound(self.low.min(own, keepdims=True), self.high.max(own, keepdims=True))

    def along(self, axis: int) -> Array:
        """Return the magnitudes by their place on one axis, as a vector of its size or of 1."""
        if self.low.ndim <= 1 and axis == -1:
            return self.magnitude.reshape(-1)
        others = (each for each in range(-self.low.ndim, 0) if each != axis)
        return self.merged(others).magnitude.reshape(-1)


UNBOUNDED = Bound.between(-math.inf, math.inf)
ZERO = Bound.between(0, 0)


def union(bounds: Iterable[Bound]) -> Bound:
    lows, highs = zip(*((bound.low, bound.high) for bound in bounds), strict=True)
    return Bound.between(reduce(np.minimum, lows), reduce(np.maximum, highs))


def add(a: Bound, b: Bound) -> Bound:
    total = Bound.between(a.low + b.low, a.high + b.high)
    for ball, other in ((a.ball, b), (b.ball, a)):
        if ball is not None and (shift := _beside(ball, other)) is not None:
            return Bound(total.low, total.high, Ball(ball.radius, ball.offset + shift, ball.axis))
    return total


def multiply(a: Bound, b: Bound) -> Bound:
    # Zero times a finite number of any size is zero.
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    if not math.isfinite(a.peak + b.peak):
        corners = [np.where(np.isnan(each), 0, each) for each in corners]
    total = Bound.between(reduce(np.minimum, corners), reduce(np.maximum, corners))
    for ball, other in ((a.ball, b), (b.ball, a)):
        if ball is not None and (gain := _beside(ball, other)) is not None:
            return Bound(
                total.low, total.high, Ball(ball.radius * gain, ball.offset * gain, ball.axis)
            )
    return total


def negate(a: Bound) -> Bound:
    return Bound(-a.high, -a.low, a.ball)


def absolute(a: Bound) -> Bound:
    return Bound(np.asarray(np.maximum(np.maximum(a.low, -a.high), 0)), a.magnitude, a.ball)


def reciprocal(a: Bound) -> Bound:
    is_one_signed = (a.low > 0) | (a.high < 0)
    low = np.where(is_one_signed | (a.low == 0), 1 / a.high, -math.inf)
    return Bound.between(
        np.where(a.high == 0, -math.inf, low), np.where(is_one_signed, 1 / a.low, math.inf)
    )


def _beside(ball: Ball, other: Bound) -> Array | None:
    """Return another operand's magnitudes along a ball's axis, unless it widens that axis."""
    magnitudes = other.along(ball.axis)
    fits = magnitudes.size in (1, ball.radius.size) and ball.radius.size > 1
    return magnitudes if fits and np.isfinite(magnitudes).all() else None
