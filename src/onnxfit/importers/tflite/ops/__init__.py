"""One module for each family of operators. Importing them fills the registry."""

from onnxfit.importers.tflite.ops import (
    activations,
    blocks,
    conversion,
    convolution,
    elementwise,
    pooling,
    reduction,
    resize,
    shapes,
    slicing,
)

__all__ = [
    "activations",
    "blocks",
    "conversion",
    "convolution",
    "elementwise",
    "pooling",
    "reduction",
    "resize",
    "shapes",
    "slicing",
]
