"""Exact ways to compute an operator from others."""

from onnxfit.passes.legalize.lowerings import (
    activations,
    arithmetic,
    einsum,
    layers,
    logic,
    movement,
    recurrent,
)
from onnxfit.passes.legalize.lowerings.registry import LOWERINGS

__all__ = [
    "LOWERINGS",
    "activations",
    "arithmetic",
    "einsum",
    "layers",
    "logic",
    "movement",
    "recurrent",
]
