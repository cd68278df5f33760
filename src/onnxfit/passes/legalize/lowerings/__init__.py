"""Ways to compute an operator from others."""

from onnxfit.passes.legalize.lowerings import (
    activations,
    approximations,
    arithmetic,
    einsum,
    layers,
    logic,
    movement,
    quantization,
    ranks,
    recurrent,
)
from onnxfit.passes.legalize.lowerings.registry import LOWERINGS

__all__ = [
    "LOWERINGS",
    "activations",
    "approximations",
    "arithmetic",
    "einsum",
    "layers",
    "logic",
    "movement",
    "quantization",
    "ranks",
    "recurrent",
]
