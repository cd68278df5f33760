"""Making a model one that its target accepts."""

from onnxfit.legalize.misfit import Misfit
from onnxfit.legalize.nodes import legalize, misfits

__all__ = ["Misfit", "legalize", "misfits"]
