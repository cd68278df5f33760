"""Whether the choices that differ were near ties in the source, and few.

A margin is held against the spread of the values that compete. Their magnitude says nothing: scores
around 16,000 that lie 10 apart are not tied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfit.graph.constants import attribute
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import subgraphs
from onnxfit.graph.tensors import Array
from onnxfit.verify.compare import CENTRED_SLACK, CHANNEL_SLACK, Check, is_float, ratio
from onnxfit.verify.decisions.find import Decision, Kind

MOST_DIFFERING = 0.03
"""The share of a node's choices that near ties may change, unless the tolerance is larger."""

_RUNNERS_UP = 4
_MOST_ROWS_TO_MATCH = 2000
_FLIPS_PER_DEVIATION = 0.56
"""Two scores with a normal error of 1 each change places over this much of their margin."""

Arrays = Sequence[Array]


@dataclass(frozen=True)
class _Run:
    count: int
    differing: int = 0
    margin: float = 0.0
    """The widest among the choices that differ."""
    spread: float = 1.0
    reach: float = 0.0
    """The margin that the error of the operands overturns on average."""
    per_tie: int = 1
    """How many choices a single tie changes."""


@dataclass
class Ties:
    """One decision's choices over all samples."""

    decision: Decision
    tolerance: float
    _runs: list[_Run] = field(default_factory=list)

    def add(self, operands: Arrays, own: Arrays, theirs: Arrays, moved: Arrays | None) -> None:
        """Take the source's operands and choices, and the result's choices and operands."""
        exact, moved = _floats(operands), _floats(operands if moved is None else moved)
        if any(a.shape != b.shape for a, b in zip(exact, moved, strict=True)):
            moved = exact
        with np.errstate(all="ignore"):
            if self.decision.kind is Kind.SELECTION:
                run = self._selection(exact, moved, own, theirs)
            elif np.size(own[0]) != np.size(theirs[0]):
                run = _Run(1, 1, math.inf)
            elif not np.size(own[0]):
                return
            else:
                compare = self._ranking if self.decision.kind is Kind.RANKING else self._elementwise
                run = compare(exact, moved, own[0], np.reshape(theirs[0], own[0].shape))
        self._runs.append(run)

    @property
    def differing(self) -> float:
        return ratio(sum(run.differing for run in self._runs), sum(r.count for r in self._runs))

    def checks(self) -> list[Check]:
        if not (runs := self._runs):
            return []
        where = f"at {self.decision.node.op_type} {self.decision.node.name!r}"
        spread = sum(run.spread for run in runs) / len(runs)
        # One tie among a few choices does not show how often they happen.
        beyond_one = max(sum(run.differing for run in runs) - runs[0].per_tie, 0)
        share = ratio(beyond_one, sum(run.count for run in runs))
        likely = min(ratio(sum(run.reach for run in runs) / len(runs), spread), 1.0)
        margin = ratio(max(run.margin for run in runs), spread)
        most = max(MOST_DIFFERING, self.tolerance)
        found = [
            ("margin of a changed choice", margin, self.tolerance * CHANNEL_SLACK),
            ("share of choices that differ", share, most),
            ("share of choices likely to differ", likely, most),
        ]
        node = name_of(self.decision.node)
        return [Check(f"{name} {where}", a, most, node, is_pooled=True) for name, a, most in found]

    def _ranking(self, exact: Arrays, moved: Arrays, own: Array, theirs: Array) -> _Run:
        node = self.decision.node
        axis = attribute(node, "axis", 0 if node.op_type.startswith("Arg") else -1)
        sign = -1 if node.op_type == "ArgMin" or not attribute(node, "largest", 1) else 1

        if node.op_type == "Hardmax":
            own, theirs = own.argmax(axis), theirs.argmax(axis)

        def rows(array: Array) -> Array:
            array = array if array.ndim == exact[0].ndim else np.expand_dims(array, axis)
            return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

        scores, own, theirs = sign * rows(exact[0]), rows(own), rows(theirs).astype(np.int64)
        (count, width), kept = scores.shape, own.shape[1]
        if theirs.min() < 0 or theirs.max() >= width:
            return _Run(own.size, own.size, math.inf)
        wanted, got = (np.take_along_axis(scores, each, 1) for each in (own, theirs))
        if not attribute(node, "sorted", 1):
            wanted, got = np.sort(wanted), np.sort(got)
        by_rank = self.decision.shows_ranks and attribute(node, "sorted", 1) and kept > 1
        offsets, differing = np.arange(count)[:, None] * width, own != theirs
        if kept > 1 and not by_rank:
            differing = ~np.isin(theirs + offsets, own + offsets)
        some = slice(None, None, count // _MOST_ROWS_TO_MATCH | 1)
        rivals = min(kept + _RUNNERS_UP, width)
        best = np.argpartition(-scores[some], rivals - 1)[:, :rivals]
        ours = np.take_along_axis(scores[some], best, 1)
        # In the tail of a distribution, the j-th gap is about a j-th of the first.
        gaps = np.diff(np.sort(-ours)) * np.arange(1, rivals)
        errors = np.take_along_axis(sign * rows(moved[0])[some], best, 1) - ours
        deviation = _typical(errors.std(1, ddof=1), skip_zeros=False) if width > 1 else 0.0
        return _Run(
            own.size,
            int(differing.sum()),
            _largest(np.where(wanted == got, 0, np.abs(wanted - got))),
            _typical(np.where(np.isfinite(gaps), gaps, 0).sum(1) / max(gaps.shape[1], 1)),
            _FLIPS_PER_DEVIATION * deviation * (kept if by_rank else 1),
            2 if by_rank else 1,
        )

    def _elementwise(self, exact: Arrays, moved: Arrays, own: Array, theirs: Array) -> _Run:
        level, shifted = (each[0] - sum(each[1:]) for each in (exact, moved))
        differs, errors = own != theirs, np.abs(shifted - level)
        if self.decision.kind is Kind.THRESHOLD:
            margins, spread = np.abs(level), _typical(np.abs(level))
            reach = _typical(errors, skip_zeros=False) / 2  # Half of the errors point away.
        else:
            edge = level + (0.5 if self.decision.node.op_type == "Round" else 0)
            # A whole number is meant as it is, however near the next step begins.
            is_tie = (level != np.round(level)) & (np.abs(own.astype(np.float64) - theirs) <= 1)
            margins, spread = np.where(is_tie, np.abs(edge - np.round(edge)), math.inf), 1.0
            reach = _typical(errors, skip_zeros=False)
        return _Run(own.size, int(differs.sum()), _largest(margins[differs]), spread, reach)

    def _selection(self, exact: Arrays, moved: Arrays, own: Arrays, theirs: Arrays) -> _Run:
        """A margin is no wider than what the operands moved by, if that changed the choice."""
        node = self.decision.node
        as_sets = node.op_type in ("NonMaxSuppression", "NonZero", "Unique") or subgraphs(node)
        pairs = [(a, b) for a, b in zip(own, theirs, strict=True) if isinstance(a, np.ndarray)]
        if node.op_type == "NonZero":
            pairs = [(a.T, b.T) for a, b in pairs]
        counts = [
            _unmatched(a, b, self.tolerance) if as_sets else (a.size, int(np.sum(a != b)))
            for a, b in pairs
        ]
        count, differing = max(counts, key=lambda pair: ratio(*pair[::-1]), default=(0, 0))
        shifts = [
            ratio(_largest(np.where(a == b, 0, np.abs(a - b))), _span(a))
            for a, b in zip(exact, moved, strict=True)
        ]
        is_same = all(map(np.array_equal, own, theirs, strict=False))
        return _Run(count, differing, 0.0 if is_same else max(shifts, default=0.0))


def _unmatched(own: Array, theirs: Array, tolerance: float) -> tuple[int, int]:
    """Return how many rows there are, and how many have no near partner, in any order."""
    wanted, got = _rows(own), _rows(theirs)
    if wanted.shape[1] != got.shape[1] or not min(len(wanted), len(got)):
        return (max(len(wanted), len(got)),) * 2
    reach = tolerance * CENTRED_SLACK if is_float(own) else 0.0
    free, matched = np.ones(len(got), bool), 0
    for row in wanted[:_MOST_ROWS_TO_MATCH]:
        distances = np.where(free, np.linalg.norm(got - row, axis=1), np.inf)
        if distances[nearest := int(np.argmin(distances))] <= reach * np.linalg.norm(row):
            free[nearest], matched = False, matched + 1
    count = min(max(len(wanted), len(got)), _MOST_ROWS_TO_MATCH)
    return count, count - matched


def _rows(array: Array) -> Array:
    return array.astype(np.float64).reshape(-1, max(array.shape[-1], 1) if array.ndim > 1 else 1)


def _floats(arrays: Arrays) -> list[Array]:
    return [np.asarray(array, np.float32) for array in arrays]


def _largest(array: Array) -> float:
    """NaN is never a tie."""
    return float(np.nan_to_num(array, nan=math.inf, posinf=math.inf).max(initial=0))


def _typical(array: Array, *, skip_zeros: bool = True) -> float:
    """The median, which a mask's huge values do not move."""
    usable = array[np.isfinite(array) & ((array != 0) | (not skip_zeros))]
    return float(np.median(usable)) if usable.size else 0.0


def _span(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(np.ptp(finite) or np.abs(finite).max()) if finite.size else 0.0
