"""Exact ways to compute an operator from others."""

from onnxfit.legalize.lowerings import (
    activations,
    arithmetic,
    einsum,
    layers,
    logic,
    movement,
    recurrent,
)
from onnxfit.legalize.lowerings.registry import LOWERINGS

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
