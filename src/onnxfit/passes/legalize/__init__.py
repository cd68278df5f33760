"""Making a model one that its target accepts."""

from onnxfit.passes.legalize.misfit import Misfit
from onnxfit.passes.legalize.nodes import legalize, misfits

__all__ = ["Misfit", "legalize", "misfits"]
