"""Choosing a few varied calls from any number, one call at a time."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

_FIRST, _DRAWN, _FAMILIES = 2, 3, 4
MOST_CALLS = _FIRST + _DRAWN + 2 * (1 + _FAMILIES)
_MARGIN = 1 / 8
"""A new extreme has to pass the old by this share of the span, or every decoding step is one."""
_MOST_MEASURED = 1 << 18
"""Of the elements in a family of inputs."""
_FAMILY = re.compile(r"[._]\d+[._].*")


class Selection:
    """The first calls, the extremes of size and of magnitude, and a few drawn from all the rest."""

    def __init__(self) -> None:
        self.calls = 0
        self._places: dict[object, int] = {}
        """The number of the call that each reason keeps."""
        self._extremes: dict[tuple[int, int], float] = {}
        self._families: dict[str, int] = {}
        self._family_of: dict[str, int] = {}
        self._random = random.Random(0)

    @property
    def kept(self) -> set[int]:
        return set(self._places.values())

    def offer(self, feed: Mapping[str, Any]) -> bool:
        """Count a call, and say whether to keep it. It may take the place of earlier ones."""
        number, self.calls = self.calls, self.calls + 1
        places: list[object] = [*self._new_extremes(feed)]
        if number < _FIRST:
            places.append(("first", number))
        else:
            later = number - _FIRST
            drawn = later if later < _DRAWN else int(self._random.random() * (later + 1))
            places += [("drawn", drawn)] if drawn < _DRAWN else []
        self._places.update(dict.fromkeys(places, number))
        return bool(places)

    def _new_extremes(self, feed: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
        for measure, value in self._measures(feed).items():
            for sign in (1, -1):
                best = self._extremes.get((measure, sign), -math.inf)
                span = best + self._extremes.get((measure, -sign), -best)
                if best == -math.inf or sign * value > best + _MARGIN * span:
                    self._extremes[measure, sign] = sign * value
                    yield measure, sign

    def _measures(self, feed: Mapping[str, Any]) -> dict[int, float]:
        """Return a call's size, and the largest magnitude in each family, such as a cache."""
        families: dict[int, list[Any]] = {}
        size = 0
        for name, array in feed.items():
            size += array.size
            if array.size and array.dtype.kind in "fiu":
                families.setdefault(self._family(name), []).append(array)
        measures = {-1: float(size)}
        for family, arrays in families.items():
            peak = max(_peak(array, _MOST_MEASURED // len(arrays)) for array in arrays)
            if math.isfinite(peak):
                measures[family] = peak
        return measures

    def _family(self, name: str) -> int:
        if name not in self._family_of:
            count = min(len(self._families), _FAMILIES - 1)
            self._family_of[name] = self._families.setdefault(_FAMILY.sub("", name), count)
        return self._family_of[name]


def _peak(array: Any, most: int) -> float:
    some = array.reshape(-1)[:: array.size // most | 1] if array.size > 2 * most else array
    return max(float(some.max()), -float(some.min()))
