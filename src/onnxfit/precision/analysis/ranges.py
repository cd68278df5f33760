"""How large values and weights are, and how that sits with a 16-bit type."""

import math
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import SparseTensor, chunks

HEADROOM = 4.0
"""Users' inputs differ from the samples, so a value may only use this part of the range."""


@dataclass(frozen=True)
class Range:
    """A value's extremes, its root mean square, and how many elements it has in a run."""

    low: float
    high: float
    rms: float
    size: float
    observed: bool = True
    """False if it is a guess from the graph and its weights."""

    @property
    def peak(self) -> float:
        """The largest magnitude; infinite if the value holds NaN."""
        return math.inf if math.isnan(self.rms) else max(self.high, -self.low)

    @property
    def is_one_signed(self) -> bool:
        return self.low >= 0 or self.high <= 0


@dataclass(frozen=True)
class FloatLimits:
    """The magnitudes that a 16-bit type holds with all its digits."""

    name: str
    largest: float
    smallest: float
    """The smallest normal number. Devices may flush what is below it to zero."""
    tiniest: float
    step: float
    """The relative error that rounding leaves on average."""
    whole: float
    """Up to here it holds every whole number."""

    @property
    def ceiling(self) -> float:
        return self.largest / HEADROOM

    @property
    def floor(self) -> float:
        return self.smallest * HEADROOM

    @property
    def provable(self) -> float:
        """The largest bound that proves a value in range, with room for the rounding before it."""
        return self.largest * 15 / 16

    def trouble(self, found: Range, *, is_proved: bool = False) -> str | None:
        """Say what is wrong with holding a computed value. One that is proved needs no headroom."""
        if found.peak > self.ceiling and not is_proved:
            verb = "reaches" if found.observed else "may reach"
            return f"is too large for {self.name} (it {verb} {found.peak:.3g})"
        if found.observed and 0 < found.peak < self.floor:
            return f"is too small for {self.name} (at most {found.peak:.1g})"
        return None

    def constant_trouble(self, found: Range) -> str | None:
        """Say what is wrong with storing a constant in this type. It needs no headroom."""
        if found.peak > self.largest:
            return f"is too large for {self.name} ({found.peak:.3g})"
        if 0 < found.peak < (self.smallest if found.size == 1 else self.floor * HEADROOM):
            return f"is too small for {self.name} (at most {found.peak:.1g})"
        return None


@cache
def limits_of(dtype: ir.DataType) -> FloatLimits:
    info = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
    step = float(info.eps) * 0.21  # Half a step, spread evenly, over significands from 1 to 2.
    ends = (info.max, info.smallest_normal, info.smallest_subnormal)
    largest, smallest, tiniest = map(float, ends)
    return FloatLimits(dtype.name.lower(), largest, smallest, tiniest, step, 2 / float(info.eps))


def scan(tensor: ir.TensorProtocol) -> Range:
    """Measure a constant in one streamed pass. An infinity counts as the largest float32."""
    low, high, squares = math.inf, -math.inf, 0.0
    with np.errstate(all="ignore"):
        for chunk in chunks(tensor.values if isinstance(tensor, SparseTensor) else tensor):
            if not math.isfinite(total := float(np.dot(chunk, chunk))):
                chunk = np.nan_to_num(chunk).astype(np.float64)
                total = float(np.dot(chunk, chunk))
            low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
            squares += total
    return Range(low, high, math.sqrt(squares / max(tensor.size, 1)), tensor.size)
