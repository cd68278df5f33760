"""When a product of uint8 activations and int8 weights is exact on x86 without VNNI.

There the kernels multiply with ``pmaddubsw``, which adds the products of input channels 2k and
2k+1 in a saturating int16. Activations reach 255 and 255 * 128 < 2**15, so a pair of weights is
safe exactly if its sum is within 128 of zero. Depthwise kernels, and all that have uint8 weights,
widen before they multiply.
"""

from __future__ import annotations

import numpy as np

from onnxfit.graph.tensors import Array

PAIR_LIMIT = 128
ALONE = -1
"""In an order of channels, a place whose weights are all zero."""

_SCREENED_WEIGHTS, _TRIED_PARTNERS = 12, 24  # They keep the search quick for wide layers.


def fits_int8(weights: Array) -> bool:
    return bool(weights.min(initial=0) >= -128 and weights.max(initial=0) <= 127)


def cannot_saturate(channels: Array) -> bool:
    """Say whether int16 weights, with a row for each input channel, are safe in this order."""
    if len(channels) % 2:  # Pairs then straddle the kernel's positions.
        return bool(np.abs(channels).max(initial=0) <= PAIR_LIMIT // 2)
    return bool(np.abs(channels[::2] + channels[1::2]).max(initial=0) <= PAIR_LIMIT)


def safe_order(channels: Array, longest: int) -> list[int] | None:
    """Order the rows in safe pairs, or return None if that takes more places than ``longest``.

    The rows that are hardest to match choose first, and take the hardest partner that fits.
    """
    sizes = np.abs(channels)
    is_heavy = sizes.max(axis=1) > PAIR_LIMIT // 2  # Two rows that are not always fit.
    weight = np.square(sizes, dtype=np.float32).sum(axis=1)
    ranking = np.lexsort((-weight, ~is_heavy))
    rows = channels[ranking]
    columns, free = np.ascontiguousarray(rows.T), np.ones(len(rows), bool)
    order: list[int] = []
    spare = longest - len(rows)
    for row in range(np.count_nonzero(is_heavy)):
        if not free[row]:
            continue
        free[row] = False
        if (partner := _partner(rows, columns, row, free)) is not None:
            free[partner] = False
        elif (spare := spare - 1) < 0:
            return None
        order += [int(ranking[row]), ALONE if partner is None else int(ranking[partner])]
    return [*order, *ranking[free].tolist()] if spare >= 0 else None


def _partner(rows: Array, columns: Array, row: int, free: Array) -> int | None:
    own = rows[row]
    count = min(_SCREENED_WEIGHTS, len(own))
    largest = np.argpartition(np.abs(own), -count)[-count:]
    likely = np.abs(columns[largest] + own[largest, None]).max(axis=0) <= PAIR_LIMIT
    candidates = np.flatnonzero(likely & free)
    # From all over the ranking, since the lightest are the likeliest to fit.
    tried = candidates[:: len(candidates) // _TRIED_PARTNERS + 1]
    fitting = tried[np.abs(rows[tried] + own).max(axis=1) <= PAIR_LIMIT]
    return int(fitting[0]) if len(fitting) else None
