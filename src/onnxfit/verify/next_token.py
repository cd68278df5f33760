"""A decoder's logits in the terms of its task."""

from dataclasses import dataclass

import numpy as np

from onnxfit.graph.tensors import Array

_ROWS_AT_ONCE = 16


@dataclass
class NextToken:
    """Totals over every position of every step."""

    count: int = 0
    agreeing: int = 0
    nats: float = 0.0

    @property
    def agreement(self) -> float:
        """The share of positions at which the likeliest token is the source's."""
        return self.agreeing / self.count

    @property
    def divergence(self) -> float:
        """The mean Kullback-Leibler divergence from the source's distribution."""
        return max(self.nats / self.count, 0.0)

    def add(self, got: Array, wanted: Array) -> None:
        ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (got, wanted))
        self.count += len(ours)
        for start in range(0, len(ours), _ROWS_AT_ONCE):
            a, b = (
                each[start : start + _ROWS_AT_ONCE].astype(np.float32) for each in (ours, theirs)
            )
            self.agreeing += int(np.sum(a.argmax(-1) == b.argmax(-1)))
            self.nats += float(np.nan_to_num(_divergences(a, b), nan=np.inf, posinf=np.inf).sum())


def _divergences(ours: Array, theirs: Array) -> Array:
    with np.errstate(all="ignore"):
        # A token that both rule out, by minus infinity, adds nothing.
        ours, theirs = (np.maximum(x - x.max(-1, keepdims=True), -1e4) for x in (ours, theirs))
        weights = np.exp(theirs)
        total, our_total = (x.sum(-1, dtype=np.float64) for x in (weights, np.exp(ours)))
        gap = (weights * (theirs - ours)).sum(-1, dtype=np.float64)
        return np.asarray(gap / total + np.log(our_total / total))
