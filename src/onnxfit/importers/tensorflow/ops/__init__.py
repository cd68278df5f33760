"""TensorFlow's own operators, which its converter leaves in a model where TFLite has no builtin.

Importing the modules fills the registry. Keyword-only parameters are the node's attributes.
"""

from onnxfit.importers.tensorflow.ops import (
    arithmetic,
    builtins,
    detection,
    images,
    lists,
    recurrent,
    signals,
    windows,
)

__all__ = [
    "arithmetic",
    "builtins",
    "detection",
    "images",
    "lists",
    "recurrent",
    "signals",
    "windows",
]
