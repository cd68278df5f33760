"""Rounding a matrix so that its layer's results move least, and not its own numbers.

Each column's error is made up for by the columns after it, as far as their inputs go together.
That is GPTQ, in the form that needs one Cholesky factor and no inverse.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxfit.graph.tensors import Array
from onnxfit.precision.weights.formats import Format, Rounded, spread

STRETCH = 2048
"""Errors are made up for within so many columns, so that time grows as the weights do."""

_BATCH = 32
_CHUNK = 1 << 16
"""Elements that stay in the processor's cache while their scales are tried."""
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.83, 0.77)
"""Fractions of a block's range to try. Clipping its extremes can buy finer steps for the rest."""
_TRUST, _UNSEEN = 0.98, 0.1
"""In a likeness of two inputs; and the energy, beside a strong one's, that each may gain."""


class Moments:
    """The mean products of a layer's inputs, for each stretch of them."""

    def __init__(self, depth: int) -> None:
        self._stretches = [slice(start, start + STRETCH) for start in range(0, depth, STRETCH)]
        sizes = (len(range(depth)[each]) for each in self._stretches)
        self._sums, self.count = [np.zeros((size, size), np.float32) for size in sizes], 0

    def add(self, rows: Array) -> None:
        rows = rows[np.isfinite(rows).all(1)]
        self.count += len(rows)
        for total, stretch in zip(self._sums, self._stretches, strict=True):
            total += rows[:, stretch].T @ rows[:, stretch]

    def means(self) -> Iterator[Array]:
        """Few rows show likenesses by chance, and an input that slept through them may wake."""
        for total in self._sums:
            mean = total / np.float32(max(self.count, 1))
            energy, doubt = mean.diagonal().copy(), len(total) / (4 * self.count + len(total))
            mean *= np.float32((1 - doubt) * _TRUST)
            np.fill_diagonal(mean, energy + max(doubt**2, _UNSEEN) * np.quantile(energy, 0.9))
            yield mean


class Inputs:
    """What a matrix is multiplied by, in the form that rounding needs."""

    def __init__(self, means: Sequence[Array]) -> None:
        self.energy = np.concatenate([mean.diagonal() for mean in means])
        self.factors = [_factor(mean) for mean in means]
        self.left_over = np.concatenate([own for _, _, own in self.factors])
        """What each input carries that the later ones do not."""


def _factor(mean: Array) -> tuple[Array, Array, Array]:
    """Return the columns' order, how much of each error goes to each later one, and the rest."""
    order = np.argsort(mean.diagonal(), kind="stable")  # Backwards: the strongest go first.
    lower = np.linalg.cholesky(mean[np.ix_(order, order)] + 1e-30 * np.eye(len(order)))
    own = np.empty(len(order), np.float32)
    own[order] = lower.diagonal() ** 2
    shares = (lower / lower.diagonal())[::-1, ::-1].T
    return order[::-1], np.ascontiguousarray(shares, np.float32), own


def round_matrix(
    matrix: Array, format: Format, inputs: Inputs | None, *, compensates: bool
) -> tuple[Rounded, Array]:
    """Return the codes, and the mean squared error that they give each row's result."""
    rows, depth = matrix.shape
    energy = np.ones(depth, np.float32) if inputs is None else inputs.energy
    weights = inputs.left_over if inputs and compensates else energy
    blocks = -(-depth // format.width(depth))
    rounded = Rounded(
        format,
        np.empty((rows, depth), np.uint8),
        np.empty((rows, blocks), np.float32),
        np.empty((rows, blocks), np.uint8),
    )
    errors, step = np.zeros(rows, np.float32), max(_CHUNK // depth, 1)
    for start in range(0, rows, step):
        some = slice(start, start + step)
        part = np.ascontiguousarray(matrix[some])
        rounded.scales[some], rounded.zeros[some] = _grid(part, format, weights)
        if not (inputs and compensates):
            errors[some] = _nearest(part, rounded.rows(some)) @ energy
    if inputs and compensates:
        for start in range(0, rows, 2 * STRETCH):
            some = slice(start, start + 2 * STRETCH)
            errors[some] = _compensated(matrix[some], rounded.rows(some), inputs)
    return rounded, errors


def _grid(part: Array, format: Format, weights: Array) -> tuple[Array, Array]:
    """Return each block's scale and zero: those that keep its strongest inputs' weights best."""
    (rows, depth), top = part.shape, 2 * format.middle - 1
    width = format.width(depth)
    spare = -depth % width
    # With a block down each column, numpy's loops run along the many blocks.
    blocks = np.pad(part, ((0, 0), (0, spare))) if spare else part
    blocks = np.ascontiguousarray(blocks.reshape(rows, -1, width).transpose(2, 1, 0))
    weights = np.pad(weights / (weights.max() or 1), (0, spare)).reshape(-1, width).T
    low, high = np.minimum(blocks.min(0), 0), np.maximum(blocks.max(0), 0)
    if format.has_zero_point:
        full = (high - low) / top
        zeros = np.rint(-low / np.maximum(full, 1e-30))
    else:
        full = np.maximum(high, -low) / (format.middle - 1)
        zeros = np.full_like(full, format.middle)
    best, least = _storable(full, format), np.full_like(full, np.inf)
    for shrink in _SHRINKS if format.bits < 8 else ():
        scales = _storable(full * shrink, format)
        exact = blocks / scales
        exact += zeros
        exact -= np.clip(np.rint(exact), 0, top)
        exact *= exact
        error = np.einsum("wbr,wb->br", exact, weights) * np.square(scales / best.max())
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return best.T, zeros.T


def _storable(scales: Array, format: Format) -> Array:
    """A device may flush a scale below the normal numbers, and its whole block with it."""
    limits = np.finfo(format.scale_type.numpy())
    stored: Array = np.clip(scales, max(limits.tiny, 1e-20), limits.max).astype(limits.dtype)
    return stored.astype(np.float32)


def _nearest(part: Array, rounded: Rounded) -> Array:
    """Fill in the codes, and return the squared errors."""
    format, depth = rounded.format, part.shape[1]
    scales, zeros = (spread(each, format, depth) for each in (rounded.scales, rounded.zeros))
    rounded.codes[:] = np.clip(np.rint(part / scales) + zeros, 0, 2 * format.middle - 1)
    squares: Array = np.square(part - rounded.real())
    return squares


def _compensated(part: Array, rounded: Rounded, inputs: Inputs) -> Array:
    """Fill in the codes a column at a time, and return each row's error."""
    (rows, depth), top = part.shape, 2 * rounded.format.middle - 1
    width, total = rounded.format.width(depth), np.zeros(rows, np.float32)
    scales, zeros = (np.array(a.T, np.float32, order="C") for a in (rounded.scales, rounded.zeros))
    lows, highs = -zeros, top - zeros
    for offset, (order, shares, _) in zip(range(0, depth, STRETCH), inputs.factors, strict=True):
        columns = order + offset
        errors = np.ascontiguousarray(part.T[columns])  # Each starts as the weights themselves.
        steps, blocks = np.empty_like(errors), columns // width
        for start in range(0, len(order), _BATCH):
            batch = slice(start, start + _BATCH)
            wanted = errors[batch] + shares[batch, :start] @ errors[:start]
            for at, (aim, block) in enumerate(zip(wanted, blocks[batch], strict=True), start):
                aim += shares[at, start:at] @ errors[start:at]
                step = np.rint(aim / scales[block], out=steps[at])
                np.minimum(np.maximum(step, lows[block], out=step), highs[block], out=step)
                errors[at] -= step * scales[block]
            misses = wanted - steps[batch] * scales[blocks[batch]]
            total += inputs.left_over[columns[batch]] @ np.square(misses)
        codes = (steps + zeros[blocks]).astype(np.uint8)
        rounded.codes[:, offset : offset + STRETCH] = codes[np.argsort(order)].T
    return total
