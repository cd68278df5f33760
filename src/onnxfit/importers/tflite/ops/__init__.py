"""One module for each family of operators. Importing them fills the registry."""

from onnxfit.importers.tflite.ops import (
    activations,
)

__all__ = [
    "activations",
]
