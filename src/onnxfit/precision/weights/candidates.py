"""Rounding each weight in each format that it may have."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxfit.graph.tensors import in_parallel
from onnxfit.precision.weights.calibration import stream_moments
from onnxfit.precision.weights.find import Weight
from onnxfit.precision.weights.formats import Format, RoundedTensor
from onnxfit.precision.weights.rounding import Inputs, Moments, round_matrix
from onnxfit.runtimes.session import Feed
from onnxfit.verify.harness import Harness


class Candidate(NamedTuple):
    tensor: RoundedTensor
    size: int
    relative_error: float
    """Of the weight's layer, squared."""


def round_weights(
    formats: Mapping[Weight, Sequence[Format]],
    harness: Harness | None,
    feeds: Sequence[Feed],
    scratch: Path,
    progress: Callable[[str], None],
) -> dict[Weight, list[Candidate]]:
    """The formats go from the fewest bits up. The codes are kept on disk."""
    weights = list(formats)
    found: dict[Weight, list[Candidate]] = {}

    def add(batch: Mapping[Weight, Mapping[str, Moments]]) -> None:
        progress(f"rounding weights: {len(found)} of {len(weights)}")
        alike: dict[tuple[Moments, ...], list[Weight]] = {}
        for weight, moments in batch.items():
            alike.setdefault(tuple(dict.fromkeys(moments.values())), []).append(weight)

        def round_alike(moments: tuple[Moments, ...]) -> None:
            inputs = _inputs(moments)
            for weight in alike[moments]:
                found[weight] = _candidates(weight, formats[weight], inputs, scratch)

        in_parallel(round_alike, list(alike))

    if harness is not None and feeds:
        for batch in stream_moments(harness, weights, feeds):
            add(batch)
    for weight in (each for each in weights if each not in found):
        add({weight: {}})
    return {weight: found[weight] for weight in weights if found[weight]}


def _inputs(moments: Sequence[Moments]) -> Inputs | None:
    stretches = zip(*(each.means() for each in moments if each.count), strict=True)
    means = [sum(parts[1:], parts[0]) / len(parts) for parts in stretches]
    is_usable = all(np.isfinite(mean).all() and mean.any() for mean in means)
    return Inputs(means) if means and is_usable else None


def _candidates(
    weight: Weight,
    formats: Sequence[Format],
    inputs: Inputs | None,
    scratch: Path,
) -> list[Candidate]:
    matrix, found = weight.matrix(), []
    energy = np.einsum("ij,ij->j", matrix, matrix)
    if not np.isfinite(energy).all():
        return []
    signal = float(energy @ inputs.energy if inputs else energy.sum()) or 1.0
    for format in formats:
        # Beside the coarsest format, what a finer one could make up for is lost in the rest.
        rounded, errors = round_matrix(matrix, format, inputs, compensates=format is formats[0])
        tensor = RoundedTensor(rounded, weight.tensor.shape.numpy(), weight.is_turned, scratch)
        size = format.size(weight.rows, weight.depth)
        error = float(errors.sum()) / signal
        found.append(Candidate(tensor, size, error))
    return found
