"""Choosing the samples of a job."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.scopes import fed_inputs
from onnxfit.graph.shapes import dims
from onnxfit.options import Options
from onnxfit.verify.samples.sample import Sample


def gather_samples(
    model: ir.Model, options: Options, state: Mapping[str, str], attempt: Callable[[Sample], None]
) -> list[Sample]:
    """Return the user's samples, or else generated ones."""

    def steps(data, seed):
        rng = np.random.default_rng(seed)
        feed = dict(data if isinstance(data, Mapping) else np.load(data))
        for value in fed_inputs(model.graph):
            shape = [size or (32 if axis else 1) for axis, size in enumerate(dims(value) or [])]
            array = rng.normal(size=shape) if value.dtype.is_floating_point() else np.ones(shape)
            feed.setdefault(value.name, np.asarray(array, value.dtype.numpy()))
        return [feed]

    samples = [
        Sample(f"sample {seed}", not options.data, partial(steps, data, seed))
        for seed, data in enumerate(options.data or [{}, {}])
    ]
    for sample in samples:
        attempt(sample)
    return samples


def probe_samples(
    model: ir.Model, samples: Sequence[Sample], options: Options, state: Mapping[str, str]
) -> list[Sample]:
    """Return samples that only ranges are measured on."""
    return []
